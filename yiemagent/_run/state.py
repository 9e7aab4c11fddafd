"""The record of one run: what it wrote, spent and announced, and its one outcome."""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from .._base.fork import this_process
from .._base.logs import log
from ..errors import AbortedError, AgentError
from ..events import (
    ErrorEvent,
    Event,
    RunEndEvent,
    RunStartEvent,
    ToolExecEndEvent,
    ToolExecStartEvent,
    ToolExecUpdateEvent,
    TurnEndEvent,
    TurnStartEvent,
)
from ..messages import Message
from ..models import NO_USAGE, LLMUsage, add_costs
from ..results import AgentToolResult, Response
from ..run import AbortSignal, RunContext
from ..tools._execution import Execution
from ..tools._lifecycle import MAY_HAVE_RUN
from .conversation import Conversation, response_of
from .settings import Settings
from .steps import Answer, Begin, Pause, Step
from .window import WindowFacts

FORKED = "This run belongs to the parent process, and the fork left it there. Send the message again."


class Sink:
    """An agent's observers, called one event at a time. Nothing that they do can fail a run."""

    def __init__(self, observers: tuple[Callable[..., object], ...]) -> None:
        self.observers = observers
        self.lock = threading.RLock()

    def send(self, event: Event, run: RunContext) -> None:
        with self.lock:
            for observe in self.observers:
                try:
                    observe(event, run=run)
                except (Exception, SystemExit) as error:
                    if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
                        raise  # it may be a signal handler's, and the process is to end
                    log.exception("event_sink raised on %s; the run goes on", type(event).__name__)


