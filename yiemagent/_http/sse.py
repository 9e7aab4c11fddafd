"""Server-sent events, read from bytes that may be cut anywhere."""

from typing import NamedTuple

from ..limits import MAX_REPLY_BYTES


class EventTooLargeError(ValueError):
    """One event passed the parser's size cap."""


class ServerEvent(NamedTuple):
    data: str
    event: str = "message"
    id: str | None = None  # the stream's latest, as the standard has it


class SSEParser:
    """Give it each piece of a body. `last_id` and `retry` (seconds) are what a client needs to reconnect."""

    def __init__(self, max_event_bytes: int = MAX_REPLY_BYTES) -> None:
        self.last_id: str | None = None
        self.retry: float | None = None
        self._max = max_event_bytes
        self._partial = bytearray()
        self._after_cr = False
        self._first_line = True
        self._data: list[bytes] = []
        self._size = 0
        self._event = ""
        self._id: str | None = None

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        """The events that `chunk` completes. Raises `EventTooLargeError`."""
        if not chunk:
            return []
        skip_lf, self._after_cr = self._after_cr, chunk.endswith(b"\r")
        if skip_lf and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        lines = chunk.splitlines()  # on bytes this knows CR and LF alone, so U+2028 and U+0085 stay text
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        events = [event for line in lines if (event := self._read_line(line))]
        self._check_size(self._size + len(self._partial))
        return events

    def finish(self) -> list[ServerEvent]:
        """At the body's end: an event that lacks its blank line. The standard drops it, as it may be cut short."""
        return self.feed(b"\n\n\n")

    def _read_line(self, line: bytes) -> ServerEvent | None:
        if self._first_line:
            line, self._first_line = line.removeprefix(b"\xef\xbb\xbf"), False
        if not line:
            return self._dispatch()
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data" or name == b"error":  # the second is not standard: llama.cpp has reported failures so
            self._event = "error" if name == b"error" else self._event
            self._data.append(value)
            self._size += len(line)
            self._check_size(self._size)
        elif name == b'{"error"':  # nor is this, from a server that forgets that it is streaming
            return ServerEvent(line.decode(errors="replace"), "error", self._id)
        elif name == b"event":
            self._event = value.decode(errors="replace")
        elif name == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace") or None
        elif name == b"retry" and value.isdigit() and len(value) < 16:
            self.retry = int(value) / 1000
        return None

    def _dispatch(self) -> ServerEvent | None:
        data, event = self._data, self._event
        self._data, self._size, self._event, self.last_id = [], 0, "", self._id
        return ServerEvent(b"\n".join(data).decode(errors="replace"), event or "message", self._id) if data else None

    def _check_size(self, size: int) -> None:
        if size > self._max:
            raise EventTooLargeError(f"an event is too large: the limit is {self._max:,} bytes")
