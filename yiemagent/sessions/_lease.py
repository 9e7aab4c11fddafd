"""One holder's hold on a stored conversation: taking it, keeping it, and writing under it.

Theory of operation

A lease goes from new, to held, to closed. While it is held, the store accepts writes to the conversation from this
holder alone. A holder that crashes stops renewing, so its lease lapses and another worker may take it. If that happens
to a holder that was only slow, the store refuses its next write or renewal: the lease is then lost, and its agent is
stopped before it can start another tool.

Three threads meet here. The opener acquires and closes. The run's thread saves steps. The process's keeper
(`_keeper.py`) renews the lease, and passes on aborts that other processes have asked for.

`_closing` lets one thread close while the others wait for it. `_saving` keeps records in order. `_taking_abort` makes
the keeper and a run that begins agree on which run an abort was meant for. The order is `_closing`, then the run's
lock, then `_saving` or `_taking_abort`, and then whatever the store takes.

`close` may be called in any state, and again after an interrupt. It releases if `acquire` may have succeeded, since
an interrupt can come after the store said yes and before we heard it.
"""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .._base.cancel import CancelScope
from .._base.fork import this_process
from .._base.logs import log
from .._base.threads import start_thread
from .._run.conversation import ConversationState
from .._run.steps import Step
from .._scheduler.scheduler import Scheduler
from ..agent import STOPPED, YiemAgent, scheduler_of
from ..errors import AbortedError, AgentBusyError, AgentStoppedError, AgentTimeoutError
from ..limits import backoff
from ..run import AbortSignal
from . import _keeper
from ._backend import Backend
from ._loading import Loader
from ._records import encode
from .extended import Loaded
from .store import StoreError

_LONGEST_PAUSE = 0.25  # seconds between tries for a lease
_LOST = "The lease on this conversation lapsed and another worker took it. Open the conversation again."
ABORTED = "The run was aborted by sessions.abort."


