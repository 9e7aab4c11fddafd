"""Locks, threads and clean-ups that survive an interrupt.

An interrupt is an exception that a signal handler raises in the main thread: Ctrl-C, or Celery's soft time limit.
Python can raise one on entry to any Python function, after any call, and at the end of each pass of a loop. It cannot
raise one between `with lock:` taking a lock that is written in C and the start of the block.

So the library keeps three rules:

1. A lock is taken by `with`, or by `holding` if the wait needs a bound. `Condition`, `Event` and the queues come from
   here, because the standard ones enter their lock through a Python function, and an interrupt there leaks it.
2. What must be undone is undone by `guarded`, which is entered before the thing is done.
3. A clean-up works from whatever state it finds, and is safe to run twice.
"""

import queue
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from contextvars import ContextVar, Token
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

from .fork import this_process

T = TypeVar("T")
V = TypeVar("V")
Y = TypeVar("Y")


def guarded(work: Callable[[], T], clean_up: Callable[[], object]) -> T:
    """As `try: return work()` with `finally: clean_up()`, but a clean-up that is interrupted is run once more."""
    try:
        return work()
    finally:
        try:
            clean_up()
        except BaseException:
            clean_up()
            raise


def guarded_generator(work: Generator[Y, None, T], clean_up: Callable[[], object]) -> Generator[Y, None, T]:
    """`guarded` for a generator. Once this has started, it also cleans up if it is closed or dropped."""
    try:
        return (yield from work)
    finally:
        try:
            clean_up()
        except BaseException:
            clean_up()
            raise


def with_variable(variable: ContextVar[V], value: V, work: Callable[[], T]) -> T:
    """Call `work` with a context variable set. One that an interrupt left set would reach the thread's later calls."""
    tokens: list[Token[V]] = []

    def set_and_work() -> T:
        tokens.extend(map(variable.set, [value]))  # all in C, so no interrupt can come between setting and keeping
        return work()

    def reset() -> None:
        with suppress(IndexError, RuntimeError):  # it was never set, or has been reset already
            variable.reset(tokens[0])

    return guarded(set_and_work, reset)


class LockBusyError(Exception):
    """Another thread kept a lock for longer than `holding` could wait."""


def holding(lock: "threading.RLock", timeout: float | None, work: Callable[[], T]) -> T:
    """Call `work` under `lock`. Raises `LockBusyError` if the lock is not free within `timeout` seconds."""
    try:
        if not lock.acquire(timeout=-1 if timeout is None else timeout):
            raise LockBusyError
        return work()
    finally:
        # After an interrupt only the lock itself knows whether we took it, and an RLock refuses all but its owner.
        try:  # noqa: SIM105 (`suppress` is a Python function, so it could be interrupted too)
            lock.release()
        except RuntimeError:
            pass


class Condition(threading.Condition):
    """A condition on an `RLock` of its own."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        super().__init__(self.lock)

    if not TYPE_CHECKING:
        # These hand `with` the lock's own methods, and no Python code runs on the way.
        __enter__ = property(attrgetter("lock.__enter__"))
        __exit__ = property(attrgetter("lock.__exit__"))

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            # An interrupt just after `wait` let go of the lock leaves it free, and the caller's `with` expects it held.
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()
            raise


class Event(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self._cond = Condition()


class _SafeLocks:
    """For a queue on which nobody blocks, so that one condition can serve for all of its own."""

    def __init__(self, maxsize: int = 0) -> None:
        super().__init__(maxsize)  # type: ignore[call-arg]
        self.mutex: Any = Condition()
        self.not_empty: Any = self.mutex
        self.not_full: Any = self.mutex


class Queue(_SafeLocks, queue.Queue[T]):
    pass


class LifoQueue(_SafeLocks, queue.LifoQueue[T]):
    pass


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Run `work` on a new daemon thread. Call this under no lock: under gevent, starting a thread lets others run.

    Raises `RuntimeError` if the process can start no more. After an interrupt, the thread may or may not run.
    """
    process, jobs = this_process(), [work]

    def run() -> None:
        process.park_if_forked()
        jobs.pop()()  # the thread object may outlive its work, and must not keep what that refers to
        process.park_if_forked()

    thread = threading.Thread(target=run, name=f"yiemagent-{name}", daemon=True)
    thread._started = Event()  # type: ignore[attr-defined] # `start` waits on this, and the new thread must set it
    thread.start()
    return thread


def call_later(seconds: float, action: Callable[[], object], *, unless: Event) -> None:
    """Call `action` on a timer's thread in `seconds`, unless the event is set by then."""
    process = this_process()
    start_thread("timer", lambda: unless.wait(seconds) or (process.is_current and action()))
