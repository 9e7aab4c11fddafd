"""The handle by which a user waits for a server, and closes it."""

from typing import Self

from .._base.cancel import check_timeout
from .._base.fork import this_process
from ._server import SubjectServer


class NatsService:
    """A running server, as `serve` and `serve_tools` return it. It is a context manager that closes on exit."""

    def __init__(self, server: SubjectServer) -> None:
        self._server = server
        self._process = this_process()

    def close(self, timeout: float | None = 30) -> None:
        """Take no more requests, and answer those that have come. After `timeout`, abort the rest and say so to them.

        From a handler it returns at once. In a forked child, where nothing serves, it does nothing.
        """
        timeout = check_timeout(timeout)
        if self._process.is_current:
            self._server.close(timeout)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until it is closed, as a server's main thread does. False if `timeout` passed first."""
        return not self._process.is_current or self._server.ended.wait(check_timeout(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<NatsService on {self._server.subject!r}{', closed' if self._server.ended.is_set() else ''}>"
