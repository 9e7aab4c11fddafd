"""What callbacks see of an agent: snapshots that they cannot use to alter it."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType

from attrs import field, frozen

from ..messages import Message, to_strings
from ..models import LLMModel
from .definition import AgentTool, ToolsLike, as_tools


def read_only_tools(tools: ToolsLike) -> Mapping[str, AgentTool]:
    # The library's own mappings pass through, so that per-turn work can be cached by their identity.
    return tools if isinstance(tools, MappingProxyType) else MappingProxyType(as_tools(tools, for_model=True))


def _messages(messages: Iterable[Message]) -> tuple[Message, ...]:
    return tuple(messages)


@frozen
class AgentContext:
    """What one turn sends, and the only tools that it may call."""

    system_prompt: str = ""
    messages: tuple[Message, ...] = field(default=(), converter=_messages)
    tools: Mapping[str, AgentTool] = field(default=(), converter=read_only_tools)


@frozen
class AgentState:
    """An agent at one moment. `error_message` is that of its last run, if that failed."""

    system_prompt: str = ""
    model: LLMModel | None = None
    tools: Mapping[str, AgentTool] = field(default=(), converter=read_only_tools)
    messages: tuple[Message, ...] = field(default=(), converter=_messages)
    pending_tool_calls: tuple[str, ...] = field(default=(), converter=to_strings)
    active_run: bool = False
    error_message: str | None = None
