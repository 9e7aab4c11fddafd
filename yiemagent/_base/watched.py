"""What the events of `sessions.watch` have beyond others: cursors, and a source that can report a silence."""

import weakref
from abc import ABC, abstractmethod

from ..events import Event

_cursors: dict[int, str] = {}


def with_cursor(event: Event, cursor: str) -> Event:
    _cursors[id(event)] = cursor
    weakref.finalize(event, _cursors.pop, id(event), None)
    return event


def cursor_of(event: Event) -> str | None:
    return _cursors.get(id(event))


class Heartbeats(ABC):
    @abstractmethod
    def next_within(self, seconds: float | None) -> Event | None:
        """As `next`, but None if no event comes in that many seconds."""
