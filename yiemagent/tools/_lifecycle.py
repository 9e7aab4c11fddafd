"""The three phases of a tool call: prepare, execute, finalize. They return outcomes and raise no `Exception`."""

import contextvars
import difflib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack
from types import MappingProxyType
from typing import Any

from attrs import evolve, frozen

from .._base.cancel import deadline_after, time_left
from .._base.jsonable import nests_deeper
from .._base.logs import log
from ..errors import AbortedError, AgentTimeoutError, MCPError, describe
from ..limits import MAX_NESTING
from ..messages import AgentToolCall, AssistantMessage, AssistantMessageToolCall
from ..results import AgentToolResult, ToolListing
from ..run import AbortSignal, RunContext, on_abort
from ._typed import TypedFields
from ._validation import InvalidArguments, Validator, invalid
from .definition import AgentTool, callbacks_of
from .outcomes import (
    AfterToolCallContext,
    BeforeToolCallContext,
    BeforeToolCallResult,
    ExecutedOutcome,
    FinalizedOutcome,
    ImmediateOutcome,
    PreparedToolCall,
    UnapprovedToolCall,
)
from .state import AgentContext

NOT_RUN = "Operation aborted: the tool did not run."
MAY_HAVE_RUN = "Operation aborted: interrupted, may have run. Check its effect before you call it again."

Scopes = Sequence[AbstractContextManager[Any]]


@frozen
class CallSite:
    """What the calls of one batch share. The hooks take `(context, run=run)`."""

    message: AssistantMessage
    context: AgentContext
    before: Callable[..., Any] | None = None
    after: Callable[..., Any] | None = None


def refusal(text: str) -> ImmediateOutcome:
    return ImmediateOutcome(AgentToolResult(text, is_error=True), True)


def blocked(reason: object) -> ImmediateOutcome:
    return refusal(f"Tool execution was blocked: {reason or 'no reason was given'}")


def _failure(text: str) -> ExecutedOutcome:
    return ExecutedOutcome(AgentToolResult(text, is_error=True), True)


def prepare_call(call: AgentToolCall, site: CallSite, run: RunContext) -> PreparedToolCall | ImmediateOutcome:
    tool = site.context.tools.get(call.name)
    if tool is None:
        nearest = difflib.get_close_matches(call.name[:128], site.context.tools, n=5, cutoff=0)
        hint = f"The nearest names are: {', '.join(nearest)}" if nearest else "No tools are on offer."
        return refusal(f"Tool {call.name[:128]} not found. {hint}")
    try:
        args = _checked_arguments(tool, call, run)
    except InvalidArguments as error:
        return refusal(str(error))
    except Exception as error:
        log.warning("Could not prepare the arguments of tool %s", tool.name, exc_info=True)
        about_them = isinstance(error, ValueError | TypeError | LookupError)  # no hook could mask another's message
        return refusal(str(invalid([describe(error) if about_them else type(error).__name__])))
    verdict = _ask_before_hook(call, args, site, run)
    if verdict.block:
        return blocked(verdict.reason)
    if run.signal.aborted:
        return refusal(NOT_RUN)
    return (UnapprovedToolCall if tool.needs_approval or verdict.needs_approval else PreparedToolCall)(tool, call, args)


def _validator_of(tool: AgentTool) -> Validator:
    return Validator(tool.input_schema)


def readable_arguments(call: AgentToolCall) -> dict[str, Any]:
    args = call.arguments
    if call.error is not None:
        raise invalid([call.error])
    if not isinstance(args, dict):
        raise invalid([f"the arguments must be a JSON object, not {type(args).__name__}"])
    if nests_deeper(args, MAX_NESTING):
        raise invalid([f"the arguments are nested more than {MAX_NESTING} levels deep"])
    return args


def _checked_arguments(tool: AgentTool, call: AgentToolCall, run: RunContext) -> dict[str, Any]:
    args = readable_arguments(call)
    callbacks = tool._once(callbacks_of)
    if prepare := callbacks.get("prepare_arguments"):
        args = prepare(args, run=run)
        if not isinstance(args, dict):
            raise TypeError(f"prepare_arguments must return a dict, not {type(args).__name__}")
    validate = callbacks.get("validate_required_args")
    if validate and (complaint := validate(args, run=run)) is not None:
        raise InvalidArguments(complaint) if complaint and isinstance(complaint, str) else invalid(["refused"])
    if isinstance(tool.execute, TypedFields):
        args = tool.execute.check(args)
        if tool._once(_schema_is_the_functions):
            return args
    return args if validate else tool._once(_validator_of).check(args)


