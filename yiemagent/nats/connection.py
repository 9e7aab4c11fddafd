"""NATS from blocking code."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self, TypeAlias

from .._base.callbacks import with_run
from .._base.cancel import CancelScope, check_timeout
from .._base.fork import PerProcess
from .._base.jsonable import to_json
from ..run import RunContext
from ._bridge import PendingWork, ThreadBridge
from ._connector import Connector
from ._request import send_request
from ._server import IncomingCall, SubjectServer
from ._workers import in_handler
from .service import NatsService

Body: TypeAlias = bytes | str | Mapping[str, Any] | list[Any]

QUEUE_GROUP = "yiemagent"
MAX_WORKERS = 64
_MAX_SUBJECT_BYTES = 1024  # the broker hangs up on a protocol line of 4,096


def check_subject(subject: str, what: str = "subject") -> str:
    """Text from a user that is put into a subject must not widen it, or end the protocol's line."""
    if not isinstance(subject, str):
        raise TypeError(f"a NATS {what} is a string, not {type(subject).__name__}")
    if not subject.isprintable() or " " in subject:
        problem = "white space or an unprintable character"
    elif "*" in subject or ">" in subject:
        problem = "a wildcard"
    elif "" in subject.split("."):
        problem = "an empty part"
    elif len(subject.encode()) > _MAX_SUBJECT_BYTES:
        problem = f"more than {_MAX_SUBJECT_BYTES} bytes"
    else:
        return "".join(subject)  # an enum's value, not its name
    raise ValueError(f"the NATS {what} {subject[:80]!r} has {problem}; write one like 'cellar.tools'")


def as_bytes(body: Body) -> bytes:
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    if isinstance(body, Mapping | list):
        return to_json(body).encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does
    if isinstance(body, str):
        return body.encode()
    raise TypeError(f"a NATS message is bytes, a string, or a dict or list for JSON, not {type(body).__name__}")


def _close_when_dropped(bridges: PerProcess[ThreadBridge]) -> None:
    if bridge := bridges.peek():
        bridge.close(0, wait=False)


class NatsConnection:
    """A connection to NATS that any thread may use. It connects on first use, and again after a loss or a fork.

    `url` is one URL or a list. `nats_options` are those of nats-py's `connect()`: `user`, `password`, `token`, `tls`,
    `user_credentials` and so on. No message is held back for later: while the broker is away, sending fails.
    """

    def __init__(self, url: str | Iterable[str], **nats_options: Any) -> None:
        self._connector = Connector(url, nats_options)
        self._bridges = PerProcess(partial(ThreadBridge, self._connector))
        self._closed = False
        weakref.finalize(self, _close_when_dropped, self._bridges).atexit = False

    def publish(self, subject: str, data: Body = b"", *, timeout: float | None = 10) -> None:
        """Send a message, and wait until the broker has it. A string goes as UTF-8, a dict or list as JSON."""
        bridge, subject, body = bridge_of(self), check_subject(subject), as_bytes(data)
        pending = PendingWork(CancelScope(check_timeout(timeout)))

        async def send() -> None:
            await bridge.broker.connect()
            pending.cancel_if_unwanted()
            await bridge.broker.send(subject, body)
            await bridge.broker.confirm("publish", subject)

        message = f"Publishing to {subject} timed out after {timeout} s: NATS at {self._connector} did not confirm it."
        bridge.run(send, pending, message)

    def request(
        self, subject: str, data: Body = b"", *, timeout: float | None = 60, run: RunContext | None = None
    ) -> bytes:
        """Send a request and return the reply. An abort of `run` ends the wait, and signals the handler."""
        pending = PendingWork(CancelScope(check_timeout(timeout), run.signal if run else None))
        return send_request(bridge_of(self), check_subject(subject), as_bytes(data), pending)

    def serve(
        self,
        subject: str,
        handler: Callable[..., Body | None],
        *,
        queue: str | None = QUEUE_GROUP,
        max_workers: int = MAX_WORKERS,
        max_queued: int = 0,
    ) -> NatsService:
        """Call `handler(data: bytes)` on a worker thread for each message. What it returns is the reply.

        If it raises, so does the caller's `request`. If it declares `run`, its signal tells when the caller gives up.
        Servers with the same `queue` share the messages; with None, each gets them all.
        """
        handle = with_run(handler, "handler")

        def answer(call: IncomingCall) -> bytes | None:
            reply = handle(call.data, run=RunContext(signal=call.signal))
            return as_bytes(b"" if reply is None else reply) if call.wants_reply else None

        group = "" if queue is None else check_subject(queue, "queue group")
        server = SubjectServer(bridge_of(self), check_subject(subject), group, answer, max_workers, max_queued)
        server.start(self)
        return NatsService(server)

    def close(self, timeout: float | None = 5) -> None:
        """Fail the calls in flight, give this connection's servers `timeout` seconds to drain, and hang up."""
        timeout = check_timeout(timeout)
        self._closed = True
        if bridge := self._bridges.peek():
            bridge.close(timeout, wait=not in_handler())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"NatsConnection({str(self._connector)!r})"


def bridge_of(connection: NatsConnection) -> ThreadBridge:
    """This process's way to the broker. It closes when the connection is collected, so hold on to that too."""
    bridge = connection._bridges.get()
    if connection._closed:  # before this bridge was made, or in the parent process
        bridge.broker.closed = True
    return bridge


def check_connection(connection: NatsConnection) -> NatsConnection:
    if not isinstance(connection, NatsConnection):
        raise TypeError(f"connection must be a NatsConnection(url), not {type(connection).__name__}")
    return connection
