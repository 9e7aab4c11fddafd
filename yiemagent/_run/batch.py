"""One reply's tool calls, from the first hook to the last result."""

from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from attrs import Factory, define, evolve

from .._base.cancel import CancelScope
from .._base.jsonable import to_jsonable_or_repr
from .._base.threads import guarded_generator
from ..approvals import Decision
from ..errors import describe
from ..events import ToolExecEndEvent, ToolExecStartEvent, scopes_of
from ..limits import MAX_PARALLEL_CALLS
from ..messages import AgentToolCall, Content, ReasoningContent, TextContent, ToolResultMessage, calls_of, sealed
from ..models import NO_USAGE
from ..results import AgentToolResult, ToolListing
from ..run import raise_if_aborted
from ..tools import outcomes
from ..tools._execution import Execution
from ..tools._lifecycle import CallSite, blocked, execute_call, finalize_call, prepare_call, refusal
from ..tools.outcomes import AgentToolCallBatch, FinalizedOutcome, ImmediateOutcome, PreparedToolCall
from .decisions import check_edit, edited, pause_for
from .state import RunState
from .steps import Pause

# After an abort, tools on other threads get this many seconds to return before they are abandoned.
_ABORT_GRACE = 0.2


@define(slots=False)
class Batch:
    """Runs the calls of one reply, one after another or on a pool, and saves each result as it comes.

    Hooks and saving always happen on the run's thread. Only the tool itself may run on another.
    `decided` holds a person's decisions, by call id. `answered` holds ready results for `final_answer` calls, which no
    tool executes and no event mentions.
    """

    _site: CallSite
    _state: RunState
    _decided: Mapping[str, Decision]
    _answered: Mapping[str, ImmediateOutcome]
    _results: dict[str, ToolResultMessage] = Factory(dict)
    _all_terminate: bool = True

    def __attrs_post_init__(self) -> None:
        self._settings, self._events = self._state.settings, self._state.events
        self._calls = [edited(call, self._decided.get(call.id)) for call in calls_of(self._site.message)]
        self._contexts = {
            call.id: evolve(self._state.context, tool_call_id=call.id, tool_name=call.name) for call in self._calls
        }

    def drive(self) -> Generator[None, None, AgentToolCallBatch | Pause]:
        for call in self._calls:
            check_edit(call, self._decided.get(call.id), self._site.context.tools, self._contexts[call.id])
        # All calls are prepared before any runs, because a hook may ask for approval of the last one.
        plan = {call.id: self._prepare(call) for call in self._calls}
        raise_if_aborted(self._state.signal)
        unapproved = [each for each in plan.values() if isinstance(each, outcomes.UnapprovedToolCall)]
        if waiting := [each for each in unapproved if each.tool_call.id not in self._decided]:
            return pause_for(waiting, self._decided)
        width = self._width()
        pool = ThreadPoolExecutor(width, "yiemagent-tool") if width > 1 else None
        calls = self._run_calls(plan, pool, width)
        # The shutdown does not wait, because a tool that hangs must not hold up the run.
        yield from calls if pool is None else guarded_generator(calls, lambda: pool.shutdown(wait=False))
        raise_if_aborted(self._state.signal)
        return AgentToolCallBatch(tuple(self._results[call.id] for call in self._calls), self._all_terminate)

    def _run_calls(
        self, plan: Mapping[str, PreparedToolCall | ImmediateOutcome], pool: ThreadPoolExecutor | None, width: int
    ) -> Generator[None, None, None]:
        try:
            for call in self._calls:
                if self._state.signal.aborted:
                    break
                yield from self._start(call, plan[call.id], pool)
                yield from self._wait_until_fewer_than(width)
            yield from self._wait_until_fewer_than(1)
        except GeneratorExit:  # the stream was closed, and calls may have ended while it was suspended
            self._collect()
            raise

    def _prepare(self, call: AgentToolCall) -> PreparedToolCall | ImmediateOutcome:
        raise_if_aborted(self._state.signal)
        if (decision := self._decided.get(call.id)) and not decision.approved:
            return blocked(decision.reason or "the call was denied")
        return self._answered.get(call.id) or prepare_call(call, self._site, self._contexts[call.id])

    def _width(self) -> int:
        """How many calls may run at once. One tool that forbids it makes the whole batch sequential."""
        tools = self._site.context.tools
        allowed = (tools[call.name].parallel_tool_execute for call in self._calls if call.name in tools)
        return min(len(self._calls), MAX_PARALLEL_CALLS) if self._settings.parallel_tool_execute and all(allowed) else 1

    def _start(
        self, call: AgentToolCall, prepared: PreparedToolCall | ImmediateOutcome, pool: ThreadPoolExecutor | None
    ) -> Iterator[None]:
        start = ToolExecStartEvent(call.id, call.name, call.arguments, **self._events.ids)
        if call.id not in self._answered:
            self._events.emit(start)
        if pool is None:
            yield  # a stream shows the start before the tool occupies this thread
        if isinstance(prepared, ImmediateOutcome):
            self._record(FinalizedOutcome(call, prepared.result, prepared.is_error))
        elif self._state.may_start_call():
            self._execute(prepared, start, pool)

    def _execute(self, prepared: PreparedToolCall, start: ToolExecStartEvent, pool: ThreadPoolExecutor | None) -> None:
        run = self._contexts[start.tool_call_id]
        scopes = [scope() for scope in scopes_of(start)]
        self._state.record_start(start.tool_call_id)
        if pool is None and prepared.tool.timeout is None:
            return self._finalize(prepared, execute_call(prepared, run, scopes))
        try:
            if self._settings.thread_scope is not None:
                scopes.insert(0, self._settings.thread_scope())
        except Exception as error:
            return self._record(FinalizedOutcome(prepared.tool_call, refusal(describe(error)).result, True))
        execution = Execution(prepared, run, scopes, self._events.changed)
        self._state.executions.append(execution)
        execution.start(pool)

    def _wait_until_fewer_than(self, count: int) -> Iterator[None]:
        """Record the calls on other threads as they end, and let a stream show their progress meanwhile."""
        signal, running, changed = self._state.signal, self._state.executions, self._events.changed

        def has_news() -> bool:
            return bool(signal.aborted or self._events.unread or any(each.outcome for each in running))

        while len(running) >= count:
            CancelScope(signal=signal).wait_until(changed, has_news)
            if signal.aborted:
                CancelScope(_ABORT_GRACE).wait_until(changed, lambda: all(each.outcome for each in running))
                self._collect()
                raise_if_aborted(signal)
            self._collect()
            yield

    def _collect(self) -> None:
        for execution in list(self._state.executions):
            if execution.outcome is not None:
                self._state.executions.remove(execution)
                self._finalize(execution.prepared, execution.outcome)

    def _finalize(self, prepared: PreparedToolCall, executed: outcomes.ExecutedOutcome) -> None:
        if self._state.outcome is None:  # otherwise the run was given up while the tool ran
            self._record(finalize_call(prepared, executed, self._site, self._contexts[prepared.tool_call.id]))

    def _record(self, outcome: FinalizedOutcome) -> None:
        call, result = outcome.tool_call, outcome.result
        content = _cut(result.content, self._settings.limits.max_result_chars)
        details = None if result.details is None else to_jsonable_or_repr(result.details)
        added = result.added_tool_names if isinstance(result, ToolListing) else ()
        parts = (content, details, result.usage, added, outcome.is_error)
        message = sealed(ToolResultMessage(call.id, call.name, *parts, decision=self._decided.get(call.id)))
        if result.usage is not None or result.cost is not None:
            self._state.spend(result.usage or NO_USAGE, result.cost)
        self._state.commit(results=(message,))
        self._results[call.id] = message
        self._all_terminate = self._all_terminate and bool(result.terminate)
        if call.id not in self._answered:
            shown = AgentToolResult(
                content, result.details, result.usage, result.terminate, outcome.is_error, cost=result.cost
            )
            self._events.emit(ToolExecEndEvent(call.id, call.name, shown, outcome.is_error, **self._events.ids))


def _cut(content: tuple[Content, ...], max_chars: int | None) -> tuple[Content, ...]:
    """The content with at most that many characters of text, and a note if any were cut. Other blocks all stay."""
    total = sum(len(block.text) for block in content if isinstance(block, TextContent | ReasoningContent))
    if max_chars is None or total <= max_chars:
        return content
    kept: list[Any] = []
    room = int(max_chars)
    for block in content:
        if not isinstance(block, TextContent | ReasoningContent):
            kept.append(block)
        elif room > 0:
            kept.append(evolve(block, text=block.text[:room]))
            room -= len(block.text)
    return (*kept, TextContent(f"[Result cut: truncated to the first {int(max_chars)} of {total} characters.]"))
