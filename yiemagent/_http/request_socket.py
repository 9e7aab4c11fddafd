"""The socket under an HTTP request: how a deadline bounds each wait on it, and how an abort ends that wait.

The timeouts of requests bound one read each, and before the headers arrive it offers nothing to close.
"""

import _socket
import errno
import http.client
import io
import ipaddress
import os
import queue
import selectors
import socket
import ssl
import threading
import time
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from urllib3.util import wait_for_read

from .._base.fork import halt_if_forked, this_process
from ..run import AbortSignal, on_abort

_CONNECT_SECONDS = 10.0  # for each of a host's addresses but the last, so that a dead one leaves time for the next
_LAST_CONNECT_SECONDS = 30.0
_IDLE_SECONDS = 5.0
_SEND_SIZE = 2**18
_JOIN_SIZE = 2**17


class Line:
    """One request's hold on a socket, from before there is one until its connection is given back."""

    def __init__(self, signal: AbortSignal | None, timeout: float | None) -> None:
        self.signal = signal or AbortSignal()
        self.timeout = timeout
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self.sent = False
        self._process = this_process()
        self._lock = threading.RLock()
        # A descriptor of our own. The connection's may be closed and its number reused at any time, is hidden
        # during a TLS handshake, and would drop its encryption if it were shut down under a writer.
        self._handle: _socket.socket | None = None
        self._watch: on_abort | None = on_abort(self.signal, self._cut)
        self._watch.__enter__()

    @property
    def inherited(self) -> bool:
        """Whether the request is that of a process from which this one was forked."""
        return self._process != this_process()

    def time_left(self, at_most: float | None = None) -> float | None:
        """The timeout for the next wait. Raises `OSError` if there must be none."""
        if self.signal.aborted or self.inherited:
            raise ConnectionAbortedError("the request was given up")
        if self.deadline is None:
            return at_most
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("timed out")
        return left if at_most is None else min(left, at_most)

    def shorten(self, seconds: float) -> None:
        self.timeout = seconds
        self.deadline = time.monotonic() + seconds

    def hold(self, sock: Any) -> None:
        """From now on an abort shuts `sock`. One that came earlier is seen by the next `time_left`."""
        if self._handle is None:
            self._handle = _socket.socket(fileno=_socket.dup(sock.fileno()))

    def let_go(self) -> None:
        """The connection may serve another request now, which this one's abort must not touch."""
        if not self.inherited:
            with self._lock:
                handle, self._handle = self._handle, None
            if handle is not None:
                handle.close()

    def close(self) -> bool:
        """End the request, and shut a socket that it still holds. False if there is nothing more to do."""
        watch, self._watch = self._watch, None
        if watch is None or self.inherited:
            return False
        watch.__exit__()
        if self._handle is not None:
            self._cut()  # closing alone tells the server nothing while a forked child has a copy
            self.let_go()
        return True

    def _cut(self) -> None:
        if not self.inherited:
            with self._lock, suppress(OSError):
                if self._handle is not None:
                    self._handle.shutdown(socket.SHUT_RDWR)


# How a connection, deep inside urllib3, finds the request that it serves.
LINE: ContextVar[Line] = ContextVar("yiemagent_line")


class _TimedReader(io.RawIOBase):
    def __init__(self, raw: Any, sock: Any, line: Line) -> None:
        self._raw = raw
        self._sock = sock
        self._line = line

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        if not type(self._sock).__module__.startswith("gevent"):
            self._sock.settimeout(self._line.time_left())
            return self._raw.readinto(buffer)
        # A waiting greenlet lives on in a forked child, where it must not take its parent's bytes. So it waits
        # without reading, and looks again at whose request this is.
        self._sock.settimeout(0)
        while True:
            timeout = self._line.time_left()
            with suppress(ssl.SSLWantReadError):
                if (size := self._raw.readinto(buffer)) is not None:
                    return size
            wait_for_read(self._sock, timeout)

    def close(self) -> None:
        # A reply closes its reader before urllib3 takes the connection back. So does a proxy's answer to CONNECT.
        if self._line.sent:
            self._line.let_go()
        self._raw.close()
        super().close()


