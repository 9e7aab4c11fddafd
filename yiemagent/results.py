"""What a tool returns, and what a run returns."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, SupportsFloat, TypeVar

from attrs import field, frozen
from attrs.validators import instance_of, optional

from ._base.added import IGNORABLE, loads_old_pickles
from ._base.jsonable import to_json
from .messages import AgentToolCall, AssistantMessage, Content, HasText, Message, TextContent, kept_of, to_content
from .models import NO_USAGE, LLMUsage

if TYPE_CHECKING:
    import typing_extensions
    from typing_extensions import TypeForm as TypeForm

    Output = typing_extensions.TypeVar("Output", default=Any)
else:
    Output = TypeVar("Output")
    TypeForm = type


def _result_content(value: object) -> tuple[Content, ...]:
    # An empty tuple is a result's own empty content, as `attrs.evolve` passes it back.
    if value is None or (type(value) is tuple and not value):
        return ()
    if isinstance(value, str | Content):
        return to_content(value)
    if isinstance(value, list | tuple) and any(isinstance(part, Content) for part in value):
        return tuple(block for part in value for block in _result_content(part))
    return (TextContent(to_json(value)),)


def _cost(cost: SupportsFloat | None) -> float | None:
    """Prices are often kept as `Decimal`s, which cannot be added to a float."""
    if cost is not None and not (isinstance(cost, SupportsFloat) and 0 <= float(cost) < math.inf):
        raise ValueError(f"cost must be a number, zero or more, not {cost!r}")
    return None if cost is None else float(cost)


@loads_old_pickles
@frozen
class AgentToolResult(HasText):
    """`content` is for the model: text, content blocks, or a value to send as JSON. `details` is the application's.

    `usage` and `cost` are those of work that the tool paid for. They count towards the run's.
    """

    content: tuple[Content, ...] = field(default=(), converter=_result_content)
    details: Any = None
    usage: LLMUsage | None = field(default=None, validator=optional(instance_of(LLMUsage)))
    terminate: bool = False
    is_error: bool | None = None
    cost: float | None = field(default=None, kw_only=True, converter=_cost, metadata=IGNORABLE)


@loads_old_pickles
@frozen
class ToolListing(AgentToolResult):
    """The result of `listTools`, which also names the tools that it brought in."""

    added_tool_names: tuple[str, ...] = field(default=(), kw_only=True)


@loads_old_pickles
@frozen
class PendingCall:
    """A tool call that waits for a decision. `id` is the key for `resume_agent`, and is never used again."""

    id: str
    session_id: str | None
    tool_call: AgentToolCall
    reason: str = field(default="", kw_only=True, metadata=IGNORABLE)  # what the hook that asked for approval said
    since: datetime | None = field(default=None, kw_only=True, metadata=IGNORABLE)  # when the call began to wait


@frozen
class Source:
    """What a model cited. A file of the provider's own has a `title`, and an empty `url`."""

    url: str
    title: str = ""


class Response(dict[str, Any], Generic[Output]):
    """A run's answer: an assistant message as a plain dict, with the facts of the run as attributes."""

    def __init__(
        self,
        text: str,
        *,
        stop_reason: str = "end_turn",
        usage: LLMUsage = NO_USAGE,
        cost: float | None = None,
        messages: Iterable[Message] = (),
        run_id: str = "",
        pending: Iterable[PendingCall] = (),
        replayed: bool = False,
        output: Any = None,
    ) -> None:
        super().__init__(role="assistant", content=[{"type": "text", "text": text}])
        self.text = text
        self.stop_reason = stop_reason
        self.usage = usage
        self.cost = cost
        self.messages = tuple(messages)
        self.run_id = run_id
        self.pending = tuple(pending)
        self.replayed = replayed
        self.output: Output = output

    @property
    def sources(self) -> tuple[Source, ...]:
        """One for each citation in the run's replies, in order."""
        replies = [message for message in self.messages if isinstance(message, AssistantMessage)]
        return tuple(Source(url, title) for reply in replies for url, title in kept_of(reply).get("sources", ()))
