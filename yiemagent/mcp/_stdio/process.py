"""A server's process: lines in and out, and an end that takes its descendants along."""

import atexit
import os
import select
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from logging import DEBUG
from typing import IO, Protocol

from attrs import define, field

from ..._base.fork import PerProcess, Process, halt_if_forked, this_process
from ..._base.logs import log
from ...limits import MAX_REPLY_BYTES
from .launch import Launch

GRACE = 2.0  # after the end of input, and again after SIGTERM
_CHUNK = 2**16
_EDGE = 256  # what is kept of each end of a line that is too long
_STDERR_KEPT = 8192
_STDERR_SHOWN = 1500


class Listener(Protocol):
    """Called on the process's own threads."""

    def on_line(self, line: bytes) -> None: ...

    def on_long_line(self, head: bytes, tail: bytes | None) -> None:
        """Called when a line passes the limit, and again, with its `tail`, when it ends."""

    def on_end(self, what_happened: str) -> None: ...


@define(eq=False)
class Outgoing:
    line: bytes = field(repr=False)
    begun: bool = False  # whether the server may have read any of it


class _Pipe:
    """The wait for a pipe is apart from its use, so that a forked child cannot take its parent's replies."""

    def __init__(self, descriptor: int, owner: Process) -> None:
        self._descriptor = descriptor
        self._owner = owner
        if sys.platform != "win32":
            os.set_blocking(descriptor, False)

    def read(self) -> bytes:
        while True:
            self._wait(writing=False)
            with suppress(BlockingIOError):
                return os.read(self._descriptor, _CHUNK)

    def write(self, data: memoryview) -> int:
        while True:
            self._wait(writing=True)
            with suppress(BlockingIOError):
                return os.write(self._descriptor, data)

    def _wait(self, *, writing: bool) -> None:
        if sys.platform != "win32":
            poll = select.poll()
            poll.register(self._descriptor, select.POLLOUT if writing else select.POLLIN)
            poll.poll()
        halt_if_forked(self._owner)


