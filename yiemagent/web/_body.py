"""The parts of a streamed response's body that do not depend on its protocol."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .._base.jsonable import from_json, to_json
from .._base.watched import Heartbeats
from ..events import Event

COMMENT = b":\n\n"
KEEP_ALIVE = 1.0  # seconds without a write, after which a hidden event goes out as an empty comment


class Body:
    """A response's body, which yields `frames` and whose `close` closes the events that they are made from.

    It is not a generator, because one that is closed before its first `next` runs none of its clean-up.
    """

    def __init__(self, source: Iterator[Event], frames: Iterator[bytes]) -> None:
        self._source = source
        self._frames = frames

    def __iter__(self) -> "Body":
        return self

    def __next__(self) -> bytes:
        return next(self._frames)

    def close(self) -> None:
        getattr(self._source, "close", lambda: None)()


def with_heartbeats(source: Iterator[Event], seconds: float | None) -> Iterator[Event | None]:
    """The events, with a None after each silence of that length, if the source can tell us of one."""
    if not isinstance(source, Heartbeats):
        yield from source
        return
    with suppress(StopIteration):
        while True:
            yield source.next_within(seconds)


def browser_json(data: Any) -> str:
    """ASCII JSON, which has no line break of any kind. NaN, which a browser cannot parse, becomes null."""
    text = to_json(data, ensure_ascii=True)
    if "NaN" in text or "Infinity" in text:
        text = to_json(from_json(text, parse_constant=lambda _: None), ensure_ascii=True)
    return text
