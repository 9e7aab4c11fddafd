"""An MCP server behind a URL, by Streamable HTTP."""

import hashlib
import re
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._base.callbacks import with_run
from .._base.cancel import CancelScope, check_timeout
from .._base.fork import PerProcess
from .._base.threads import guarded
from .._http.endpoint import HttpError, HttpTimeoutError, check_headers
from ..errors import describe
from ..run import RunContext, on_abort, raise_if_aborted
from ._handshake import Era, check_era
from ._http.channel import Address, Channel
from ._http.session import SessionPool
from .client import Caller, NegotiatingTransport
from .protocol import Json, StatusError, call_error

_SECRET_HEADER = re.compile("auth|key|token|secret|cookie")


class HttpTransport(NegotiatingTransport):
    """Connects on first use. `timeout` bounds each request whole.

    `era` says which kind of server it is, to save finding that out: "modern" for MCP 2026-07-28, or "legacy" for the
    older versions, which open with a handshake.

    `headers` is a dict, or a function of the `RunContext` that returns one. The function is called on the caller's
    thread before each turn and each request, and once more after a 401; if it raises, nothing is sent. Each distinct
    set of headers has its own session and its own list of tools.
    """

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
        self._sessions = PerProcess(partial(SessionPool, check_era(era)))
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
        sessions = self._sessions.get()
        guarded(sessions.close, sessions.closing.abort)  # even after an interrupt, no call or listener goes on
        self._address.close()

    def _caller(self, run: RunContext) -> Caller:
        headers = self._headers_for(run)
        key = _digest(headers)
        return Caller(key, self._sessions.get().tools_version(key), partial(self._request_as, headers))

    def _headers_for(self, run: RunContext) -> dict[str, str]:
        if not callable(self._headers):
            return self._headers
        try:
            return _checked(self._headers(run, run=run))
        except Exception as error:
            hint = " (the RunContext had no deps)" if run.deps is None else ""
            raise call_error(f"the headers function of {self._address.name} failed{hint}: {describe(error)}") from error

    def _request_as(self, headers: dict[str, str], method: str, params: Json, run: RunContext) -> Json:
        # The scope has a signal of its own, which both the run's abort and `close` set.
        sessions, scope = self._sessions.get(), CancelScope(self.timeout)
        channel = Channel(self._address, headers, (*self._address.secrets, *_secrets(headers)))
        try:
            with on_abort(run.signal, scope.signal.abort), on_abort(sessions.closing, scope.signal.abort):
                raise_if_aborted(scope.signal)
                return sessions.use(_digest(headers), channel, lambda each: each.request(method, params, run, scope))
        except Exception as error:
            raise_if_aborted(run.signal)
            if sessions.closing.aborted:
                raise call_error(f"the transport to {self._address.name} was closed; make a new one") from None
            if isinstance(error, HttpTimeoutError | TimeoutError):
                late = f"{self._address.name} timed out: no answer to {method} in {self.timeout:g} s"
                raise call_error(late) from None
            if isinstance(error, HttpError):
                raise call_error(str(error)) from None
            raise


def _abandon(sessions: PerProcess[SessionPool]) -> None:
    if mine := sessions.peek():
        mine.closing.abort()


def _checked(headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping | None):
        raise TypeError(f"headers must be a dict, or a function that returns one; not {type(headers).__name__}")
    return {name.lower(): value for name, value in check_headers(headers or {}).items()}


def _digest(headers: dict[str, str]) -> bytes:
    """Tells callers apart, without keeping their tokens in the keys of a cache."""
    return hashlib.sha256(repr(sorted(headers.items())).encode()).digest()


def _secrets(headers: dict[str, str]) -> list[str]:
    """The values that no error may show, each without a scheme such as "Bearer"."""
    private = [value for name, value in headers.items() if len(value) >= 16 or _SECRET_HEADER.search(name)]
    return [value.rpartition(" ")[2] for value in private]