class ServerProcess:
    """Each pipe has a thread, so no caller ever blocks on the server. `_keep` starts the process and ends it."""

    def __init__(self, launch: Launch, listener: Listener) -> None:
        self._launch = launch
        self._listener = listener
        self._owner = this_process()
        self._changed = threading.Condition()
        self._to_write = threading.Condition()
        self._outbox: deque[Outgoing] = deque()
        self._stderr = b""
        self._grace: float | None = None  # set once the process is to end
        self._busy: set[str] = set()
        self._keeper = threading.Thread(target=self._keep, name="yiemagent-mcp-keeper", daemon=True)

    def start(self) -> None:
        _running.get().add(self)
        try:
            self._keeper.start()
        except BaseException:
            _running.get().discard(self)
            raise

    def send(self, line: bytes) -> Outgoing:
        outgoing = Outgoing(line + b"\n")
        with self._to_write:
            self._outbox.append(outgoing)
            self._to_write.notify()
        return outgoing

    def withdraw(self, outgoing: Outgoing) -> bool:
        """True if the server has seen none of it, and now never will."""
        with self._to_write:
            with suppress(ValueError):
                self._outbox.remove(outgoing)
            return not outgoing.begun

    @property
    def backlog(self) -> int:
        return len(self._outbox)

    @property
    def stopping(self) -> bool:
        return self._grace is not None

    @property
    def gone(self) -> bool:
        return self.stopping and self not in _running.get()

    def stop(self, *, gently: bool = True) -> None:
        """Close its input and signal it: if `gently`, only after `GRACE` seconds. Returns at once."""
        with self._changed:
            if self._grace is None:
                self._grace = GRACE if gently else 0
            self._changed.notify_all()
        with self._to_write:
            self._to_write.notify()

    def join(self) -> None:
        with suppress(RuntimeError):  # not started yet; it will then see that it is to stop
            self._keeper.join(3 * GRACE + 1)

    def last_words(self) -> str:
        text = self._launch.hide_secrets(self._stderr.decode(errors="replace")).strip()
        return f". Its stderr ends: {text[-_STDERR_SHOWN:]}" if text else ""

    def _keep(self) -> None:
        halt_if_forked(self._owner)
        try:
            if not self.stopping:
                self._supervise(self._launch.spawn())
        except Exception as error:
            self._listener.on_end(self._launch.explain(error))
        finally:
            self.stop()
            _running.get().discard(self)

    def _supervise(self, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdin and child.stdout and child.stderr
        threads = []
        try:
            threads.append(self._work("exit", lambda _: child.wait(), None))
            threads.append(self._work("stdin", self._write, child.stdin))
            threads.append(self._work("stdout", self._read, child.stdout))
            threads.append(self._work("stderr", self._drain, child.stderr))
            self._wait(lambda: self.stopping, None)
            # Its last reply and its last words may still be in the pipes, which a descendant may also hold open.
            self._wait(lambda: not self._busy, min(self._grace or 0, 0.5))
            self._listener.on_end(_describe_end(child.returncode) + self.last_words())
            self._wait(lambda: "exit" not in self._busy, max((self._grace or 0) - 0.5, 0))
            self._signal_all(child, kill=False)
            self._wait(lambda: not self._busy, GRACE)
        finally:
            self.stop()
            self._signal_all(child, kill=True)
        if self._wait(lambda: not self._busy, 1):
            for thread in threads:
                thread.join(1)

    def _signal_all(self, child: "subprocess.Popen[bytes]", *, kill: bool) -> None:
        if self._owner == this_process():
            with suppress(OSError):  # all gone already
                if sys.platform == "win32":
                    child.kill()
                else:
                    os.killpg(child.pid, signal.SIGKILL if kill else signal.SIGTERM)

    def _wait(self, ready: Callable[[], bool], timeout: float | None) -> bool:
        with self._changed:
            done = self._changed.wait_for(ready, timeout)
        halt_if_forked(self._owner)
        return done

    def _work(self, name: str, job: Callable[..., object], pipe: IO[bytes] | None) -> threading.Thread:
        def work() -> None:
            try:
                with suppress(OSError):
                    job(pipe and _Pipe(pipe.fileno(), self._owner))
            finally:
                if name != "stderr":  # a server can do without that one
                    self.stop()
                if pipe is not None:
                    with suppress(OSError):
                        pipe.close()
                with self._changed:
                    self._busy.discard(name)
                    self._changed.notify_all()

        self._busy.add(name)
        thread = threading.Thread(target=work, name=f"yiemagent-mcp-{name}", daemon=True)
        thread.start()
        return thread

    def _write(self, pipe: _Pipe) -> None:
        while True:
            with self._to_write:
                self._to_write.wait_for(lambda: self._outbox or self.stopping)
                if not self._outbox:
                    return
                outgoing = self._outbox.popleft()
                outgoing.begun = True
            rest = memoryview(outgoing.line)
            try:
                while rest:
                    rest = rest[pipe.write(rest) :]
            except OSError:
                outgoing.begun = len(rest) < len(outgoing.line)
                raise

    def _read(self, pipe: _Pipe) -> None:
        line = bytearray()
        head: bytes | None = None  # of a line that is being skipped
        while chunk := pipe.read():
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line += end
                if head is None and len(line) <= MAX_REPLY_BYTES:
                    self._listener.on_line(bytes(line))
                else:
                    self._listener.on_long_line(head or bytes(line[:_EDGE]), bytes(line[-_EDGE:]))
                line, head = bytearray(), None
            line += rest
            if head is None and len(line) > MAX_REPLY_BYTES:
                head = bytes(line[:_EDGE])
                self._listener.on_long_line(head, None)
            if head is not None:
                line = line[-_EDGE:]
        if line and head is None:
            self._listener.on_line(bytes(line))

    def _drain(self, pipe: _Pipe) -> None:
        unfinished = b""  # held back, so that no secret is logged in two halves
        while chunk := pipe.read():
            self._stderr = (self._stderr + chunk)[-_STDERR_KEPT:]
            if log.isEnabledFor(DEBUG):
                lines, _, unfinished = (unfinished[-_STDERR_KEPT:] + chunk).rpartition(b"\n")
                if text := self._launch.hide_secrets(lines.decode(errors="replace")):
                    log.debug("MCP server %s, stderr: %s", self._launch.name, text)


def _describe_end(status: int | None) -> str:
    if status is None:
        return "closed its input or output"
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _stop_all() -> None:
    processes = list(_running.peek() or ())
    for process in processes:
        process.stop()
    for process in processes:
        process.join()


def _new_registry() -> set[ServerProcess]:
    if util := sys.modules.get("multiprocessing.util"):  # its workers leave without running atexit
        util.Finalize(None, _stop_all, exitpriority=0)
    return set()


_running = PerProcess(_new_registry)
atexit.register(_stop_all)
