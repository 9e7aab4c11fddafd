"""An MCP server behind a URL, by Streamable HTTP."""

import hashlib
import re
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._base.callbacks import with_run
from .._base.cancel import check_timeout, deadline_after
from .._base.fork import PerProcess
from .._http.endpoint import HttpError, HttpTimeoutError, check_headers
from ..errors import describe
from ..run import AbortSignal, RunContext, on_abort, raise_if_aborted
from ._catalog import MAX_CALLERS
from ._handshake import Era, check_era
from ._http.channel import Address, Bounds, Channel
from ._http.session import NOTIFY_TIMEOUT, Session, TransportState
from .client import BuiltInTransport, Transport
from .protocol import Json, StatusError, call_error

_SECRET_HEADER = re.compile("auth|key|token|secret|cookie")


class _Sessions:
    """A session for each set of headers; past a limit, the one longest unused is ended."""

    def __init__(self, era: Era | None) -> None:
        self.shared = TransportState(era)
        self._lock = threading.Lock()
        self._by_caller: OrderedDict[bytes, Session] = OrderedDict()

    def version(self, caller: bytes) -> int:
        session = self._by_caller.get(caller)
        return session.version if session else 0

    @contextmanager
    def use(self, address: Address, headers: dict[str, str]) -> Iterator[Session]:
        caller, evicted = _caller(headers), None
        with self._lock:
            if (session := self._by_caller.get(caller)) is None:
                channel = Channel(address, headers, (*address.secrets, *_secrets(headers)))
                session = self._by_caller[caller] = Session(channel, self.shared)
            self._by_caller.move_to_end(caller)
            session.users += 1
        try:
            yield session
        finally:
            with self._lock:
                session.users -= 1
                if len(self._by_caller) > MAX_CALLERS:
                    idle = (key for key, each in self._by_caller.items() if not each.users)
                    evicted = self._by_caller.pop(next(idle, b""), None)
            if evicted:
                self.shared.in_background(partial(evicted.end, time.monotonic() + NOTIFY_TIMEOUT))

    def close(self) -> None:
        self.shared.closing.abort()
        with self._lock:
            sessions, self._by_caller = self._by_caller, OrderedDict()
        deadline = time.monotonic() + 2 * NOTIFY_TIMEOUT
        self.shared.join(deadline - NOTIFY_TIMEOUT)  # cancellations go out while their sessions still exist
        for session in sessions.values():
            session.end(deadline)
        self.shared.join(deadline)


class HttpTransport(BuiltInTransport):
    """Connects on first use. `timeout` bounds each request whole; `era` skips the detection of the protocol's era.

    `headers` is a dict, or a function of the `RunContext` that returns one. The function is called on the caller's
    thread before each turn and each request, and once more after a 401; if it raises, nothing is sent. Each distinct
    set of headers has its own session and its own list of tools.
    """

    _negotiates = True

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | Callable[[RunContext], Mapping[str, str] | None] | None = None,
        timeout: float | None = 60,
        era: Era | None = None,
    ) -> None:
        self.timeout = check_timeout(timeout)
        self._address = Address(url)
        self._headers = with_run(headers, "headers") if callable(headers) else _checked(headers)
        self._sessions = PerProcess(partial(_Sessions, check_era(era)))
        weakref.finalize(self, _abandon, self._sessions).atexit = False

    def __repr__(self) -> str:
        return f"<HttpTransport {self._address.name}>"

    def __call__(self, method: str, params: Mapping[str, Any] | None = None, run: RunContext | None = None) -> Json:
        run, params = run or RunContext(), dict(params or {})
        headers = self._headers_for(run)
        try:
            return self._request_as(headers, method, params, run)
        except StatusError as error:
            if error.status != 401 or (renewed := self._headers_for(run)) == headers:
                raise
        return self._request_as(renewed, method, params, run)

    def close(self) -> None:
        """End this process's sessions and close its connections. Calls in flight fail, and so do later ones."""
        self._sessions.get().close()
        self._address.close()

    def _view(self, run: RunContext) -> tuple[Hashable, object, Transport]:
        headers = self._headers_for(run)
        caller = _caller(headers)
        return caller, self._sessions.get().version(caller), partial(self._request_as, headers)

    def _headers_for(self, run: RunContext) -> dict[str, str]:
        if not callable(self._headers):
            return self._headers
        try:
            return _checked(self._headers(run, run=run))
        except Exception as error:
            hint = " (the RunContext had no deps)" if run.deps is None else ""
            raise call_error(f"the headers function of {self._address.name} failed{hint}: {describe(error)}") from error

    def _request_as(self, headers: dict[str, str], method: str, params: Json, run: RunContext) -> Json:
        sessions, scope = self._sessions.get(), Bounds(AbortSignal(), deadline_after(self.timeout))
        closing = sessions.shared.closing
        try:
            with on_abort(run.signal, scope.signal.abort), on_abort(closing, scope.signal.abort):
                raise_if_aborted(scope.signal)
                with sessions.use(self._address, headers) as session:
                    return session.request(method, params, run, scope)
        except Exception as error:
            raise_if_aborted(run.signal)
            if closing.aborted:
                raise call_error(f"the transport to {self._address.name} was closed; make a new one") from None
            if isinstance(error, HttpTimeoutError | TimeoutError):
                late = f"{self._address.name} timed out: no answer to {method} in {self.timeout:g} s"
                raise call_error(late) from None
            if isinstance(error, HttpError):
                raise call_error(str(error)) from None
            raise


def _abandon(sessions: PerProcess[_Sessions]) -> None:
    if mine := sessions.peek():
        mine.shared.closing.abort()


def _checked(headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping | None):
        raise TypeError(f"headers must be a dict, or a function that returns one; not {type(headers).__name__}")
    return {name.lower(): value for name, value in check_headers(headers or {}).items()}


def _caller(headers: dict[str, str]) -> bytes:
    return hashlib.sha256(repr(sorted(headers.items())).encode()).digest()


def _secrets(headers: dict[str, str]) -> list[str]:
    private = [value for name, value in headers.items() if len(value) >= 16 or _SECRET_HEADER.search(name)]
    return [value.rpartition(" ")[2] for value in private]
