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
    """What one turn sends to the model. `prepare_context` returns one, and it changes nothing in the history.

    `tools` may be given as a list, and is read as a mapping by name. They are the only tools that the turn may call. To
    change one field of a context, use `attrs.evolve`.
    """

    system_prompt: str = ""
    messages: tuple[Message, ...] = field(default=(), converter=_messages)
    tools: Mapping[str, AgentTool] = field(default=(), converter=read_only_tools)


@frozen
class AgentState:
    """An agent at one moment, as `agent.state` gives it and as `prepare_context` gets it.

    - `system_prompt`, `model`, `tools` and `messages` are the agent's.
    - `pending_tool_calls` has the ids of the calls that have no result yet.
    - `active_run` says whether a run is under way.
    - `error_message` is that of the last run, if it failed. In `prepare_context` it is None.
    """

    system_prompt: str = ""
    model: LLMModel | None = None
    tools: Mapping[str, AgentTool] = field(default=(), converter=read_only_tools)
    messages: tuple[Message, ...] = field(default=(), converter=_messages)
    pending_tool_calls: tuple[str, ...] = field(default=(), converter=to_strings)
    active_run: bool = False
    error_message: str | None = None
