"""One reply's tool calls, from the first hook to the last result."""

import secrets
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from attrs import evolve

from .._base.cancel import deadline_after, time_left
from .._base.jsonable import to_jsonable_or_repr
from ..errors import describe
from ..events import ToolExecEndEvent, ToolExecStartEvent, scopes_of
from ..limits import MAX_PARALLEL_CALLS
from ..messages import AgentToolCall, Content, ImageContent, TextContent, ToolResultMessage, calls_of, sealed
from ..results import AgentToolResult, ToolListing
from ..run import on_abort, raise_if_aborted
from ..tools._execution import Execution
from ..tools._lifecycle import CallSite, blocked, execute_call, finalize_call, prepare_call, refusal
from ..tools.outcomes import (
    AgentToolCallBatch,
    ExecutedOutcome,
    FinalizedOutcome,
    ImmediateOutcome,
    PreparedToolCall,
    UnapprovedToolCall,
)
from .state import RunState
from .steps import Pause

# After an abort, tools on other threads get this long to return before they are abandoned.
_ABORT_GRACE = 0.2


class Batch:
    """`decided` has a person's word on calls, by id. `answered` has the results of calls that are no tool's."""

    def __init__(
        self,
        site: CallSite,
        ledger: RunState,
        decided: Mapping[str, bool | str],
        answered: Mapping[str, ImmediateOutcome],
    ) -> None:
        self._site = site
        self._settings = ledger.settings
        self._ledger = ledger
        self._decided = decided
        self._answered = answered
        self._calls = calls_of(site.message)
        self._runs = {
            call.id: evolve(ledger.context, tool_call_id=call.id, tool_name=call.name) for call in self._calls
        }
        self._messages: dict[str, ToolResultMessage] = {}
        self._terminate = True
        self._changed = threading.Event()

    def run(self) -> Generator[None, None, AgentToolCallBatch | Pause]:
        # All are prepared before any runs, in both modes: a hook may ask for approval of the last one.
        plan = {call.id: self._prepare(call) for call in self._calls}
        raise_if_aborted(self._ledger.signal)
        waiting = [key for key, each in plan.items() if type(each) is UnapprovedToolCall and key not in self._decided]
        if waiting:
            return Pause({secrets.token_hex(12): key for key in waiting}, dict(self._decided))
        tools = self._site.context.tools
        together = self._settings.parallel_tool_execute and len(self._calls) > 1
        together = together and all(
            tools[call.name].parallel_tool_execute for call in self._calls if call.name in tools
        )
        width = min(len(self._calls), MAX_PARALLEL_CALLS) if together else 1
        pool = ThreadPoolExecutor(width, "yiemagent-tool") if together else None
        try:
            yield from self._run_calls(plan, pool, width)
        except GeneratorExit:  # the stream was closed, and calls may have ended while it was suspended
            self._collect()
            raise
        finally:
            if pool is not None:
                pool.shutdown(wait=False, cancel_futures=True)
        raise_if_aborted(self._ledger.signal)
        return AgentToolCallBatch(tuple([self._messages[call.id] for call in self._calls]), self._terminate)

    def _prepare(self, call: AgentToolCall) -> PreparedToolCall | ImmediateOutcome:
        raise_if_aborted(self._ledger.signal)
        if (decision := self._decided.get(call.id, True)) is not True:
            return blocked(decision or "the call was denied")
        return self._answered.get(call.id) or prepare_call(call, self._site, self._runs[call.id])

    def _run_calls(
        self, plan: Mapping[str, PreparedToolCall | ImmediateOutcome], pool: ThreadPoolExecutor | None, width: int
    ) -> Iterator[None]:
        ledger, waiting = self._ledger, deque(self._calls)
        while waiting and not ledger.signal.aborted:
            call = waiting.popleft()
            start = ToolExecStartEvent(call.id, call.name, call.arguments, **ledger.ids)
            if call.id not in self._answered:
                ledger.emit(start)
            if pool is None:
                yield
            if isinstance(prepared := plan[call.id], ImmediateOutcome):
                self._record(FinalizedOutcome(call, prepared.result, prepared.is_error))
            elif not ledger.signal.aborted:
                self._start(prepared, start, pool)
            if ledger.executions:
                yield from self._wait(until_fewer_than=width)
        if ledger.executions:
            yield from self._wait(until_fewer_than=1)

    def _start(self, prepared: PreparedToolCall, start: ToolExecStartEvent, pool: ThreadPoolExecutor | None) -> None:
        ledger, run = self._ledger, self._runs[start.tool_call_id]
        scopes = [scope() for scope in scopes_of(start)]
        ledger.record_start(start.tool_call_id)
        if pool is None and prepared.tool.timeout is None:
            return self._finish(prepared, execute_call(prepared, run, scopes))
        ledger.wake = self._changed.set
        try:
            if self._settings.thread_scope is not None:
                scopes.insert(0, self._settings.thread_scope())
            execution = Execution(prepared, run, scopes, ledger.wake)
        except Exception as error:
            return self._record(FinalizedOutcome(prepared.tool_call, refusal(describe(error)).result, True))
        ledger.executions.append(execution)
        execution.start(pool, unattended=ledger.events is not None)

    def _wait(self, until_fewer_than: int) -> Iterator[None]:
        """Record calls as they end, and let a stream show their progress meanwhile."""
        ledger, running, changed = self._ledger, self._ledger.executions, self._changed
        give_up: float | None = None
        while len(running) >= until_fewer_than:
            changed.clear()
            self._collect()
            yield
            if len(running) < until_fewer_than:
                return
            if not ledger.signal.aborted:
                deadline = min((each.deadline for each in running if each.deadline is not None), default=None)
                with on_abort(ledger.signal, changed.set):
                    changed.wait(time_left(deadline))
            elif left := time_left(give_up := give_up or deadline_after(_ABORT_GRACE)):
                changed.wait(left)
            else:
                raise_if_aborted(ledger.signal)

    def _collect(self) -> None:
        for execution in list(self._ledger.executions):
            if (executed := execution.poll()) is not None:
                self._ledger.executions.remove(execution)
                self._finish(execution.prepared, executed)

    def _finish(self, prepared: PreparedToolCall, executed: ExecutedOutcome) -> None:
        if self._ledger.outcome is None:  # else the run was given up while the tool ran
            self._record(finalize_call(prepared, executed, self._site, self._runs[prepared.tool_call.id]))

    def _record(self, outcome: FinalizedOutcome) -> None:
        ledger, call, result = self._ledger, outcome.tool_call, outcome.result
        content = _cut(result.content, self._settings.limits.max_result_chars)
        details = None if result.details is None else to_jsonable_or_repr(result.details)
        added = result.added_tool_names if isinstance(result, ToolListing) else ()
        message = sealed(ToolResultMessage(call.id, call.name, content, details, result.usage, added, outcome.is_error))
        if result.usage is not None:
            ledger.spend(result.usage)
        ledger.commit(results=(message,))
        self._messages[call.id] = message
        self._terminate = self._terminate and bool(result.terminate)
        if call.id not in self._answered:
            shown = AgentToolResult(content, result.details, result.usage, result.terminate, outcome.is_error)
            ledger.emit(ToolExecEndEvent(call.id, call.name, shown, outcome.is_error, **ledger.ids))


def _cut(content: tuple[Content, ...], most: int | None) -> tuple[Content, ...]:
    total = sum([len(block.text) for block in content if not isinstance(block, ImageContent)])
    if most is None or total <= most:
        return content
    kept: list[Any] = []
    room = int(most)
    for block in content:
        if isinstance(block, ImageContent):
            kept.append(block)
        elif room > 0:
            kept.append(evolve(block, text=block.text[:room]))
            room -= len(block.text)
    return (*kept, TextContent(f"[Result cut: truncated to the first {int(most)} of {total} characters.]"))
