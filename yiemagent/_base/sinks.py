"""The one way in which events reach the functions that users give as `event_sink`."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from ..events import Event
from ..run import RunContext
from .callbacks import with_run
from .fork import PerProcess
from .logs import log

SinksLike: TypeAlias = Callable[..., object] | Sequence[Callable[..., object]] | None
F = TypeVar("F", bound=Callable[..., Any])

_IGNORE_TEXT: set[object] = set()


def ignores_text(call: F) -> F:
    """Marks the `__call__` of a sink of ours that does nothing with text deltas.

    A model call cannot be tried again once some of its text has been shown, and such a sink shows none. The mark is on
    the method, so a subclass that writes its own `__call__` does not inherit it.
    """
    _IGNORE_TEXT.add(call)
    return call


class Sinks:
    """The sinks of one agent or one tool server. They are never called on two threads at once."""

    def __init__(self, given: SinksLike, what: str = "event_sink") -> None:
        sinks: Sequence[Any] = given if isinstance(given, list | tuple) else [] if given is None else [given]
        self._functions = tuple(with_run(sink, what) for sink in sinks)
        self._what = what
        self._locks = PerProcess(threading.RLock)
        self.show_text = any(type(sink).__call__ not in _IGNORE_TEXT for sink in sinks)

    def __bool__(self) -> bool:
        return bool(self._functions)

    @property
    def lock(self) -> "threading.RLock":
        """`send` holds this. So may a caller that must decide whether to send, and send, as one step."""
        return self._locks.get()

    def send(self, event: Event, run: RunContext) -> None:
        """What a sink raises is logged, so that an observer cannot fail the work that it observes."""
        with self.lock:
            for sink in self._functions:
                try:
                    sink(event, run=run)
                except (Exception, SystemExit) as error:
                    if isinstance(error, SystemExit) and threading.current_thread() is threading.main_thread():
                        raise  # it may be a signal handler's, and then the process is meant to end
                    log.exception("%s raised on %s; the run goes on", self._what, type(event).__name__)
