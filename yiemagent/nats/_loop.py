"""The private event loop: one for each process, alive while a connection uses it. No user code runs on it."""

import asyncio
import atexit
import math
import queue
import selectors
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from typing import Any, Protocol

from .._base.cancel import deadline_after, time_left
from .._base.fork import PerProcess, halt_if_forked, this_process
from .._base.logs import log
from ..run import AbortSignal

FLUSH_TIMEOUT = 1.0  # seconds that a closing connection gives the broker to take its last messages


class PendingWork:
    """A thread's wait for work on the loop, which looks at `seconds_left()` before it acts for that thread."""

    def __init__(self, timeout: float | None, signal: AbortSignal | None = None) -> None:
        self.timeout = timeout
        self.deadline = deadline_after(timeout)
        self.signal = signal or AbortSignal()
        self.mail: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self.over = False
        self.task: asyncio.Task[None] | None = None

    def seconds_left(self) -> float:
        left = 0 if self.over or self.signal.aborted else time_left(self.deadline)
        return math.inf if left is None else left

    def cancel_if_unwanted(self) -> None:
        """Ends the work in silence: the waiting thread reports its own timeout or abort."""
        if not self.seconds_left():
            raise asyncio.CancelledError


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        """On a daemon thread. asyncio's pool holds up the exit, and takes no work once the main thread has ended."""
        found: Future[Any] = Future()
        found.set_running_or_notify_cancel()

        def resolve() -> None:
            try:
                found.set_result(socket.getaddrinfo(host, port, **hints))
            except Exception as error:
                found.set_exception(error)

        threading.Thread(target=resolve, name="yiemagent-nats-resolver", daemon=True).start()
        return await asyncio.wrap_future(found)


class LoopThread:
    def __init__(self) -> None:
        self.ended = threading.Event()
        self.thread = threading.Thread(target=Context().run, args=[self._run], name="yiemagent-nats", daemon=True)
        self._process = this_process()
        # Not epoll, whose state a forked child shares: the child's finalizers would take our sockets out of it.
        selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._select, selector.select = selector.select, self._select_in_own_process  # type: ignore[method-assign]
        self.loop = _Loop(selector)
        self.loop.set_exception_handler(self._report)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """From any thread. The empty context keeps a web request's variables from outliving it in our tasks."""
        with suppress(RuntimeError):  # the loop has ended, and every wait on it has been failed
            self.loop.call_soon_threadsafe(function, *arguments, context=Context())

    def _select_in_own_process(self, timeout: float | None = None) -> Any:
        ready = self._select(timeout)
        halt_if_forked(self._process)
        return ready

    def _report(self, loop: object, context: dict[str, Any]) -> None:
        if this_process() == self._process:
            log.debug("NATS event loop: %s", context["message"], exc_info=context.get("exception"))

    def _run(self) -> None:
        undo = _hide_from_other_greenlets()
        self.loop.run_forever()
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=FLUSH_TIMEOUT))
        self.loop.close()
        undo()
        self.ended.set()


def _hide_from_other_greenlets() -> Callable[[], object]:
    """Under gevent our thread is a greenlet, but asyncio keeps "the running loop" for each real thread.

    Left so, Django would refuse every query of every other greenlet. So the value is swapped at each switch.
    """
    greenlet = sys.modules.get("greenlet")
    if greenlet is None or (ours := greenlet.getcurrent()).parent is None:
        return lambda: None
    hidden: asyncio.AbstractEventLoop | None = None

    def swap(event: str, pair: tuple[object, object]) -> None:
        nonlocal hidden
        if (pair[0] is ours) != (pair[1] is ours):
            hidden, shown = asyncio._get_running_loop(), hidden
            asyncio._set_running_loop(shown)
        if previous is not None:
            previous(event, pair)

    def undo() -> None:
        nonlocal ours
        ours = None
        asyncio._set_running_loop(hidden)
        if greenlet.gettrace() is swap:
            greenlet.settrace(previous)

    previous = greenlet.settrace(swap)
    hidden = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    return undo


class _User(Protocol):
    def close(self, timeout: float | None) -> None: ...


class _Users:
    """Holds on to them, too: in a forked child, nothing of the parent's may be collected."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.all: set[_User] = set()
        self.running: LoopThread | None = None


_users = PerProcess(_Users)


def join_loop(user: _User) -> LoopThread:
    users, new = _users.get(), None
    with users.lock:
        if users.running is None:
            users.running = new = LoopThread()
        users.all.add(user)
        running = users.running
    if new is not None:
        new.thread.start()
    return running


def leave_loop(user: _User) -> bool:
    """On the loop. True if that was its last user, so that it ends."""
    users = _users.get()
    with users.lock:
        users.all.discard(user)
        if users.all or users.running is None:
            return False
        last, users.running = users.running, None
    last.loop.stop()
    return True


@atexit.register
def _send_what_is_left() -> None:
    if users := _users.peek():
        for user in tuple(users.all):
            user.close(0)