def _schema_is_the_functions(tool: AgentTool) -> bool:
    return bool(tool.input_schema == getattr(tool.execute, "schema", None))


def _copy(args: Any) -> Any:
    """Copies the JSON in it. `prepare_arguments` may have added objects that cannot be copied."""
    if type(args) is dict:
        return {key: _copy(value) for key, value in args.items()}
    return [_copy(value) for value in args] if type(args) is list else args


def _ask_before_hook(
    call: AgentToolCall, args: dict[str, Any], site: CallSite, run: RunContext
) -> BeforeToolCallResult:
    if site.before is None:
        return _ALLOWED
    try:
        verdict = site.before(BeforeToolCallContext(site.message, call, _copy(args), site.context), run=run)
    except Exception as error:
        log.exception("before_tool_call raised, so the call to %s is blocked", call.name)
        # Not the exception's message: no later hook could mask it.
        return BeforeToolCallResult(True, f"before_tool_call raised {type(error).__name__}")
    if verdict is None or isinstance(verdict, BeforeToolCallResult):
        return verdict or _ALLOWED
    log.error("before_tool_call returned %s; to allow a call, return None", type(verdict).__name__)
    return BeforeToolCallResult(True, "before_tool_call returned neither None nor a BeforeToolCallResult")


_ALLOWED = BeforeToolCallResult()


def _as_result(value: object) -> AgentToolResult:
    return value if isinstance(value, AgentToolResult) else AgentToolResult(value)


def execute_call(prepared: PreparedToolCall, run: RunContext, scopes: Scopes = ()) -> ExecutedOutcome:
    """Run the tool on this thread, inside `scopes`."""
    tool, outcome = prepared.tool, None
    try:
        with ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope)
            value = tool._once(callbacks_of)["execute"](_copy(prepared.args), run=run)
            try:
                result = _as_result(value)
            except (TypeError, ValueError) as error:
                raise TypeError(f"the tool ran, but its result cannot be sent: {error}") from error
            outcome = ExecutedOutcome(result, bool(result.is_error))
    except Exception as error:
        if run.signal.aborted and isinstance(error, AbortedError | AgentTimeoutError):
            return _failure(MAY_HAVE_RUN)
        log.warning("Tool %s raised", tool.name, exc_info=True)
        return _failure(str(error) if isinstance(error, MCPError) else describe(error))
    return outcome or _failure(MAY_HAVE_RUN)  # a scope swallowed the tool's exception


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
                outcome = _failure(NOT_RUN) if signal.aborted else execute_call(self.prepared, self.run, self._scopes)
        except BaseException as error:  # sys.exit() on this thread has nobody to stop
            log.warning("Tool %s raised", self.prepared.tool.name, exc_info=True)
            outcome = _failure(describe(error))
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
        self._outcomes.append(_failure(f"TimeoutError: {text}"))
        self.run.signal.abort(AgentTimeoutError(text))
        self._wake()


def finalize_call(
    prepared: PreparedToolCall, executed: ExecutedOutcome, site: CallSite, run: RunContext
) -> FinalizedOutcome:
    call, result, is_error = prepared.tool_call, executed.result, executed.is_error
    if site.after is None:
        return FinalizedOutcome(call, result, is_error)
    try:
        seen = AfterToolCallContext(site.message, call, prepared.args, result, is_error, site.context)
        if (replacement := site.after(seen, run=run)) is None:
            return FinalizedOutcome(call, result, is_error)
        new = _as_result(replacement)
    except Exception as error:
        log.exception("after_tool_call raised, so the result of %s is withheld", call.name)
        # Not the exception's message, which may quote the result.
        text = f"{type(error).__name__} in after_tool_call: the tool ran, and its result is withheld."
        return FinalizedOutcome(call, AgentToolResult(text, usage=result.usage, is_error=True), True)
    parts = (new.content, new.details, new.usage or result.usage, new.terminate, new.is_error)
    if isinstance(result, ToolListing):
        new = ToolListing(*parts, added_tool_names=result.added_tool_names)
    else:
        new = AgentToolResult(*parts)
    return FinalizedOutcome(call, new, is_error if new.is_error is None else bool(new.is_error))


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
    return finalize_call(prepared, executed or _failure(MAY_HAVE_RUN), site, run)