class RunState:
    """Any thread may end the run. From then on its own thread, which may be stuck in user code, changes nothing."""

    def __init__(
        self, settings: Settings, conversation: Conversation, sink: Sink, deps: Any, *, streaming: bool
    ) -> None:
        self.settings = settings
        self.conversation = conversation
        self.signal = AbortSignal()
        self.ids: dict[str, Any] = {"run_id": os.urandom(8).hex(), "session_id": conversation.session_id}
        self.context = RunContext(deps=deps, signal=self.signal, event_sink=self.emit, _ledger=self, **self.ids)
        self.outcome: Response | AgentError | None = None
        self.usage = NO_USAGE
        self.cost: float | None = None
        # Users' messages enter the conversation with the model's next reply, so a failure before it leaves no trace.
        self.staged: tuple[Message, ...] = ()
        self.begin: Begin | None = None
        self.window: WindowFacts | None = None
        self.first = 0
        # Scratch space for context steps, which are shared among runs and so keep nothing themselves.
        self.memo: dict[object, Any] = {}
        self.executions: list[Execution] = []
        # For a stream: the events that it has yet to yield, and what to call when one more comes.
        self.events: deque[Event] | None = deque() if streaming else None
        self.wake: Callable[[], None] | None = None
        self.observed = streaming or bool(sink.observers)
        self._process = this_process()
        self._sink = sink
        self._lock = threading.RLock()
        self._unsaved: tuple[LLMUsage, float | None] = (NO_USAGE, None)
        self._open: dict[object, Event] = {}
        self._announced = False

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history with the staged messages. No lock: a reader must not wait for a store."""
        return self.conversation.messages + self.staged

    def open(self) -> None:
        with self._lock:
            if self.outcome is None:
                self.conversation.close_interrupted_calls()  # those of a run that a fork left in the parent
                self.first = self.conversation.length
                if self.conversation.journal is not None:
                    self.conversation.journal.watch(self.signal)

    def check_process(self) -> None:
        """A forked child can inherit a run in progress: a suspended stream, or under gevent any run."""
        if self._process != this_process():
            raise AbortedError(FORKED)

    def spend(self, usage: LLMUsage, cost: float | None = None) -> None:
        with self._lock:
            self.usage += usage
            self.cost = add_costs(self.cost, cost)
            self._unsaved = (self._unsaved[0] + usage, add_costs(self._unsaved[1], cost))

    def commit(self, **parts: Any) -> None:
        """Write one step, with all that has waited for one."""
        self.check_process()
        with self._lock:
            if self.outcome is not None:
                raise AbortedError("The run has already ended.")
            if "messages" in parts:
                parts["messages"], self.staged = self.staged + parts["messages"], ()
            if not parts.keys().isdisjoint(("messages", "started", "results", "answer")):
                parts["begin"], self.begin = self.begin, None
            if self.window is not None and self.window != self.conversation.window:
                parts["window"] = self.window
            (usage, cost), self._unsaved = self._unsaved, (NO_USAGE, None)
            self.conversation.commit(Step(usage=usage, cost=cost, **parts))

    def record_start(self, call_id: str) -> None:
        """A call may run only once this has returned."""
        with self._lock:
            try:
                self.commit(started=call_id)
            except Exception:
                if self.outcome is None:
                    self.conversation.never_started(call_id)
                raise

    def succeed(
        self, text: str, stop_reason: str, *messages: Message, output: Any = None, pause: Pause | None = None
    ) -> None:
        conversation = self.conversation
        with self._lock:
            answer = Answer(self.context.run_id, text, stop_reason, self.usage, self.cost, self.first)
            self.commit(answer=answer, pause=pause, **({"messages": messages} if messages else {}))
            self.outcome = response = response_of(answer, conversation.since(self.first), conversation.pending)
            response.output = output
        self._announce()

    def replay(self, response: Response) -> None:
        with self._lock:
            self.outcome = response if self.outcome is None else self.outcome
        self._announce()

    def fail(self, error: AgentError, *, patience: float = -1) -> None:
        """End the run, unless it has ended. `patience` bounds the wait for a sink that is stuck."""
        if self._process != this_process():
            return
        with self._lock:
            if self.outcome is None:
                self.staged = ()
                results = self.conversation.interrupted_results()
                try:
                    if results or self._unsaved[0] != NO_USAGE:
                        self.commit(**({"results": results} if results else {}))
                except Exception as failure:
                    log.warning("Could not save the end of a failed run: %s", failure)
                error.run_id, error.usage, error.cost = self.context.run_id, self.usage, self.cost
                self.outcome = error
        self._announce(patience)

    def emit(self, event: Event) -> None:
        if not self.observed:
            return
        with self._sink.lock:
            if self.outcome is None and self._is_current(event):
                self._send(event)

    def _is_current(self, event: Event) -> bool:
        """An abandoned tool may go on reporting after its end was announced."""
        return type(event) is not ToolExecUpdateEvent or not event.tool_call_id or event.tool_call_id in self._open

    def _send(self, event: Event) -> None:
        match event:
            case ToolExecStartEvent():
                self._open[event.tool_call_id] = event
            case ToolExecEndEvent():
                self._open.pop(event.tool_call_id, None)
            case TurnStartEvent() | RunStartEvent():
                self._open[type(event)] = event
            case TurnEndEvent():
                self._open.pop(TurnStartEvent, None)
        if self.events is not None:
            self.events.append(event)
            if wake := self.wake:
                wake()
        self._sink.send(event, self.context)

    def _announce(self, patience: float = -1) -> None:
        """Give every start its end."""
        if not self.observed or not self._sink.lock.acquire(timeout=patience):
            return
        try:
            if self._announced:
                return
            self._announced = True
            if RunStartEvent not in self._open:  # it was ended before it began
                self._send(RunStartEvent(**self.ids))
            for start in list(self._open.values()):
                if isinstance(start, ToolExecStartEvent):
                    result = self._recorded_result(start.tool_call_id)
                    self._send(ToolExecEndEvent(start.tool_call_id, start.tool_name, result, True, **self.ids))
                elif isinstance(start, TurnStartEvent):
                    self._send(TurnEndEvent(start.turn, start.model, stop_reason="error", **self.ids))
            if isinstance(self.outcome, AgentError):
                self._send(ErrorEvent(self.outcome, **self.ids))
                self._send(RunEndEvent(error=self.outcome, **self.ids))
            else:
                self._send(RunEndEvent(self.outcome, **self.ids))
        finally:
            self._sink.lock.release()

    def _recorded_result(self, call_id: str) -> AgentToolResult:
        messages = reversed(self.conversation.since(self.first))
        found = next((each for each in messages if getattr(each, "tool_call_id", None) == call_id), None)
        return AgentToolResult(found.content if found else MAY_HAVE_RUN, is_error=True)
