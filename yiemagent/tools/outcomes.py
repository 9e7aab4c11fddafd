"""The values that pass between the phases of a tool call, and to its hooks."""

from typing import Any

from attrs import frozen

from ..messages import AgentToolCall, AssistantMessage, ToolResultMessage
from ..results import AgentToolResult
from .definition import AgentTool
from .state import AgentContext


@frozen
class BeforeToolCallContext:
    """`args` are the checked arguments, as JSON values, in a copy of the hook's own."""

    message: AssistantMessage
    tool_call: AgentToolCall
    args: dict[str, Any]
    context: AgentContext


@frozen
class BeforeToolCallResult:
    block: bool = False
    reason: str = ""
    needs_approval: bool = False


@frozen
class AfterToolCallContext:
    message: AssistantMessage
    tool_call: AgentToolCall
    args: dict[str, Any]
    result: AgentToolResult
    is_error: bool
    context: AgentContext


@frozen
class PreparedToolCall:
    tool: AgentTool
    tool_call: AgentToolCall
    args: dict[str, Any]


@frozen
class UnapprovedToolCall(PreparedToolCall):
    """Ready to run, once a person says so."""

    reason: str = ""


@frozen
class ImmediateOutcome:
    """A call that is answered without running."""

    result: AgentToolResult
    is_error: bool


@frozen
class ExecutedOutcome:
    result: AgentToolResult
    is_error: bool


@frozen
class FinalizedOutcome:
    tool_call: AgentToolCall
    result: AgentToolResult
    is_error: bool


@frozen
class AgentToolCallBatch:
    messages: tuple[ToolResultMessage, ...]
    terminate: bool
