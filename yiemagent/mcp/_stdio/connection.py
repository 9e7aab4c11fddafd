"""JSON-RPC with one run of a stdio server: many calls in flight, each reply to its own caller."""

import itertools
import re
import threading
from collections import deque
from collections.abc import Callable
from logging import DEBUG

from ..._base.cancel import deadline_after, sooner, time_left, wait_until
from ..._base.logs import log
from ...errors import MCPError, describe
from ...limits import MAX_REPLY_BYTES
from ...run import RunContext, raise_if_aborted
from .. import _handshake as handshake
from .. import protocol
from .._handshake import PROBE, Agreement, Era
from ..protocol import Json, call_error, cut, object_at
from .launch import Launch
from .process import ServerProcess

_PROBE_WAIT = 10.0
_CHECK_WAIT = 5.0
_MAX_BACKLOG = 1000  # of unread progress, and of answers that the server does not read

# Where servers put the id in a reply too long to parse.
_ID_FIRST = re.compile(rb'\s*\{\s*(?:"jsonrpc"\s*:\s*"2\.0"\s*,\s*)?"id"\s*:\s*(\d{1,18})\s*,(?!\s*"method")')
_ID_LAST = re.compile(rb'"id"\s*:\s*(\d{1,18})\s*(?:,\s*"jsonrpc"\s*:\s*"2\.0"\s*)?\}\s*$')


class NotSentError(MCPError):
    """The server went away before it saw the request, so another may be asked."""


class _PendingCall:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.progress: deque[Json] = deque(maxlen=_MAX_BACKLOG)
        self.outcome: Json | str | None = None  # the reply, or what happened instead

    def report(self, progress: Json) -> None:
        with self.changed:
            self.progress.append(progress)
            self.changed.notify()

    def settle(self, outcome: Json | str) -> None:
        with self.changed:
            if self.outcome is None:
                self.outcome = outcome
            self.changed.notify()

    def wait(self, run: RunContext, deadline: float | None) -> Json | str | None:
        """Progress is reported from here, so that no sink runs on the thread that all callers depend on."""
        while wait_until(self.changed, lambda: self.progress or self.outcome is not None, run.signal, deadline):
            outcome = self.outcome
            for _ in range(len(self.progress)):
                run.progress(self.progress.popleft())
            if outcome is not None or run.signal.aborted or time_left(deadline) == 0:
                break
        return self.outcome


