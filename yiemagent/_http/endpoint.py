"""The one way in which the library speaks HTTP: on requests, with a total deadline and an abort that cut any phase.

    endpoint = Endpoint("https://example.com/v1/chat")
    with endpoint.request("POST", body=b"{}", headers={...}, signal=run.signal, timeout=60) as reply:
        reply.status, reply.headers, reply.read()  # or reply.chunks()

Nothing is resent, no redirect is followed and no cookie is kept.
"""

import base64
import re
import socket
import ssl
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Self
from urllib.parse import unquote, urlsplit, urlunsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from .._base.cancel import CancelScope
from .._base.fork import PerProcess
from .._base.redaction import public_url
from ..limits import MAX_REPLY_BYTES
from ..run import raise_if_aborted
from ..version import __version__
from .request_socket import LINE, IdleConnections, Line, cuttable

_READ_SIZE = 2**16
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_FAILURES = (OSError, ValueError, urllib3.exceptions.HTTPError)  # those of requests are OSErrors


class HttpError(Exception):
    """A request got no whole reply. The message names the endpoint and holds no credentials.

    `sent` is False only if the server cannot have got the request. `transient`: another try may go better.
    """

    def __init__(self, message: str, *, sent: bool, transient: bool = True) -> None:
        super().__init__(message)
        self.sent = sent
        self.transient = transient


class HttpTimeoutError(HttpError):
    """The request's deadline passed."""


class HttpTooLargeError(HttpError):
    """The reply passed its size cap."""


def check_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """A copy with values stripped. A bad value raises `ValueError`, which does not show it, as it may be a key."""
    checked = {}
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise ValueError("a header's name must be one word, such as 'X-Title', with no colon or value in it")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value.strip()):
            raise ValueError(f"the value of the header {name} must be a string of printable ASCII on one line")
        checked[name] = value.strip()
    return checked


class Endpoint:
    """One URL and its connections. Safe among threads and across a fork; building one does no I/O."""

    def __init__(self, url: str, what: str = "url") -> None:
        if not isinstance(url, str):
            raise TypeError(f"{what} must be a string, not {type(url).__name__}")
        self.name = public_url(url.strip())
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
            prepared = requests.PreparedRequest()
            prepared.prepare_url(urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2])), None)
        except ValueError:
            valid = False
        if not valid:
            raise ValueError(f"{what} must be a URL such as http://127.0.0.1:8080/v1, not {self.name!r}")
        self._url = str(prepared.url)
        self._headers = {"user-agent": f"yiemagent/{__version__}"}
        # What a server might echo, and no error may show.
        self.secrets = [unquote(pair.partition("=")[2]) for pair in parts.query.split("&") if "=" in pair]
        self.has_login = bool(parts.username or parts.password)
        if self.has_login:
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
            token = base64.b64encode(f"{user}:{password}".encode()).decode()
            self._headers["authorization"] = f"Basic {token}"
            self.secrets += [password or user, token]
        self._adapters: PerProcess[dict[str, _Adapter]] = PerProcess(dict)

    def __repr__(self) -> str:
        return f"Endpoint({self.name!r})"

    def request(
        self,
        method: str,
        *,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        scope: CancelScope | None = None,
        max_bytes: int | None = MAX_REPLY_BYTES,
    ) -> "Reply":
        """Send a request and wait for the reply's headers, whatever its status. The caller closes the reply.

        `scope` covers everything up to the body's last byte. `headers` must have passed `check_headers`.
        This and the reply's methods raise `HttpError`, or the signal's reason once it is set.
        """
        prepared: Any = requests.PreparedRequest()
        prepared.method, prepared.url, prepared.body = method, self._url, body
        prepared.headers = self._headers | {name.lower(): value for name, value in (headers or {}).items()}
        if body is not None:
            prepared.headers.pop("content-length", None)
            prepared.headers["Content-Length"] = str(len(body))
        scope = scope or CancelScope()
        line = Line(scope.signal, scope.timeout)
        token = LINE.set(line)
        adapter = None
        try:
            line.time_left()
            adapter = self._adapter()
            return Reply(self.name, adapter.send(prepared), line, max_bytes)
        except BaseException as error:
            line.close()
            if not isinstance(error, _FAILURES):
                raise
            failure = _explain(error, self.name + (adapter.via if adapter else ""), line)
        finally:
            LINE.reset(token)
        raise failure  # outside the handler: the errors of requests quote the query, which may hold a key

    def _adapter(self) -> "_Adapter":
        mine = self._adapters.get()
        return mine.get("adapter") or mine.setdefault("adapter", _Adapter(self._url))

    def close(self) -> None:
        """Close this process's idle connections; those in use close as they finish. A later request reconnects."""
        if adapter := (self._adapters.peek() or {}).pop("adapter", None):
            adapter.close()


