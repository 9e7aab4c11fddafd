"""A source of events that can report a silence, as `sessions.watch` can."""

from abc import ABC, abstractmethod

from ..events import Event


class Heartbeats(ABC):
    @abstractmethod
    def next_within(self, seconds: float | None) -> Event | None:
        """As `next`, but None if no event comes in that many seconds."""
