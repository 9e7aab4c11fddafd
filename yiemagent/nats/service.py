"""The server's side of a subject. _request.py shows the conversation."""

from typing import Self

from .._base.cancel import check_timeout
from .._base.fork import this_process
from ._loop import FLUSH_TIMEOUT
from ._server import SubjectServer
from ._workers import in_handler


class NatsService:
    """A running server, as `serve` and `serve_tools` return it. It is a context manager that closes on exit."""

    def __init__(self, service: SubjectServer) -> None:
        self._service = service
        self._process = this_process()

    def close(self, timeout: float | None = 30) -> None:
        """Take no more requests, and answer those that have come. After `timeout`, abort the rest and say so to them.

        From a handler it returns at once. In a forked child, where nothing serves, it does nothing.
        """
        timeout = check_timeout(timeout)
        if self._process == this_process():
            self._service.broker.call(self._service.broker.spawn, self._service.drain, timeout)
            if not in_handler():
                self._service.join(None if timeout is None else timeout + 5 * FLUSH_TIMEOUT)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until it is closed, as a server's main thread does. False if `timeout` passed first."""
        return self._process != this_process() or self._service.ended.wait(check_timeout(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<NatsService on {self._service.subject!r}{', closed' if self._service.ended.is_set() else ''}>"
