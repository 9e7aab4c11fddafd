"""What the rest of the library needs from a wire format.

A format is one module that makes a `Wire`: an `Encoder` for its requests, and functions that read its replies into a
`Draft`. A client names its `Wire`, and `known.py` lists those that a user's own function may answer in.
"""

from collections.abc import Callable
from typing import Any

from attrs import frozen

from ..replies.draft import Draft
from .encoder import Encoder


@frozen(kw_only=True, eq=False)
class Wire:
    api: str  # for `AssistantMessage.api`
    provider: str  # whose format it is
    encoder: type[Encoder]
    read_reply: Callable[[Any, Draft], None]
    read_chunk: Callable[[Any, Draft], None]
    # Called once, after the whole reply or the last chunk.
    finish: Callable[[Draft], None] = lambda draft: None
    # Whether a chunk shows that the model has finished, so that losing the rest of the stream loses no word.
    ends_reply: Callable[[Any], bool]
    # The names of the server-sent events after which nothing more comes.
    last_events: tuple[str, ...] = ()
    # Whether a reply or a chunk from a user's own function is surely in this format.
    recognises: Callable[[dict[str, Any]], bool] = lambda given: False
