"""The threads on which handlers run."""

import asyncio
import queue
import threading
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from ._broker import BrokerClient

T = TypeVar("T")

_IDLE_SECONDS = 5.0


class _Worker(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="yiemagent-nats-worker", daemon=True)
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def run(self) -> None:
        while job := self.jobs.get():
            job()
            del job


def in_handler() -> bool:
    """A handler that closed its server and waited for the drain would wait for itself."""
    return isinstance(threading.current_thread(), _Worker)


class Workers:
    """Threads that start on demand and end when idle; their user bounds the number. For use on the loop.

    Not a `ThreadPoolExecutor`, where one hung handler would keep the process from exiting.
    """

    def __init__(self, broker: BrokerClient) -> None:
        self._broker = broker
        self._idle: dict[_Worker, asyncio.TimerHandle] = {}
        self._busy: set[_Worker] = set()
        self._closed = False

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """`job` runs in an empty context, so that nothing which one call sets is there for the next."""
        if self._idle:
            worker, timer = self._idle.popitem()
            timer.cancel()
        else:
            worker = _Worker()
            try:
                worker.start()
            except RuntimeError as error:  # the system has no more threads
                raise HandlerFailed(error) from None
        self._busy.add(worker)
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        worker.jobs.put(partial(self._work, worker, job, done))
        if self._closed:
            worker.jobs.put(None)
        return done

    def _work(self, worker: _Worker, job: Callable[[], T], done: asyncio.Future[T]) -> None:
        try:
            settle = partial(done.set_result, Context().run(job))
        except BaseException as error:  # sys.exit() on this thread has nobody to stop
            settle = partial(done.set_exception, HandlerFailed(error))
        self._broker.call(self._finish, worker, done, settle)

    def _finish(self, worker: _Worker, done: asyncio.Future[Any], settle: Callable[[], None]) -> None:
        self._busy.discard(worker)
        if not self._closed:
            self._idle[worker] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._retire, worker)
        if not done.cancelled():
            settle()

    def _retire(self, worker: _Worker) -> None:
        self._idle.pop(worker).cancel()
        worker.jobs.put(None)

    def close(self) -> list[_Worker]:
        """The idle threads, which are about to end. A busy one ends when its job does."""
        self._closed = True
        idle = list(self._idle)
        for worker in idle:
            self._retire(worker)
        for worker in self._busy:
            worker.jobs.put(None)
        return idle


class HandlerFailed(Exception):
    def __init__(self, error: BaseException) -> None:
        self.error = error