class Lease:
    """The journal of one agent. `on_work_left` is called after the release, if a stored run is then due.

    `one_run` is given when the lease serves a single run, streamed or stored. An abort or the deadline sets that
    scope's signal even before the run begins. When the run is over the lease ends by itself, as the thread that opened
    it may never come back.
    """

    def __init__(
        self,
        backend: Backend,
        ids: tuple[str, str],
        seconds: float,
        on_work_left: Callable[[str], None],
        one_run: CancelScope | None = None,
    ) -> None:
        self.session_id, self._shown_id = ids  # as the store has it, and as the caller gave it
        self.holder = secrets.token_hex(16)
        self.seconds = seconds
        self.renewed = time.monotonic()
        self.loader = Loader(backend, *ids)
        self.is_for_stored_run = False
        self.was_aborted = self.is_closed = self.was_closed_by_keeper = self.has_left_work = False
        self.before_save: Callable[[], object] = lambda: None
        self._backend = backend
        self._store = backend.store
        self._on_work_left = on_work_left
        self._one_run = one_run
        self._process = this_process()
        self._scheduler: Scheduler | None = None
        self._fetched: Loaded | None = None
        self._may_hold = self._has_run = False
        self._latest_run: AbortSignal | None = None
        self._saved = 0  # how many steps the store has
        self._saving = threading.Lock()
        self._taking_abort = threading.Lock()
        self._closing = threading.RLock()

    def acquire(self, timeout: float | None) -> None:
        self._wait_for(self.try_to_acquire, timeout)

    def acquire_to_delete(self, timeout: float | None) -> None:
        """Wait for the present holder, but not for the stored runs that begin after it.

        A worker goes from one run to the next faster than anyone who polls can step in, so a busy queue would keep us
        out for ever. We end such a worker's lease for it, which to that worker is as if it had lapsed.
        """
        store, first_holder = self._backend.extended(), None

        def attempt() -> bool:
            nonlocal first_holder
            if self.try_to_acquire(load=False):
                return True
            if store is None or (holder := store.poll([self.session_id])[self.session_id].holder) is None:
                return False
            first_holder = first_holder or holder
            if holder == first_holder or all(job.state != "running" for job in store.read_jobs(self.session_id)):
                return False
            store.release(self.session_id, holder)
            return self.try_to_acquire(load=False)

        self._wait_for(attempt, timeout)

    def _wait_for(self, attempt: Callable[[], bool], timeout: float | None) -> None:
        scope, refusals = CancelScope(timeout), 0
        while not attempt():
            if scope.expired:
                raise AgentBusyError(
                    f"Conversation {self._shown_id!r} is held by another request, and stayed so for {timeout} s. "
                    "Try again later, or end that run with sessions.abort."
                )
            refusals += 1
            scope.sleep(backoff(refusals, _LONGEST_PAUSE, first=0.01))

    def try_to_acquire(self, *, load: bool = True) -> bool:
        extended = self._backend.for_leases()
        self._may_hold, self.renewed = True, time.monotonic()
        try:
            if extended and load:
                self._fetched = extended.acquire_and_load(self.session_id, self.holder, self.seconds)
                self._may_hold = self._fetched is not None
            else:
                self._may_hold = self._store.acquire(self.session_id, self.holder, self.seconds)
        except StoreError:  # a release would only wait for the same store, and the lease lapses anyway
            self._may_hold = False
            raise
        if self._may_hold:
            _keeper.keep(self._backend, self)
        return self._may_hold

    def load(self) -> ConversationState:
        fetched, self._fetched = self._fetched, None
        return self.loader.load(fetched)

    def attach(self, agent: YiemAgent, state: ConversationState | None = None) -> YiemAgent:
        """Load the conversation into a new agent, which from now on saves to it."""
        if not isinstance(agent, YiemAgent):
            raise TypeError(f"the factory must return a YiemAgent, not {type(agent).__name__}")
        scheduler = scheduler_of(agent)
        conversation = scheduler.conversation
        if conversation.journal is not None or conversation.stopped is not None:
            raise ValueError("the factory must build a new YiemAgent on each call, and this one has been used")
        state = state or self.load()
        self._saved = state.step_count
        if not self._saved and conversation.state.messages:  # the factory's `messages=` begin a new conversation
            conversation.unsaved[0] = Step(messages=conversation.state.messages)
            state = state.after(conversation.unsaved.values())
        conversation.state, conversation.journal, self._scheduler = state, self, scheduler
        conversation.close_interrupted_calls()
        return agent

    # As the conversation's journal

    def save(self) -> None:
        if self._scheduler is None or not self._process.is_current or self.is_closed:
            raise AgentStoppedError("The conversation is not open in this process. Open it again.")
        conversation = self._scheduler.conversation
        with self._saving:
            # If an interrupt comes before the count goes up, the record is sent again, and the store ignores that.
            while (index := self._saved) < conversation.state.step_count:
                self.before_save()
                record, pending = encode(conversation.unsaved[index], index), conversation.state.pause is not None
                if not self._store.append(self.session_id, self.holder, self.seconds, index, record, pending):
                    self.on_lost()
                    raise AgentStoppedError(_LOST)
                self._saved, self.loader.last_record = index + 1, record
                del conversation.unsaved[index]

    def recall(self, request_id: str) -> None:
        if self._scheduler is not None and not self.is_closed:
            self.loader.recall(self._scheduler.conversation.state, request_id)

    def run_begins(self, signal: AbortSignal) -> None:
        self._has_run = True
        # Unless this lease serves only this run, a request from before now was meant for an earlier one.
        with self._taking_abort:
            is_asked = self._store.take_abort(self.session_id, self.holder)
            self._latest_run = signal
        if self._one_run is not None and (is_asked or self._one_run.signal.aborted):
            self.was_aborted = True
            signal.abort(AbortedError(ABORTED))

    # For the keeper

    def on_lost(self) -> None:
        if not self.is_closed:  # a renewal that crossed our own release fails too
            self.is_closed = True
            _keeper.drop(self._backend, self)
            if self._scheduler is not None:
                self._scheduler.stop(_LOST, drain=False, timeout=0)

    def pass_on_abort(self) -> None:
        with self._taking_abort:
            if not self._store.take_abort(self.session_id, self.holder):
                return
            meant_for = self._latest_run  # the agent may have gone on to its next run while the store answered
        self.was_aborted = True
        if self._one_run is not None:
            self._one_run.signal.abort(AbortedError(ABORTED))
        if (scheduler := self._scheduler) is None or (active := scheduler.active) is None:
            return
        if self._one_run is not None or active.state.signal is meant_for:
            scheduler.abort_run(active, AbortedError(ABORTED), in_background=True)

    def on_poll(self) -> None:
        if self._one_run is None or self._scheduler is None or self._scheduler.active is not None:
            return
        if self.was_closed_by_keeper:
            return
        if not self._has_run and self._one_run.expired:
            self._one_run.signal.abort(AgentTimeoutError("The stream timed out before it was read."))
        # A stream may never be read, while a stored run is sure to begin, and then to record its abort.
        if self._has_run or (self._one_run.signal.aborted and not self.is_for_stored_run):
            self.was_closed_by_keeper = True
            start_thread("lease", self.close)

    def close(self) -> None:
        """Stop the agent, save what is left, and let go. It raises nothing of the store's: the lease lapses anyway."""
        if not self._process.is_current:
            return
        with self._closing:
            if not self._may_hold:
                return
            saved = None
            try:
                if self._scheduler is not None:
                    self._scheduler.stop(STOPPED, drain=False, timeout=5)
                    with suppress(StoreError, AgentStoppedError):
                        self.save()
                        saved = self._scheduler.conversation.state
            finally:
                self.is_closed = True
                _keeper.drop(self._backend, self)
                self.has_left_work = self._release(saved)
            self._may_hold = False
        # A message that was stored while we held the conversation found it busy, so nobody else will take it up.
        # A worker that is still there goes on by itself.
        if self.has_left_work and (self.was_closed_by_keeper or not self.is_for_stored_run):
            self._on_work_left(self.session_id)

    def _release(self, state: ConversationState | None) -> bool:
        try:
            if (store := self._backend.for_leases()) is None:
                self._store.release(self.session_id, self.holder)
                store = self._backend.extended()
            if store is None:
                return False
            derived = self.loader.derive(state) if state is not None and state.step_count == self._saved else None
            return store.save_and_release(self.session_id, self.holder, derived)
        except StoreError as error:
            log.warning("Could not release a conversation, so its lease will lapse: %s", error)
            return False
