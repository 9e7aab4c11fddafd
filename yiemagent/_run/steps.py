"""The steps that change a conversation."""

from typing import Any

from attrs import field, frozen

from ..messages import Message
from ..models import NO_USAGE, LLMUsage
from .window import WindowFacts

# `Step` and its parts are a stored format: change them only with a migration.
# Positions count from the first message ever kept, also when memory no longer holds it.


@frozen
class Begin:
    """Marks the first step of a run. `fingerprint` stands for what was sent under `request_id`."""

    request_id: str | None = None
    fingerprint: str = ""
    resumed: bool = False


@frozen
class Pause:
    """`pending` maps our ids to call ids. `decided` keeps, by call id, what an earlier round allowed or denied."""

    pending: dict[str, str]
    decided: dict[str, Any] = field(factory=dict)


@frozen
class Answer:
    """What a repeated request needs of the first one's response. The run's messages begin at position `first`."""

    run_id: str
    text: str
    stop_reason: str
    usage: LLMUsage
    cost: float | None
    first: int


@frozen
class Summary:
    """Stands for the messages before position `upto`."""

    text: str
    upto: int


@frozen
class Step:
    """One change, made whole or not at all. Its parts apply in this order."""

    rewind_to: int | None = None
    begin: Begin | None = None
    messages: tuple[Message, ...] = ()
    started: str | None = None
    results: tuple[Message, ...] = ()
    pause: Pause | None = None
    answer: Answer | None = None
    summary: Summary | None = None
    forget_to: int | None = None
    window: WindowFacts | None = None
    usage: LLMUsage = NO_USAGE
    cost: float | None = None
