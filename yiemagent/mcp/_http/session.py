"""One caller's dealings with an HTTP server. Nothing in here is ever used for another set of headers."""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from attrs import frozen

from ..._base.cancel import deadline_after, sooner, time_left, wait_until
from ..._base.fork import halt_if_forked, this_process
from ..._base.logs import log
from ..._http.endpoint import HttpError, check_headers
from ..._http.sse import EventTooLargeError, SSEParser
from ...errors import AgentError, MCPError
from ...run import AbortSignal, RunContext, on_abort
from .. import _handshake as handshake
from .. import protocol
from .._catalog import DEFAULT_LIFETIME
from .._handshake import LISTEN, PROBE, Agreement, Era
from ..client import read_pages
from ..protocol import Json, StatusError, cut, object_at
from .channel import Bounds, Channel, is_stream, streamed
from .headers import HeaderArguments, header_arguments_in, modern_headers

NOTIFY_TIMEOUT = 2.0  # seconds for a message that no caller waits for
_MAX_LISTENERS = 8  # each holds a thread and a socket; the other callers' lists are renewed when they expire
_LISTEN_WAIT = 1.0
_RELISTEN_AFTER = 30.0


class TransportState:
    """What the sessions of one transport have in common, in one process."""

    def __init__(self, era: Era | None) -> None:
        self.era = era
        self.owner = this_process()
        self.last_agreement: Agreement | None = None
        self.closing = AbortSignal()
        self.ids = itertools.count(1)
        self.listeners = threading.Semaphore(_MAX_LISTENERS)
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def in_background(self, job: Callable[[], object]) -> None:
        def work() -> None:
            with suppress(HttpError, AgentError, EventTooLargeError):
                halt_if_forked(self.owner)
                job()
            halt_if_forked(self.owner)

        thread = threading.Thread(target=work, name="yiemagent-mcp-http", daemon=True)
        with suppress(RuntimeError):  # the interpreter is exiting, and all of these jobs are optional
            thread.start()
        with self._lock:
            self._threads = [each for each in (*self._threads, thread) if each.is_alive()]

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            thread.join(time_left(deadline))


@frozen(eq=False)
class _OpenSession:
    agreement: Agreement
    channel: Channel
    ended: AbortSignal