class _TimedResponse(http.client.HTTPResponse):
    def __init__(self, sock: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.fp = io.BufferedReader(_TimedReader(self.fp.detach(), sock, LINE.get()))


@cache
def cuttable(base: Any) -> type:
    """A subclass of one of urllib3's connection classes that obeys the current `Line`."""

    class Connection(base):  # type: ignore[misc]
        response_class = _TimedResponse
        _parts: list[bytes] | None = None

        def _new_conn(self) -> Any:
            line = LINE.get()
            if hasattr(self, "_socks_options"):  # PySocks connects by itself, so only the deadline applies
                self.timeout = line.time_left(_LAST_CONNECT_SECONDS)
                sock = super()._new_conn()
            else:
                sock = _connect(self._dns_host.strip("[]"), self.port, line)
            self.sock = sock  # so that urllib3 closes it if the next lines raise
            line.hold(sock)
            sock.settimeout(line.time_left())  # bounds a TLS handshake as a whole
            return sock

        def request(self, *args: Any, **kwargs: Any) -> None:
            """Write the head and the body together: a write of its own for the head wakes the server twice."""
            if self.sock is None:
                self.connect()
            parts: list[bytes] = []
            self._parts = parts
            try:
                super().request(*args, **kwargs)
            finally:
                self._parts = None
            line = LINE.get()
            line.hold(self.sock)
            for part in [b"".join(parts)] if len(parts[-1]) < _JOIN_SIZE else parts:
                for start in range(0, len(part), _SEND_SIZE):  # TLS applies a timeout to each record, not to the whole
                    self.sock.settimeout(line.time_left())
                    line.sent = True
                    self.sock.sendall(memoryview(part)[start : start + _SEND_SIZE])

        def send(self, data: bytes) -> None:
            if self._parts is None:  # a CONNECT to a proxy
                super().send(data)
            else:
                self._parts.append(data)

    return Connection


class IdleConnections:
    """Takes the place of the queue in urllib3's pool, which has a fixed size and never shrinks.

    It holds as many connections as were in use together lately, and always the newest. Each step is one atomic
    operation on the deque, so there is no lock for a fork or a greenlet to trip over.
    """

    def __init__(self) -> None:
        self._idle: deque[tuple[float, Any]] = deque()

    def get(self, block: bool = False, timeout: float | None = None) -> Any:
        self._trim()
        try:
            return self._idle.pop()[1]
        except IndexError:
            raise queue.Empty from None

    def put(self, connection: Any, block: bool = False) -> None:
        if connection is not None and connection.sock is not None:
            self._idle.append((time.monotonic(), connection))
        self._trim()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[1].close()

    def _trim(self) -> None:
        with suppress(IndexError):
            while len(self._idle) > 1 and time.monotonic() - self._idle[0][0] > _IDLE_SECONDS:
                self._idle.popleft()[1].close()


def _connect(host: str, port: int, line: Line) -> socket.socket:
    *others, last = _look_up(host, port, line)
    for address in others:
        with suppress(OSError):
            return _connect_to(address, line, _CONNECT_SECONDS)
    return _connect_to(last, line, _LAST_CONNECT_SECONDS)


def _connect_to(address: Any, line: Line, patience: float) -> socket.socket:
    family, kind, protocol, _, target = address
    timeout = line.time_left(patience)
    sock = socket.socket(family, kind, protocol)
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A long wait for a model is silent, and routers forget silent connections without telling either end.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            with suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        sock.setblocking(False)
        code = sock.connect_ex(target)
        if code in (errno.EINPROGRESS, errno.EWOULDBLOCK):
            _wait_until_writable(sock, line, timeout)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def _wait_until_writable(sock: socket.socket, line: Line, timeout: float | None) -> None:
    # Not every system lets a shutdown end a connect, so the abort comes by a second socket.
    ear, bell = socket.socketpair()

    def ring() -> None:
        if not line.inherited:
            bell.send(b"!")

    with ear, bell, selectors.DefaultSelector() as selector, on_abort(line.signal, ring):
        selector.register(sock, selectors.EVENT_WRITE)
        selector.register(ear, selectors.EVENT_READ)
        if not selector.select(timeout):
            raise TimeoutError("timed out")
    line.time_left()


def _look_up(host: str, port: int, line: Line) -> list[Any]:
    if _is_literal(host):
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # Nothing interrupts the resolver, so it gets a thread, which ends when the resolver answers or gives up.
    outcome: list[Any] = []
    done = threading.Event()

    def resolve() -> None:
        try:
            outcome.append(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except Exception as error:
            outcome.append(error)
        done.set()
        halt_if_forked(line._process)

    thread = threading.Thread(target=resolve, name="yiemagent-lookup", daemon=True)
    thread.start()
    with on_abort(line.signal, done.set):
        done.wait(line.time_left())
    if not outcome:
        raise TimeoutError("the name lookup timed out")
    line.time_left()
    thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return list(outcome[0])


def _is_literal(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True
