"""One holder's hold on a stored conversation: taking it, keeping it, and writing under it.

Theory of operation

A lease goes from new, to held, to closed. While it is held, the store accepts writes to the conversation from this
holder alone. A holder that crashes stops renewing, so its lease lapses and another worker may take it. If that happens
to a holder that was only slow, the store refuses its next write or renewal: the lease is then lost, and its agent is
stopped before it can start another tool.

Three threads meet here. The opener acquires and closes. The run's thread saves steps. A keeper thread renews the
lease, and passes on aborts that other processes have asked for.

`_closing` lets one thread close while the others wait for it. `_saving` keeps records in order. The order is
`_closing`, then the run's lock, then `_saving`, and then whatever the store takes.

`close` may be called in any state, and again after an interrupt. It releases if `acquire` may have succeeded, since
an interrupt can come after the store said yes and before we heard it.
"""

import secrets
import threading
import time
from contextlib import suppress

from .._base.cancel import CancelScope
from .._base.fork import this_process
from .._base.logs import log
from .._base.threads import Event, start_thread
from .._run.conversation import ConversationState
from .._run.steps import Step
from .._scheduler.scheduler import Scheduler
from ..agent import STOPPED, YiemAgent, scheduler_of
from ..errors import AbortedError, AgentBusyError, AgentStoppedError, AgentTimeoutError
from ..limits import backoff
from ..run import AbortSignal
from ._records import encode, replay
from .store import Store, StoreError

_POLL = 0.25  # seconds between looks for an abort request, and the longest between tries for a lease
_LOST = "The lease on this conversation lapsed and another worker took it. Open the conversation again."
_ABORTED = "The run was aborted by sessions.abort."


class Lease:
    """The journal of one agent.

    `stream` is given when the lease serves a single streamed run. An abort or the deadline sets that scope's signal
    even before the stream is first read, and the lease then ends by itself, as its reader may never come back.
    """

    def __init__(self, store: Store, session_id: str, seconds: float, stream: CancelScope | None = None) -> None:
        self.holder = secrets.token_hex(16)
        self._store = store
        self._id = session_id
        self._seconds = seconds
        self._stream = stream
        self._process = this_process()
        self._scheduler: Scheduler | None = None
        self._keeper: threading.Thread | None = None
        self._may_hold = self._has_run = False
        self._closed = Event()
        self._saved = 0  # how many steps the store has
        self._saving = threading.Lock()
        self._closing = threading.RLock()

    def acquire(self, timeout: float | None) -> None:
        scope, refusals = CancelScope(timeout), 0
        while not self._try_to_acquire():
            if scope.expired:
                raise AgentBusyError(
                    f"Conversation {self._id!r} is held by another request, and stayed so for {timeout} s. "
                    "Try again later, or end that run with sessions.abort."
                )
            refusals += 1
            scope.sleep(backoff(refusals, _POLL, first=0.01))
        self._keeper = start_thread("lease", self._keep)

    def _try_to_acquire(self) -> bool:
        self._may_hold = True
        try:
            self._may_hold = self._store.acquire(self._id, self.holder, self._seconds)
        except StoreError:  # a release would only wait for the same store, and the lease lapses anyway
            self._may_hold = False
            raise
        return self._may_hold

    def attach(self, agent: YiemAgent) -> YiemAgent:
        """Load the conversation into a new agent, which from now on saves to it."""
        if not isinstance(agent, YiemAgent):
            raise TypeError(f"the factory must return a YiemAgent, not {type(agent).__name__}")
        scheduler = scheduler_of(agent)
        conversation = scheduler.conversation
        if conversation.journal is not None or conversation.stopped is not None:
            raise ValueError("the factory must build a new YiemAgent on each call, and this one has been used")
        state = replay(ConversationState(self._id, max_requests=None), self._store.read(self._id))
        self._saved = state.step_count
        if not self._saved and conversation.state.messages:  # the factory's `messages=` begin a new conversation
            conversation.unsaved[0] = Step(messages=conversation.state.messages)
            state.apply(conversation.unsaved[0])
        conversation.state, conversation.journal, self._scheduler = state, self, scheduler
        conversation.close_interrupted_calls()
        return agent

    def save(self) -> None:
        if self._scheduler is None or not self._process.is_current or self._closed.is_set():
            raise AgentStoppedError("The conversation is not open in this process. Open it again.")
        conversation = self._scheduler.conversation
        with self._saving:
            # If an interrupt comes before the count goes up, the record is sent again, and the store ignores that.
            while (index := self._saved) < conversation.state.step_count:
                record, pending = encode(conversation.unsaved[index], index), conversation.state.pause is not None
                if not self._store.append(self._id, self.holder, self._seconds, index, record, pending):
                    self._lose()
                    raise AgentStoppedError(_LOST)
                self._saved += 1
                del conversation.unsaved[index]

    def run_begins(self, signal: AbortSignal) -> None:
        self._has_run = True
        is_asked = self._store.take_abort(self._id, self.holder)  # unless for a stream, it was meant for an earlier run
        if self._stream is not None and (is_asked or self._stream.signal.aborted):
            signal.abort(AbortedError(_ABORTED))

    def _keep(self) -> None:
        renewed, has_complained = time.monotonic(), False
        while not self._closed.wait(min(_POLL, self._seconds / 4)):
            self._process.park_if_forked()
            try:
                if (now := time.monotonic()) - renewed >= self._seconds / 4:
                    if not self._store.renew(self._id, self.holder, self._seconds):
                        return self._lose()
                    renewed = now
                if self._store.take_abort(self._id, self.holder):
                    self._abort()
                if self._stream_is_over():
                    return self.close()
            except Exception as error:  # the store checks the holder of each write, so going on is safe
                if not has_complained:
                    log.warning("Could not renew the lease on a conversation: %s", error)
                has_complained = True

    def _abort(self) -> None:
        if self._stream is not None:
            self._stream.signal.abort(AbortedError(_ABORTED))
        if self._scheduler is not None:
            self._scheduler.abort(AbortedError(_ABORTED))

    def _stream_is_over(self) -> bool:
        if self._stream is None or self._scheduler is None or self._scheduler.active is not None:
            return False
        if not self._has_run and self._stream.expired:
            self._stream.signal.abort(AgentTimeoutError("The stream timed out before it was read."))
        return self._has_run or self._stream.signal.aborted

    def _lose(self) -> None:
        self._closed.set()
        if self._scheduler is not None:
            self._scheduler.stop(_LOST, drain=False, timeout=0)

    def close(self) -> None:
        """Stop the agent, save what is left, and let go. It raises nothing of the store's: the lease lapses anyway."""
        if not self._process.is_current:
            return
        with self._closing:
            if not self._may_hold:
                return
            try:
                if self._scheduler is not None:
                    self._scheduler.stop(STOPPED, drain=False, timeout=5)
                    with suppress(StoreError, AgentStoppedError):
                        self.save()
            finally:
                self._closed.set()
                try:
                    self._store.release(self._id, self.holder)
                except StoreError as error:
                    log.warning("Could not release a conversation, so its lease will lapse: %s", error)
            self._may_hold = False
        if self._keeper is not None and self._keeper is not threading.current_thread():
            self._keeper.join(1)