class Session:
    def __init__(self, channel: Channel, shared: TransportState) -> None:
        self.version = 0  # of the list of tools
        self.users = 0  # requests in flight, counted by the transport
        self._channel = channel
        self._transport = shared
        self._changed = threading.Condition()
        self._open: _OpenSession | None = None
        self._opening = False
        self._listen_at = 0.0
        self._header_arguments: dict[str, HeaderArguments] = {}
        self._listed = False

    def request(self, method: str, params: Json, run: RunContext, scope: Bounds) -> Json:
        """The reply. A request is sent again, once, only if the server said that it turned it away unread."""
        for last_try in (False, True):
            current = self._opened(scope)
            if method == "tools/list":
                self._listen(current, scope)
            elif method == "tools/call" and current.agreement.modern and not self._listed:
                self._learn_header_arguments(current, scope)
            status, failure = 200, None
            try:
                reply = self._send(current, method, params, run, scope)
            except StatusError as error:
                status, failure, reply = error.status, error, error.reply or {}
            if not self._turned_away(current, status, reply) or last_try:
                break
        if failure and (not reply or status in (401, 403, 429)):
            raise failure
        return reply

    def end(self, deadline: float) -> None:
        current = self._open
        if current and self._drop(current) and "mcp-session-id" in current.channel.headers:
            with suppress(HttpError):
                current.channel.end_session(Bounds(AbortSignal(), sooner(deadline, NOTIFY_TIMEOUT)))

    def _turned_away(self, current: _OpenSession, status: int, reply: Json) -> bool:
        """Whether the request was refused for a reason that we can mend. If so, what was stale is forgotten."""
        error = object_at(reply, "error")
        code = error.get("code")
        from_a_tool = code in (protocol.INVALID_PARAMS, protocol.INTERNAL_ERROR)
        if current.agreement.modern and code == protocol.HEADER_MISMATCH:
            self._listed = False
            self.version += 1
            return True
        if code == protocol.VERSION_REFUSED:
            self._transport.last_agreement = None
            self._drop(current)
            return True
        # Some servers say 400, not 404, of a session that they do not know; so does an old one to a modern request.
        no_session = status == 400 and "session" in str(error.get("message")).lower()
        if not from_a_tool and (no_session or (status == 404 and "mcp-session-id" in current.channel.headers)):
            if current.agreement.modern:
                self._transport.last_agreement = None
            self._drop(current)
            return True
        if status == 400 and current.agreement.modern and not from_a_tool:
            self._transport.last_agreement = None  # it may have been replaced by an older server: ask next time
            self._drop(current)
        return False

    def _drop(self, current: _OpenSession) -> bool:
        with self._changed:
            if self._open is not current:
                return False
            self._open, self._listen_at = None, 0
            self.version += 1
        current.ended.abort()
        return True

    def _opened(self, scope: Bounds) -> _OpenSession:
        while True:
            with self._changed:
                if self._open:
                    return self._open
                if not self._opening:
                    self._opening = True
                    break
            if not wait_until(self._changed, lambda: not self._opening, scope.signal, scope.deadline):
                raise TimeoutError
        current = None
        try:
            current = self._handshake(scope)
            return current
        finally:
            with self._changed:
                self._open, self._opening = current, False
                self._changed.notify_all()

    def _handshake(self, scope: Bounds) -> _OpenSession:
        known, channel = self._transport.last_agreement, self._channel
        if known and known.modern:
            return _OpenSession(known, channel, AbortSignal())

        def ask(method: str, params: Json) -> Json:
            nonlocal channel
            id = next(self._transport.ids)
            channel = self._channel.adding(modern_headers(method, params, {})) if method == PROBE else self._channel
            try:
                with channel.post(protocol.request(id, method, params), scope) as reply:
                    channel = self._channel
                    # From this reply alone: a refusal of the probe may also name a session, which is never opened.
                    if method == "initialize" and reply.status == 200 and reply.headers.get("mcp-session-id"):
                        channel = channel.adding(check_headers({"mcp-session-id": reply.headers["mcp-session-id"]}))
                    return channel.response(reply, id, self._handler(channel, scope), scope, resumable=method != PROBE)
            except StatusError as error:
                tells_nothing = error.status in (401, 403, 407, 429) or error.status >= 500 or 300 <= error.status < 400
                if tells_nothing or not (method == PROBE or error.reply):
                    raise
                return error.reply or {}

        self._transport.last_agreement = None  # what we knew is not relied on twice, if it fails
        agreement = handshake.negotiate(ask, self._transport.era, was_legacy=known is not None)
        self._transport.last_agreement = agreement
        if not agreement.modern:
            channel = channel.adding({"mcp-protocol-version": agreement.version})
            channel.tell(protocol.notification("notifications/initialized"), scope)
        return _OpenSession(agreement, channel, AbortSignal())

    def _send(self, current: _OpenSession, method: str, params: Json, run: RunContext, scope: Bounds) -> Json:
        id, agreement, channel = next(self._transport.ids), current.agreement, current.channel
        if agreement.modern:
            arguments = self._header_arguments.get(str(params.get("name")), {}) if method == "tools/call" else {}
            channel = channel.adding(modern_headers(method, params, arguments))
        on_message = self._handler(current.channel, scope, id, run)
        try:
            with channel.post(protocol.request(id, method, agreement.params(method, params, id)), scope) as reply:
                response = channel.response(reply, id, on_message, scope, resumable=not agreement.modern)
        except BaseException as error:
            # A modern server takes the closed connection as a cancellation. A legacy one has to be told.
            unsent = isinstance(error, StatusError | ValueError) or (isinstance(error, HttpError) and not error.sent)
            if not (agreement.modern or unsent or self._transport.closing.aborted):
                notice = handshake.cancellation(id, scope.signal.aborted)
                self._transport.in_background(
                    lambda: channel.tell(notice, Bounds(AbortSignal(), deadline_after(NOTIFY_TIMEOUT)))
                )
            raise
        if agreement.modern and method == "tools/list":
            self._note_header_arguments(object_at(response, "result"))
        return agreement.reply(method, response)

    def _handler(
        self, channel: Channel, scope: Bounds, id: int | None = None, run: RunContext | None = None
    ) -> Callable[[Json], None]:
        def on_message(message: Json) -> None:
            params = object_at(message, "params")
            if message.get("id") is not None:
                channel.tell(handshake.answer_to(message), scope)
            elif message["method"] == protocol.TOOLS_CHANGED:
                self.version += 1
            elif message["method"] == protocol.PROGRESS and run and params.get("progressToken") == id:
                run.progress(protocol.progress_of(params))

        return on_message

    def _note_header_arguments(self, page: Json) -> None:
        if not isinstance(page.get("tools"), list):
            return
        kept = []
        for tool in page["tools"]:
            name = str(object_at(tool).get("name"))
            try:
                if arguments := header_arguments_in(object_at(tool, "inputSchema")):
                    self._header_arguments[name] = arguments
                else:
                    self._header_arguments.pop(name, None)
                kept.append(tool)
            except ValueError as error:
                log.warning("The MCP tool %r was left out: %s", cut(name, 200), error)
        page["tools"] = kept
        self._listed = self._listed or page.get("nextCursor") is None

    def _learn_header_arguments(self, current: _OpenSession, scope: Bounds) -> None:
        """Only its schema says which of a tool's arguments also go into headers."""

        def ask(params: Json) -> Json:
            return protocol.result_of(self._send(current, "tools/list", params, RunContext(), scope))

        with suppress(MCPError):  # the call itself will say what is wrong, if anything is
            read_pages(ask, None, follow_empty_cursor=True)
            self._listed = True

    def _listen(self, current: _OpenSession, scope: Bounds) -> None:
        """Start to hear of changes before the list is read, so that none is missed in between."""
        with self._changed:
            due = current.agreement.announces_changes and time.monotonic() >= self._listen_at
            if not due or not self._transport.listeners.acquire(blocking=False):
                return
            self._listen_at = time.monotonic() + _RELISTEN_AFTER
        ready = threading.Event()
        self._transport.in_background(lambda: self._hear_changes(current, ready))
        with on_abort(scope.signal, ready.set):
            ready.wait((time_left(sooner(scope.deadline, 2 * _LISTEN_WAIT)) or 0) / 2)

    def _hear_changes(self, current: _OpenSession, ready: threading.Event) -> None:
        """It does not reconnect. Its end makes the list stale, and whoever next needs the list starts another."""
        agreement, channel, heard = current.agreement, current.channel, False
        scope = Bounds(current.ended, deadline_after(DEFAULT_LIFETIME))
        try:
            with on_abort(self._transport.closing, current.ended.abort):
                if agreement.modern:
                    id = next(self._transport.ids)
                    request = protocol.request(id, LISTEN, agreement.params(LISTEN, handshake.listen_params(), id))
                    reply = channel.adding(modern_headers(LISTEN, {}, {})).post(request, scope)
                else:
                    reply = channel.get(scope)
                with reply:
                    if not is_stream(reply):
                        return
                    heard, on_message = True, self._handler(channel, scope)
                    if not agreement.modern:  # a modern server acknowledges
                        ready.set()
                    for message in streamed(reply, SSEParser()):
                        halt_if_forked(self._transport.owner)
                        ready.set()
                        if "method" not in message:
                            return
                        on_message(message)
        finally:
            self.version += heard
            self._transport.listeners.release()
            ready.set()
