"""The threads on which handlers run.

Theory of operation. A worker is a thread with its own queue of jobs, and is busy or idle. Only the event loop hands out
jobs and keeps the idle ones, so there is no lock. A worker ends when it is handed None: after some idle seconds, or
when the pool closes.
"""

import asyncio
import queue
import threading
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from .._base.threads import start_thread
from ._bridge import ThreadBridge

T = TypeVar("T")

_IDLE_SECONDS = 5.0
_worker_threads: WeakSet[threading.Thread] = WeakSet()


class HandlerFailed(Exception):
    """Its one argument is what a job raised, which must not be taken for an error of our own."""


class _Worker:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = start_thread("nats-worker", self._run)
        _worker_threads.add(self.thread)

    def _run(self) -> None:
        while job := self.jobs.get():
            job()
            del job  # an idle thread must not keep a request alive


def in_handler() -> bool:
    """Whether this thread is a worker. A handler that closed its server and waited would wait for itself."""
    return threading.current_thread() in _worker_threads


class Workers:
    """A pool of threads that start on demand and end when idle. Its owner bounds their number.

    Not a `ThreadPoolExecutor`, where one hung handler would keep the process from exiting.
    """

    def __init__(self, bridge: ThreadBridge) -> None:
        self._bridge = bridge
        self._idle: dict[_Worker, asyncio.TimerHandle] = {}
        self._closed = False

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """`job` runs in an empty context, so that nothing which one call sets is there for the next."""
        if self._idle:
            worker, timer = self._idle.popitem()
            timer.cancel()
        else:
            try:
                worker = _Worker()
            except RuntimeError as error:  # the system has no more threads
                raise HandlerFailed(error) from None
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        worker.jobs.put(partial(self._work, worker, job, done))
        return done

    def _work(self, worker: _Worker, job: Callable[[], T], done: asyncio.Future[T]) -> None:
        try:
            settle = partial(done.set_result, Context().run(job))
        except BaseException as error:  # sys.exit() on this thread has nobody to stop
            settle = partial(done.set_exception, HandlerFailed(error))
        self._bridge.call(self._finish, worker, done, settle)
        if self._closed:  # the loop may have stopped, and then `_finish` never runs
            worker.jobs.put(None)

    def _finish(self, worker: _Worker, done: asyncio.Future[Any], settle: Callable[[], None]) -> None:
        if self._closed:
            worker.jobs.put(None)
        else:
            self._idle[worker] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, worker)
        if not done.cancelled():
            settle()

    def _retire(self, worker: _Worker) -> None:
        self._idle.pop(worker).cancel()
        worker.jobs.put(None)

    def close(self) -> list[threading.Thread]:
        """Returns the idle threads, which are about to end. A busy one ends when its job does."""
        self._closed = True
        idle = list(self._idle)
        for worker in idle:
            self._retire(worker)
        return [worker.thread for worker in idle]
