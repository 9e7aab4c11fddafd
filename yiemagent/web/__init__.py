"""A run's events as the body of a WSGI response."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from .. import events
from .._base.cancel import check_timeout
from .._base.jsonable import from_json, to_json
from .._base.logs import log
from .._base.watched import Heartbeats, cursor_of
from ..errors import AbortedError, AgentBusyError, AgentTimeoutError, ApprovalPendingError
from ..events import Event

__all__ = ["sse"]

# What a browser may see. Each of the library's events is listed here, with the fields that go out, or with None if it
# stays on the server. An event of any other class is the application's own, and goes out whole.
Shown = Mapping[type[Event], tuple[str, ...] | None]
SHOWN: Shown = {
    events.RunStartEvent: (),
    events.TurnStartEvent: ("turn",),
    events.TurnEndEvent: ("turn",),
    events.TurnResetEvent: (),
    events.TextDeltaEvent: ("text",),
    events.ToolExecStartEvent: ("tool_call_id", "tool_name"),
    events.ToolExecEndEvent: ("tool_call_id", "tool_name", "is_error"),
    events.RetryEvent: ("attempt", "delay"),
    events.RunEndEvent: ("response",),
    events.ReasoningDeltaEvent: None,
    events.ToolExecUpdateEvent: None,
    events.ErrorEvent: None,
    Event: None,
}
_WITH_REASONING: Shown = {events.ReasoningDeltaEvent: ("text",)}
_WITH_TOOL_DETAILS: Shown = {
    events.ToolExecStartEvent: ("tool_call_id", "tool_name", "arguments"),
    events.ToolExecUpdateEvent: ("tool_call_id", "tool_name", "partial_result"),
    events.ToolExecEndEvent: ("tool_call_id", "tool_name", "is_error", "result"),
}
_FAILURES = (
    (AbortedError, "aborted", "The answer was stopped."),
    (AgentTimeoutError, "timeout", "The answer took too long."),
    (AgentBusyError, "busy", "Another answer is under way."),
    (ApprovalPendingError, "needs_approval", "A decision is pending."),
)
_KEEP_ALIVE = 1.0  # seconds without a write, after which a hidden event goes out as an empty comment


def sse(
    events: Iterable[Event], *, reasoning: bool = False, tool_details: bool = False, heartbeat: float | None = 15
) -> Iterator[bytes]:
    """Server-sent events from `sessions.watch`, `sessions.stream` or `stream_agent`. Send it as `text/event-stream`.

    Each event's data is one JSON object with a `type`. The last is `run_end`, or `error` with a `code` and a fixed
    `message`; the cause goes to the log. When the server closes the body, as on a disconnect, a streamed run is
    aborted, while a watched one goes on. `tool_details` adds tools' arguments, progress and results. While it watches,
    it writes at least every `heartbeat` seconds, so that a proxy does not take the silence for a failure.
    """
    if check_timeout(heartbeat, "heartbeat") == 0:
        raise ValueError("heartbeat must be more than 0 seconds, or None")
    source = iter(events)
    return Body(source, _frames(source, rules(reasoning, tool_details), check_timeout(heartbeat)))


def rules(reasoning: bool, tool_details: bool) -> Shown:
    return {**SHOWN, **(_WITH_REASONING if reasoning else {}), **(_WITH_TOOL_DETAILS if tool_details else {})}


class Body:
    """Not a generator: one that is closed before its first `next` would not close the events."""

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


def _frames(source: Iterator[Event], shown: Shown, heartbeat: float | None) -> Iterator[bytes]:
    written, silence = time.monotonic(), heartbeat and heartbeat / 2
    try:
        for event in with_heartbeats(source, silence):
            if isinstance(event, events.RunEndEvent) and event.error and cursor_of(event):  # a watch raises nothing
                yield frame(failure_of(event.error), cursor_of(event))
            elif event is not None and (data := _visible(event, shown)) is not None:
                yield frame(data, cursor_of(event))
            # Only a write shows that the client has gone, and keeps a proxy from giving up.
            elif event is None or time.monotonic() - written > min(_KEEP_ALIVE, silence or _KEEP_ALIVE):
                yield b":\n\n"
            else:
                continue
            written = time.monotonic()
    except Exception as error:
        yield frame(failure_of(error))


def failure_of(error: Exception) -> dict[str, Any]:
    """What a browser is told of an error. The cause goes to the log."""
    known = (words for kind, *words in _FAILURES if isinstance(error, kind))
    code, message = next(known, ("failed", "Something went wrong. Please try again."))
    log.log(logging.ERROR if code == "failed" else logging.INFO, "A streamed run failed", exc_info=error)
    return {"type": "error", "code": code, "message": message}


def _visible(event: Event, shown: Shown) -> dict[str, Any] | None:
    data = event.to_dict()
    if type(event) not in shown:
        return {name: value for name, value in data.items() if name != "session_id"}
    names = shown[type(event)]
    if names is None or (isinstance(event, events.RunEndEvent) and event.response is None):
        return None
    data = {name: data[name] for name in ("type", "run_id", *names)}
    if isinstance(event, events.ToolExecUpdateEvent) and isinstance(event.partial_result, Event):
        data["partial_result"] = _visible(event.partial_result, shown)  # an inner agent's event, under the same rules
    if response := data.get("response"):
        del response["usage"], response["cost"]
        for call in response["pending"] if shown[events.ToolExecUpdateEvent] is None else ():
            del call["arguments"]
    if result := data.get("result"):
        data["result"] = {"content": result["content"]}  # `details` is the server's own
    return data


def frame(data: dict[str, Any], cursor: str | None = None) -> bytes:
    # ASCII JSON has no line break of any kind, and NaN, which a browser cannot parse, becomes null.
    text = to_json(data, ensure_ascii=True)
    if "NaN" in text or "Infinity" in text:
        text = to_json(from_json(text, parse_constant=lambda _: None), ensure_ascii=True)
    id_line = f"id: {cursor}\n" if cursor else ""
    return f"{id_line}event: {data['type']}\ndata: {text}\n\n".encode()
