"""One model call, as the loop hands it to the wire."""

from collections.abc import Mapping
from typing import Any

from attrs import define, field

from ..messages import Message
from ..models import NO_USAGE, LLMModel, LLMUsage, ToolSpec
from ..run import RunContext


@define(kw_only=True)
class Attempt:
    system_prompt: str
    messages: tuple[Message, ...]
    tools: Mapping[str, ToolSpec]
    run: RunContext
    # What the user's own `format_msg_for_llm` made of the above. None: the wire formats them, and may cache.
    request: dict[str, Any] | None = None
    # Merged into the request.
    options: Mapping[str, Any] = field(factory=dict)
    # The agent's `model=`. A client that knows better replaces it with the model that answered, whose prices apply.
    model: LLMModel | None = None
    # True under `stream_agent`.
    stream: bool = False
    read_leaked_calls: bool = True
    # Lasts for the run, so that a client encodes each message once.
    memo: dict[object, Any] = field(factory=dict)
    # Set by the loop once text of this turn has reached the caller: from then on nothing may be tried again.
    shown: bool = False
    # Set by the wire: all that the server reported for this call, also if it failed.
    usage: LLMUsage = NO_USAGE
