"""One holder's hold on a stored conversation: taking it, keeping it, and writing under it."""

import random
import secrets
import threading
import time
from collections import deque
from contextlib import suppress

from .._base.cancel import deadline_after, time_left
from .._base.fork import halt_if_forked, this_process
from .._base.logs import log
from .._run.steps import Step
from ..agent import STOPPED, YiemAgent
from ..errors import AbortedError, AgentBusyError, AgentStoppedError, AgentTimeoutError
from ..run import AbortSignal
from ._records import encode, replay
from .store import Store, StoreError

_POLL = 0.25  # for an abort request, and at the most for a free lease
_LOST = "The lease on this conversation lapsed and another worker took it. Open the conversation again."
_ABORTED = "The run was aborted by sessions.abort."


class Lease:
    """The journal of one agent. A thread renews the lease and listens for aborts until `close`."""

    def __init__(self, store: Store, session_id: str, seconds: float) -> None:
        self.holder = secrets.token_hex(16)
        self._store = store
        self._id = session_id
        self._seconds = seconds
        self._process = this_process()
        self._agent: YiemAgent | None = None
        self._keeper: threading.Thread | None = None
        self._closed = threading.Event()
        # Steps stay here until the store has them, so a write that failed goes out before the next one.
        self._unsaved: deque[Step] = deque()
        self._saved = 0
        self._writing = threading.Lock()
        self._closing = threading.RLock()
        # Set for a stream, whose one run counts as begun from the start. When that is over, the lease ends by itself.
        self._stream: AbortSignal | None = None
        self._deadline: float | None = None
        self._running: AbortSignal | None = None

    def serve_one_run(self, signal: AbortSignal, deadline: float | None) -> None:
        """`signal` is set if an abort or the deadline comes before the run has started."""
        self._deadline, self._stream = deadline, signal

    def acquire(self, timeout: float | None) -> None:
        deadline, pause = deadline_after(timeout), 0.01
        while not self._store.acquire(self._id, self.holder, self._seconds):
            if (left := time_left(deadline)) == 0:
                raise AgentBusyError(
                    f"Conversation {self._id!r} is held by another request, and stayed so for {timeout} s. "
                    "Try again later, or end that run with sessions.abort."
                )
            time.sleep(min(pause * random.SystemRandom().uniform(0.5, 1), left or _POLL))
            pause = min(pause * 2, _POLL)
        keeper = threading.Thread(target=self._keep, name="yiemagent-lease", daemon=True)
        keeper.start()
        self._keeper = keeper

    def attach(self, agent: YiemAgent) -> None:
        """Load the conversation into a new agent, which from now on saves to it."""
        if not isinstance(agent, YiemAgent):
            raise TypeError(f"the factory must return a YiemAgent, not {type(agent).__name__}")
        conversation = agent._conversation
        if conversation.journal is not None or conversation.stopped is not None:
            raise ValueError("the factory must build a new YiemAgent on each call, and this one has been used")
        conversation.session_id, conversation.most_requests = self._id, None
        if records := self._store.read(self._id):
            conversation.messages = ()
            replay(conversation, records)
        elif conversation.messages:  # the factory's `messages=` begin a new conversation
            self._unsaved.append(Step(messages=conversation.messages))
        self._saved, self._agent, conversation.journal = len(records), agent, self
        conversation.close_interrupted_calls()

    def write(self, step: Step) -> None:
        if self._process != this_process() or self._closed.is_set():
            raise AgentStoppedError("The conversation is not open in this process. Open it again.")
        self._unsaved.append(step)
        self._flush()

    def _flush(self) -> None:
        pending = self._agent is not None and self._agent._conversation.pause is not None
        with self._writing:
            while self._unsaved:
                record = encode(self._unsaved[0], self._saved)
                if not self._store.append(self._id, self.holder, self._seconds, self._saved, record, pending):
                    self._lose()
                    raise AgentStoppedError(_LOST)
                self._unsaved.popleft()
                self._saved += 1

    def watch(self, signal: AbortSignal) -> None:
        self._running = signal
        asked = self._store.take_abort(self._id, self.holder)  # otherwise it was meant for an earlier run
        if self._stream is not None and (asked or self._stream.aborted):
            signal.abort(AbortedError(_ABORTED))

    def _keep(self) -> None:
        renewed, complained = time.monotonic(), False
        while not self._closed.wait(min(_POLL, self._seconds / 4)):
            halt_if_forked(self._process)
            try:
                if (now := time.monotonic()) - renewed >= self._seconds / 4:
                    if not self._store.renew(self._id, self.holder, self._seconds):
                        return self._lose()
                    renewed = now
                if self._store.take_abort(self._id, self.holder):
                    if self._stream is not None:
                        self._stream.abort(AbortedError(_ABORTED))
                    if self._agent is not None:
                        self._agent._dispatchers.get().abort(AbortedError(_ABORTED))
                if self._stream_is_over():
                    return self.close()
            except Exception as error:  # writes are checked against the holder, so going on is safe
                if not complained:
                    log.warning("Could not renew the lease on a conversation: %s", error)
                complained = True

    def _stream_is_over(self) -> bool:
        """Its consumer may have stalled, and never close it."""
        if self._stream is None or self._agent is None or self._agent._dispatchers.get().active is not None:
            return False
        if self._running is None and time_left(self._deadline) == 0:
            self._stream.abort(AgentTimeoutError("The stream timed out before it was read."))
        return self._running is not None or self._stream.aborted

    def _lose(self) -> None:
        self._closed.set()
        if self._agent is not None:
            self._agent._dispatchers.get().stop(_LOST, drain=False, timeout=0)

    def close(self) -> None:
        """Stop the agent, then let go. It raises nothing of the store's: the lease lapses anyway."""
        if self._process != this_process():
            return
        with self._closing:
            keeper, self._keeper = self._keeper, None
            if keeper is None:
                return
            try:
                if self._agent is not None:
                    self._agent._dispatchers.get().stop(STOPPED, drain=False, timeout=5)
                    if self._unsaved and not self._closed.is_set():
                        with suppress(StoreError, AgentStoppedError):
                            self._flush()
            finally:
                self._closed.set()
                try:
                    self._store.release(self._id, self.holder)
                except StoreError as error:
                    log.warning("Could not release a conversation, so its lease will lapse: %s", error)
        if keeper is not threading.current_thread():
            keeper.join(1)
