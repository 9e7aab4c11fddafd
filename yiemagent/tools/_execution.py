"""A tool call on another thread."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from types import MappingProxyType
from typing import Any

from attrs import evolve

from .._base.cancel import deadline_after, time_left
from .._base.logs import log
from ..errors import AgentTimeoutError, describe
from ..messages import AgentToolCall, AssistantMessageToolCall
from ..run import AbortSignal, RunContext, on_abort
from ._lifecycle import (
    MAY_HAVE_RUN,
    NOT_RUN,
    CallSite,
    Scopes,
    blocked,
    execute_call,
    failed,
    finalize_call,
    prepare_call,
)
from .definition import AgentTool
from .outcomes import (
    ExecutedOutcome,
    FinalizedOutcome,
    ImmediateOutcome,
    PreparedToolCall,
    UnapprovedToolCall,
)
from .state import AgentContext


class Execution:
    """A call on another thread, in its own copy of the context. `wake` is called when it ends.

    One with a timeout gets a daemon thread and a signal of its own: a pool's worker could not be abandoned.
    """

    def __init__(self, prepared: PreparedToolCall, run: RunContext, scopes: Scopes, wake: Callable[[], None]) -> None:
        timeout = prepared.tool.timeout
        self.prepared = prepared
        self.thread: threading.Thread | None = None
        self.deadline = deadline_after(timeout)
        self._outer_signal = run.signal
        self.run = run if timeout is None else evolve(run, signal=AbortSignal())
        self._scopes = scopes
        self._wake = wake
        self._outcomes: list[ExecutedOutcome] = []  # the first counts: the tool's, or the timeout's
        self._alarm: threading.Timer | None = None

    def start(self, pool: Executor | None = None, *, unattended: bool = False) -> None:
        """`unattended`: nobody may `poll` at the deadline, as a stream's consumer can be slow."""
        if unattended and (left := time_left(self.deadline)) is not None:
            self._alarm = threading.Timer(left, self._time_out)
            self._alarm.name, self._alarm.daemon = "yiemagent-timer", True
            self._alarm.start()
        enter = contextvars.copy_context().run
        if pool is None or self.deadline is not None:
            threading.Thread(target=enter, args=(self._work,), name="yiemagent-tool", daemon=True).start()
        else:
            pool.submit(enter, self._work)

    def _work(self) -> None:
        self.thread = threading.current_thread()
        signal = self.run.signal
        try:
            with on_abort(self._outer_signal, lambda: signal.abort(self._outer_signal._reason)):
                outcome = failed(NOT_RUN) if signal.aborted else execute_call(self.prepared, self.run, self._scopes)
        except BaseException as error:  # sys.exit() on this thread has nobody to stop
            log.warning("Tool %s raised", self.prepared.tool.name, exc_info=True)
            outcome = failed(describe(error))
        self._outcomes.append(outcome)
        if self._alarm is not None:
            self._alarm.cancel()
        self._wake()

    def poll(self) -> ExecutedOutcome | None:
        """The outcome, if there is one. Past the deadline, the tool is signalled and its result is not wanted."""
        if not self._outcomes and time_left(self.deadline) == 0:
            self._time_out()
        return self._outcomes[0] if self._outcomes else None

    def _time_out(self) -> None:
        tool = self.prepared.tool
        text = f"tool {tool.name} timed out after {tool.timeout:g} s. It may have run, or may still be running."
        self._outcomes.append(failed(f"TimeoutError: {text}"))
        self.run.signal.abort(AgentTimeoutError(text))
        self._wake()


def run_tool(tool: AgentTool, arguments: Any, run: RunContext, scopes: Scopes = ()) -> FinalizedOutcome:
    """One call from start to end with no agent around it, as a tool server makes it."""
    call = AgentToolCall(run.tool_call_id or "call", tool.name, arguments)
    site = CallSite(
        AssistantMessageToolCall(tool_calls=[call]), AgentContext(tools=MappingProxyType({tool.name: tool}))
    )
    prepared = prepare_call(call, site, run)
    if isinstance(prepared, UnapprovedToolCall):
        prepared = blocked("it needs approval, and a tool server cannot ask for that")
    if isinstance(prepared, ImmediateOutcome):
        return FinalizedOutcome(call, prepared.result, True)
    if tool.timeout is None:
        return finalize_call(prepared, execute_call(prepared, run, scopes), site, run)
    ended = threading.Event()
    execution = Execution(prepared, run, scopes, ended.set)
    execution.start()
    with on_abort(run.signal, ended.set):
        while (executed := execution.poll()) is None and not run.signal.aborted:
            ended.wait(time_left(execution.deadline))
    return finalize_call(prepared, executed or failed(MAY_HAVE_RUN), site, run)
