"""The one way in which the library notices a fork."""

import _thread
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


def this_process() -> tuple[int, int]:
    """A value that differs between a process and each of its ancestors.

    The pid alone can be reused by a grandchild. The count alone misses servers that fork from C, as uWSGI does.
    """
    return os.getpid(), _forks


def halt_if_forked(owner: tuple[int, int]) -> None:
    """For our own threads, after each wait. Under gevent they are greenlets, which live on in a forked child.

    There they must touch nothing of the parent's, and not even end: `threading` has forgotten them, and would raise.
    """
    if owner != this_process():
        threading.Event().wait()


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use: a lock, a pool, a connection.

    A child keeps its parent's value alive and untouched, so that no finalizer closes the parent's sockets.
    Racing threads may each call `make`, and only one result is kept: it must be cheap and open nothing.
    """

    __slots__ = ("_make", "_values")

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[tuple[int, int], T] = {}

    def get(self) -> T:
        key = this_process()
        try:
            return self._values[key]
        except KeyError:
            return self._values.setdefault(key, self._make())

    def peek(self) -> T | None:
        """This process's value, if it has made one."""
        return self._values.get(this_process())


_import_lock = PerProcess(_thread.RLock)  # the system's own lock, also under gevent: an import never yields


def importing() -> _thread.RLock:
    """Hold this around an import that is put off until first use, so that a fork waits for its end.

    Else the child would inherit half a module, locked by a thread that it does not have.
    """
    return _import_lock.get()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: importing().acquire(), after_in_parent=lambda: importing().release(), after_in_child=_count_fork
    )
