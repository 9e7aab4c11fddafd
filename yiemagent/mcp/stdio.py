"""An MCP server that runs as a child process."""

import os
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from .._base.cancel import check_timeout, deadline_after
from .._base.fork import PerProcess
from ..run import RunContext, raise_if_aborted
from ._handshake import Era, check_era
from ._stdio.connection import Connection, NotSentError
from ._stdio.launch import Launch
from .client import BuiltInTransport
from .protocol import Json, call_error

_Path: TypeAlias = str | os.PathLike[str]


class _Connections:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.connections: list[Connection] = []  # the last is current; those before it are finishing their calls
        self.version = object()
        self.closed = False

    def tools_changed(self) -> None:
        self.version = object()

    def stop(self) -> list[Connection]:
        with self.lock:
            self.closed = True
        for connection in self.connections:
            connection.stop()
        return self.connections


class StdioTransport(BuiltInTransport):
    """Starts `command_list` on first use, and again if it dies or hangs. Each process starts a server of its own.

    The server inherits only a few variables such as PATH and HOME; `env` adds to them. `timeout` bounds each request,
    the server's start included. `era` skips the detection of the protocol's era.
    """

    _negotiates = True

    def __init__(
        self,
        command_list: Sequence[_Path],
        *,
        env: Mapping[str, _Path] | None = None,
        cwd: _Path | None = None,
        timeout: float | None = 60,
        era: Era | None = None,
    ) -> None:
        self.timeout = check_timeout(timeout)
        self._launch = Launch(_command(command_list), _environment(env), None if cwd is None else os.fspath(cwd))
        self._era = check_era(era)
        self._state = PerProcess(_Connections)
        weakref.finalize(self, _abandon, self._state).atexit = False

    def __repr__(self) -> str:
        return f"<StdioTransport {self._launch.name}>"

    def __call__(self, method: str, params: Mapping[str, Any] | None = None, run: RunContext | None = None) -> Json:
        run, params, deadline = run or RunContext(), dict(params or {}), deadline_after(self.timeout)
        raise_if_aborted(run.signal)
        try:
            return self._connection().request(method, params, run, deadline)
        except NotSentError:
            pass
        try:
            return self._connection().request(method, params, run, deadline)
        except NotSentError as error:
            raise call_error(str(error)) from None

    def close(self) -> None:
        """End this process's server and its descendants. Calls in flight fail, and so do later ones."""
        for connection in self._state.get().stop():
            connection.join()

    def _view(self, run: RunContext) -> tuple[Hashable, object, None]:
        return None, self._state.get().version, None

    def _connection(self) -> Connection:
        state = self._state.get()
        with state.lock:
            if state.closed:
                raise call_error(f"the transport to the server {self._launch.name} was closed; make a new one")
            last = state.connections[-1] if state.connections else None
            if last and last.usable:
                return last
            was_legacy = bool(last and (last.died_of_probe or (last.agreement and not last.agreement.modern)))
            connection = Connection(self._launch, self.timeout, self._era, was_legacy, state.tools_changed)
            state.connections = [*(each for each in state.connections if not each.gone), connection]
        connection.start()
        return connection


def _abandon(states: PerProcess[_Connections]) -> None:
    if state := states.peek():
        state.stop()


def _command(command: Sequence[_Path]) -> tuple[str, ...]:
    if not isinstance(command, Sequence) or isinstance(command, str | bytes):
        raise TypeError('the command is a list of words, such as ["uvx", "mcp-server-time"]; no shell splits it')
    for position, word in enumerate(command):
        if not isinstance(word, str | os.PathLike):
            raise TypeError(f"word {position} of the command must be a string or a path, not {type(word).__name__}")
    if not command or not command[0]:
        raise ValueError("the command is empty; give the program and then its arguments")
    return tuple(os.fspath(word) for word in command)


def _environment(env: Mapping[str, _Path] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must be a dict, not {type(env).__name__}")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not isinstance(value, str | os.PathLike):
            raise TypeError(f"env[{name!r}] must be a string, not {type(value).__name__}")
    return {name: os.fspath(value) for name, value in (env or {}).items()}