class _Adapter(HTTPAdapter):
    """An adapter for one URL, which works out once what requests would work out for each request."""

    def __init__(self, url: str) -> None:
        super().__init__(pool_connections=1, pool_maxsize=1)
        with requests.Session() as session:
            settings = session.merge_environment_settings(url, {}, None, None, None)
        proxies, verify = settings["proxies"], settings["verify"] or True
        proxy = requests.utils.select_proxy(url, proxies)
        self.via = f" (through the proxy {public_url(proxy)}; see NO_PROXY)" if proxy else ""
        request = requests.PreparedRequest()
        request.url = url
        try:
            pool: Any = super().get_connection_with_tls_context(request, verify, proxies)
        except ValueError:
            raise ValueError(f"it cannot be reached this way{self.via}; check HTTPS_PROXY and HTTP_PROXY") from None
        try:
            super().cert_verify(pool, url, verify, None)  # type: ignore[no-untyped-call]
        except OSError:
            raise ValueError(f"REQUESTS_CA_BUNDLE names {verify}, which does not exist") from None
        pool.ConnectionCls = cuttable(pool.ConnectionCls)
        pool.pool = IdleConnections()
        weakref.finalize(pool, pool.pool.close)
        self._pool = pool
        self._target: str = super().request_url(request, proxies)

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        return self._pool

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        pass

    def request_url(self, *args: Any, **kwargs: Any) -> str:
        return self._target

    def build_response(self, req: Any, resp: Any) -> Any:
        return resp  # urllib3's own: the wrapper would only add cookies and a guess at the encoding

    def close(self) -> None:
        self._pool.close()
        super().close()


class Reply:
    """A reply whose body is still to be read. One thread at a time uses it; another cuts it by the signal."""

    def __init__(self, name: str, raw: Any, line: Line, max_bytes: int | None) -> None:
        self.status: int = raw.status
        self.headers: Mapping[str, str] = raw.headers  # names match in any case
        self.max_bytes = max_bytes
        self._name = name
        self._raw = raw
        self._line = line
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def read(self) -> bytes:
        """The rest of the body."""
        length = self._raw.length_remaining
        if length is None or self._size or "content-encoding" in self.headers:
            return b"".join(self.chunks())
        self._check_size(length)
        return self._read(self._raw.read, None)

    def chunks(self) -> Iterator[bytes]:
        """The body as it arrives."""
        self._check_size(self._size + (self._raw.length_remaining or 0))
        while chunk := self._read(self._raw.read1, _READ_SIZE):
            self._size += len(chunk)
            self._check_size(self._size)
            yield chunk

    def drain(self, patience: float = 0.05) -> None:
        """Read past the end of a stream that has said all it has to, so that its connection can be used again."""
        self._line.shorten(patience)
        with suppress(HttpError):
            for _ in self.chunks():
                pass

    def close(self) -> None:
        """Close the socket, unless the body was read to its end."""
        if self._raw.length_remaining == 0 and not self._raw.closed:
            with suppress(*_FAILURES):
                self._raw.read()  # there is no body, and this gives the connection back
        if self._line.close():
            self._raw.close()
            self._raw.release_conn()

    def _read(self, read: Any, amount: int | None) -> bytes:
        try:
            chunk: bytes = read(amount, decode_content=True)
        except _FAILURES as error:
            self.close()
            failure = _explain(error, self._name, self._line)
        else:
            raise_if_aborted(self._line.signal)  # a socket that was shut reads as a body that ended
            return chunk
        raise failure

    def _check_size(self, size: int) -> None:
        if self.max_bytes is not None and size > self.max_bytes:
            self.close()
            message = f"The reply of {self._name} is too large: the limit is {self.max_bytes:,} bytes."
            raise HttpTooLargeError(message, sent=True, transient=False)


def _explain(error: BaseException, name: str, line: Line) -> Exception:
    if line.signal.aborted and line.signal._reason is not None:
        return line.signal._reason
    if line.inherited:
        return HttpError(
            f"The request to {name} belongs to the process that forked this one.", sent=True, transient=False
        )
    if line.deadline is not None and time.monotonic() >= line.deadline - 0.005:
        doing = "waiting for" if line.sent else "connecting to"
        return HttpTimeoutError(f"Timed out after {line.timeout:g} s {doing} {name}.", sent=line.sent)
    cause = _root_cause(error)
    reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
    if line.sent:
        # Only the system's own words: other errors quote what the server sent.
        reason = reason if isinstance(cause, OSError) else "the reply was cut short or is not HTTP"
        return HttpError(f"The connection to {name} broke: {reason}.", sent=True)
    advice, transient = "Check the URL, and that the server is running.", not isinstance(cause, ValueError)
    if isinstance(cause, ssl.SSLCertVerificationError):
        advice, transient = "For a private certificate authority, set REQUESTS_CA_BUNDLE.", False
    elif isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        advice, transient = "If the server speaks plain HTTP, start the URL with http://.", False
    elif isinstance(cause, socket.gaierror):
        advice, transient = "Check the host's name.", cause.errno == socket.EAI_AGAIN
    return HttpError(f"Could not connect to {name}: {reason}. {advice}", sent=False, transient=transient)


def _root_cause(error: BaseException) -> BaseException:
    """The first error on the way down that neither requests nor urllib3 made."""
    while type(error).__module__.startswith(("requests", "urllib3")):
        below = error.__cause__ or error.__context__
        below = below or next((arg for arg in error.args if isinstance(arg, BaseException)), None)
        if below is None:
            break
        error = below
    return error
