"""The formats in which a user's own `llm_call` may answer."""

from typing import Any

from .anthropic import ANTHROPIC
from .chat import CHAT
from .responses import RESPONSES
from .wire import Wire

_RECOGNISED = (ANTHROPIC, RESPONSES)


def reader_of(given: Any, expected: Wire | None) -> Wire:
    """The format of a reply or a chunk. A client `expected` its own; only for a user's function is it guessed.

    Any client also takes a chat completion, which some gateways send whatever they were asked in.
    """
    if not isinstance(given, dict) or "choices" in given:
        return CHAT
    return expected or next((wire for wire in _RECOGNISED if wire.recognises(given)), CHAT)
