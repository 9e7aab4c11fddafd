"""The handle by which a user waits for a server, and closes it."""

from typing import Self

from .._base.cancel import check_timeout
from .._base.fork import this_process
from ._server import SubjectServer


class NatsService:
    """A running server, as `NatsConnection.serve` and `serve_tools` return it.

    A `with` block closes it at its end.
    """

    def __init__(self, server: SubjectServer) -> None:
        self._server = server
        self._process = this_process()

    def close(self, timeout: float | None = 30) -> None:
        """Stop taking requests, and wait until those that have come are answered.

        After `timeout` seconds the rest are aborted, and their callers are told. None waits without limit. Called from
        a handler, it returns at once. In a forked child, where nothing serves, it does nothing.
        """
        timeout = check_timeout(timeout)
        if self._process.is_current:
            self._server.close(timeout)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the server is closed, as a server's main thread does.

        It returns True then, or False if `timeout` seconds have passed first.
        """
        return not self._process.is_current or self._server.ended.wait(check_timeout(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<NatsService on {self._server.subject!r}{', closed' if self._server.ended.is_set() else ''}>"
