"""A run's events as the body of a WSGI response."""

import json
import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ._base.logs import log
from .errors import AbortedError, AgentBusyError, AgentTimeoutError, ApprovalPendingError
from .events import Event

__all__ = ["sse"]

# What a browser may see of each event of ours. The application's own events go out whole.
_SHOWN = {
    "run_start": (),
    "turn_start": ("turn",),
    "turn_end": ("turn",),
    "text_delta": ("text",),
    "tool_exec_start": ("tool_call_id", "tool_name"),
    "tool_exec_end": ("tool_call_id", "tool_name", "is_error"),
    "retry": ("attempt", "delay"),
    "run_end": ("response",),
}
_TOOL_DETAILS = {
    "tool_exec_start": (*_SHOWN["tool_exec_start"], "arguments"),
    "tool_exec_update": ("tool_call_id", "tool_name", "partial_result"),
    "tool_exec_end": (*_SHOWN["tool_exec_end"], "result"),
}
_FAILURES = (
    (AbortedError, "aborted", "The answer was stopped."),
    (AgentTimeoutError, "timeout", "The answer took too long."),
    (AgentBusyError, "busy", "Another answer is under way."),
    (ApprovalPendingError, "needs_approval", "A decision is pending."),
)
_KEEP_ALIVE = 1.0


def sse(events: Iterable[Event], *, reasoning: bool = False, tool_details: bool = False) -> Iterator[bytes]:
    """Server-sent events from `sessions.stream` or `stream_agent`. Send it as `text/event-stream`.

    Each event's data is one JSON object with a `type`. The last is `run_end`, or `error` with a `code` and a fixed
    `message`; the cause goes to the log. When the server closes the body, as on a disconnect, the run is aborted.
    `tool_details` adds tools' arguments, progress and results.
    """
    shown = _SHOWN | ({"reasoning_delta": ("text",)} if reasoning else {}) | (_TOOL_DETAILS if tool_details else {})
    return _Body(iter(events), shown)


class _Body:
    """Not a generator: one that is closed before its first `next` would not close the events."""

    def __init__(self, events: Iterator[Event], shown: dict[str, Any]) -> None:
        self._events = events
        self._frames = _frames(events, shown)

    def __iter__(self) -> "_Body":
        return self

    def __next__(self) -> bytes:
        return next(self._frames)

    def close(self) -> None:
        getattr(self._events, "close", lambda: None)()


def _frames(events: Iterator[Event], shown: dict[str, Any]) -> Iterator[bytes]:
    written = time.monotonic()
    try:
        for event in events:
            if (data := _visible(event, shown)) is not None:
                yield _frame(data)
            elif time.monotonic() - written > _KEEP_ALIVE:  # only a write shows that the client has gone
                yield b":\n\n"
            else:
                continue
            written = time.monotonic()
    except Exception as error:
        known = (words for kind, *words in _FAILURES if isinstance(error, kind))
        code, message = next(known, ("failed", "Something went wrong. Please try again."))
        log.log(logging.ERROR if code == "failed" else logging.INFO, "A streamed run failed", exc_info=True)
        yield _frame({"type": "error", "code": code, "message": message})


def _visible(event: Event, shown: dict[str, Any]) -> dict[str, Any] | None:
    data = event.to_dict()
    if type(event).__module__ != Event.__module__:
        return {name: value for name, value in data.items() if name != "session_id"}
    if data["type"] not in shown or (data["type"] == "run_end" and data["response"] is None):
        return None
    data = {name: data[name] for name in ("type", "run_id", *shown[data["type"]])}
    if response := data.get("response"):
        for hidden in ("usage", "cost"):
            del response[hidden]
        for call in response["pending"] if "tool_exec_update" not in shown else ():
            del call["arguments"]
    if result := data.get("result"):
        data["result"] = {"content": result["content"]}  # `details` is the server's own
    return data


def _frame(data: dict[str, Any]) -> bytes:
    # ASCII JSON has no line break of any kind, and NaN, which a browser cannot parse, becomes null.
    text = json.dumps(data)
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda _: None))
    return f"event: {data['type']}\ndata: {text}\n\n".encode()