class Connection:
    def __init__(
        self, launch: Launch, timeout: float | None, era: Era | None, was_legacy: bool, on_change: Callable[[], None]
    ) -> None:
        self.agreement: Agreement | None = None
        self.died_of_probe = False
        self._launch = launch
        self._timeout = timeout
        self._on_change = on_change
        self._process = ServerProcess(launch, self)
        self._changed = threading.Condition()
        self._ids = itertools.count(1)
        self._calls: dict[int, _PendingCall] = {}
        self._ended: str | None = None
        self._open_error: MCPError | None = None
        self._abandoned = self._cleared = 0  # calls given up on, and how many of them the server is known to survive
        self._retired = False
        # On a thread of its own, so that one caller's abort does not undo a slow start that others wait for.
        self._opener = threading.Thread(
            target=self._open, args=(era, was_legacy), name="yiemagent-mcp-open", daemon=True
        )

    @property
    def usable(self) -> bool:
        return not (self._ended or self._open_error or self._retired or self._process.stopping)

    @property
    def gone(self) -> bool:
        return self._process.gone

    def start(self) -> None:
        try:
            self._process.start()
            self._opener.start()
        except BaseException as error:
            self._fail_to_open(call_error(f"could not start the server {self._launch.name}: {describe(error)}"))
            raise

    def stop(self) -> None:
        self.on_end("was closed")
        self._process.stop()

    def join(self) -> None:
        self._process.join()
        if self._opener.is_alive():
            self._opener.join(1)

    def request(self, method: str, params: Json, run: RunContext, deadline: float | None) -> Json:
        if self.agreement is None:
            wait_until(self._changed, lambda: self.agreement or self._open_error, run.signal, deadline)
        if self.agreement is None:
            if self._open_error is None:
                raise self._silent_at_start()
            raise (NotSentError if self.died_of_probe else MCPError)(*self._open_error.args)
        if self._abandoned > self._cleared:
            self._check_alive(run, deadline)
        reply = self._exchange(method, params, run, deadline)
        if reply is None:
            raise self._error(f"timed out: no answer to {method} in {self._timeout:g} s")
        if isinstance(said := object_at(reply, "error").get("message"), str):
            reply["error"]["message"] = self._launch.hide_secrets(said[:100_000])
        return self.agreement.reply(method, reply)

    def _error(self, what_happened: str) -> MCPError:
        return call_error(f"the server {self._launch.name} {what_happened}")

    def _silent_at_start(self) -> MCPError:
        return self._error(f"timed out: no answer to the handshake in {self._timeout:g} s{self._process.last_words()}")

    def _open(self, era: Era | None, was_legacy: bool) -> None:
        deadline = deadline_after(self._timeout)
        asked = []

        def ask(method: str, params: Json) -> Json:
            asked.append(method)
            may_ignore = era is None and asked == [PROBE]
            limit = sooner(deadline, self._share(_PROBE_WAIT, 2)) if may_ignore else deadline
            reply = self._exchange(method, params, RunContext(), limit)
            if reply is None and not may_ignore:
                raise self._silent_at_start()
            return reply or {}

        try:
            agreement = handshake.negotiate(ask, era, was_legacy=was_legacy)
        except Exception as error:
            self.died_of_probe = era is None and asked == [PROBE] and self._ended is not None
            self._fail_to_open(call_error(str(error)))
            return
        if not agreement.modern:
            self._send(protocol.notification("notifications/initialized"))
        elif agreement.announces_changes:
            id = next(self._ids)
            params = agreement.params(handshake.LISTEN, handshake.listen_params(), id)
            self._send(protocol.request(id, handshake.LISTEN, params))
        with self._changed:
            self.agreement = agreement
            self._changed.notify_all()

    def _fail_to_open(self, error: MCPError) -> None:
        with self._changed:
            self._open_error = error
            self._changed.notify_all()
        self._process.stop(gently=False)

    def _share(self, seconds: float, parts: int) -> float:
        """That many seconds, or less if they would use up a short timeout."""
        return seconds if self._timeout is None else min(seconds, self._timeout / parts)

    def _check_alive(self, run: RunContext, deadline: float | None) -> None:
        """A server that does one thing at a time is still stuck in the call that we gave up on. Replace it if so."""
        assert self.agreement
        abandoned = self._abandoned
        method = PROBE if self.agreement.modern else "ping"
        try:
            reply = self._exchange(method, {}, run, sooner(deadline, self._share(_CHECK_WAIT, 3)), counts=False)
        except MCPError as error:
            raise NotSentError(*error.args) from None
        if reply is None:
            log.warning("The MCP server %s no longer answers, and is being replaced", self._launch.name)
            self._retired = True
            self._on_change()
            self._stop_if_unused()
            raise NotSentError(*self._error("no longer answers").args)
        self._cleared = max(self._cleared, abandoned)

    def _stop_if_unused(self) -> None:
        if self._retired and not self._calls:
            self._process.stop(gently=False)

    def _exchange(
        self, method: str, params: Json, run: RunContext, deadline: float | None, *, counts: bool = True
    ) -> Json | None:
        """The reply, or None at the deadline."""
        raise_if_aborted(run.signal)
        if time_left(deadline) == 0:  # the server would start on what nobody waits for
            return None
        id, call, agreement = next(self._ids), _PendingCall(), self.agreement
        line = protocol.encode(
            protocol.request(id, method, agreement.params(method, params, id) if agreement else params)
        )
        with self._changed:
            if self._ended or self._retired:
                raise NotSentError(*self._error(self._ended or "no longer answers").args)
            self._calls[id] = call
        outgoing = self._process.send(line)
        try:
            outcome = call.wait(run, deadline)
        finally:
            with self._changed:
                del self._calls[id]
            unseen = not isinstance(call.outcome, dict) and self._process.withdraw(outgoing)
            if not isinstance(call.outcome, dict) and agreement and counts:
                self._abandoned += 1
                if call.outcome is None and not unseen:
                    self._send(handshake.cancellation(id, run.signal.aborted))
            self._stop_if_unused()
        if outcome is None:
            raise_if_aborted(run.signal)
        if isinstance(outcome, str):
            raise (NotSentError if unseen else MCPError)(*self._error(outcome).args)
        return outcome

    def _send(self, message: Json) -> None:
        self._process.send(protocol.encode(message))

    def on_line(self, line: bytes) -> None:
        messages = handshake.messages_in(line) or _after_noise(line)
        if not messages and line.strip() and log.isEnabledFor(DEBUG):
            text = self._launch.hide_secrets(line.decode(errors="replace"))
            log.debug("MCP server %s, not JSON-RPC on stdout: %s", self._launch.name, cut(text))
        for message in messages:
            method, params = message.get("method"), object_at(message, "params")
            if method is None:
                if call := self._call(message.get("id")):
                    call.settle(message)
            elif message.get("id") is not None:
                if message.get("jsonrpc") and self._process.backlog < _MAX_BACKLOG:
                    self._send(handshake.answer_to(message))
            elif method == protocol.PROGRESS:
                if call := self._call(params.get("progressToken")):
                    call.report(protocol.progress_of(params))
            elif method == protocol.TOOLS_CHANGED:
                self._on_change()

    def _call(self, id: object) -> _PendingCall | None:
        return self._calls.get(id) if type(id) is int else None

    def on_long_line(self, head: bytes, tail: bytes | None) -> None:
        if found := _ID_FIRST.match(head) or _ID_LAST.search(tail or b""):
            if call := self._call(int(found[1])):
                call.settle(f"sent a reply too large for the limit of {MAX_REPLY_BYTES // 2**20} MiB; ask for less")
        elif tail is not None:
            log.warning("The MCP server %s wrote a line too long to read, which was skipped", self._launch.name)

    def on_end(self, what_happened: str) -> None:
        with self._changed:
            if self._ended:
                return
            self._ended = what_happened
            calls = list(self._calls.values())
        if self.agreement and not self._retired:
            self._on_change()  # the next run of the server may have other tools
        for call in calls:
            call.settle(what_happened)


def _after_noise(line: bytes) -> list[Json]:
    """A reply that follows a `print` without a newline. Anything else there may be a log of what we sent."""
    start = re.search(rb'\{"(?:jsonrpc|id|result)"', line)
    found = handshake.messages_in(line[start.start() :]) if start else []
    return [each for each in found if each.get("jsonrpc") == "2.0" and object_at(each, "result")]
