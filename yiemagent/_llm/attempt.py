"""What the loop hands to `call_model`."""

from collections.abc import Mapping
from typing import Any

from attrs import define, field

from ..messages import Message
from ..models import NO_USAGE, LLMModel, LLMUsage, ToolSpec
from ..run import RunContext


@define
class Attempt:
    """One try at one model call: what to send, and the fields through which the call reports back."""

    system_prompt: str
    messages: tuple[Message, ...]
    tools: Mapping[str, ToolSpec]
    run: RunContext
    # What the user's own `format_msg_for_llm` made of the above. If None, the client formats them itself.
    request: dict[str, Any] | None = None
    # Merged into the request.
    options: Mapping[str, Any] = field(factory=dict)
    # The agent's `model=`. A client that knows better replaces it with the model that answered, whose prices apply.
    model: LLMModel | None = None
    # True under `stream_agent`.
    stream: bool = False
    # Whether to look for tool calls that the server left in the reply's text.
    read_leaked_calls: bool = True
    # Lasts for the run, so that a client converts each message once. The keys are the clients' own.
    memo: dict[object, Any] = field(factory=dict)
    # Set by the loop once text of this turn has reached the caller: from then on nothing may be tried again.
    shown: bool = False
    # Set by `call_model`: all that the server reported for this call, also if it failed.
    usage: LLMUsage = NO_USAGE
