"""The server's side of a subject. _request.py shows the conversation."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from nats.aio.msg import Msg

from .._base.logs import log
from ..errors import AbortedError, AgentError, describe
from ..run import raise_if_aborted
from ._broker import MAX_BACKLOG, MAX_BACKLOG_BYTES, BrokerClient
from ._incoming import IncomingCall
from ._loop import FLUSH_TIMEOUT
from ._request import ERROR_CODE_HEADER, ERROR_HEADER
from ._workers import HandlerFailed, Workers
from .errors import NatsError, TooLargeError

BUSY = "The server is busy, so this request did not run. Try again, or give it more workers."
_CLOSED = "The server was closed."


class SubjectServer:
    """`handle` makes a reply. `encode_failure(request, reason)` makes the body of a failure; without it, headers say it.

    Both run on worker threads.
    """

    def __init__(
        self,
        broker: BrokerClient,
        owner: object,
        subject: str,
        handle: Callable[[IncomingCall], bytes | None],
        encode_failure: Callable[[bytes, str], bytes] | None,
        *,
        queue: str,
        max_workers: int,
        max_queued: int,
    ) -> None:
        for name, value, least in (("max_workers", max_workers, 1), ("max_queued", max_queued, 0)):
            if type(value) is not int or value < least:
                raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
        self.broker, self.subject, self.queue = broker, subject, queue
        self._owner = owner  # a connection that nobody holds is closed, and this one is in use
        self.ended = threading.Event()
        self._handle, self._encode_failure = handle, encode_failure
        self._capacity = max_workers + max_queued
        self._slots, self._refusing = asyncio.Semaphore(max_workers), asyncio.Lock()
        self._workers = Workers(broker)
        self._calls: set[IncomingCall] = set()  # admitted, and holding or waiting for a worker
        self._bytes = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._dropping = self._draining = self._drain_timed_out = False
        self._drained = asyncio.Event()
        self._ending_threads: list[threading.Thread] = []

    def start(self) -> None:
        self.broker.set_up(partial(self.broker.listen, self))

    def join(self, timeout: float | None) -> None:
        if self.ended.wait(timeout):
            for thread in self._ending_threads:
                thread.join(FLUSH_TIMEOUT)

    async def receive(self, message: Msg) -> None:
        if len(self._tasks) >= MAX_BACKLOG + self._capacity or self._bytes > 4 * MAX_BACKLOG_BYTES:
            if not self._dropping:
                log.warning("The server on %s is flooded, and drops messages until it catches up", self.subject)
            self._dropping = True
            return
        call = IncomingCall(self.broker, message)
        if self._drain_timed_out:
            call.abort(AbortedError(_CLOSED))
        # A message that nobody waits for cannot be refused, only lost, so it may queue.
        if call.wants_reply and len(self._calls) >= self._capacity:
            task = self.broker.spawn(self._refuse_as_busy, call)
        else:
            self._calls.add(call)
            task = self.broker.spawn(self._answer, call)
        self._bytes += len(call.data)
        self._tasks.add(task)
        task.add_done_callback(partial(self._forget, len(call.data)))

    def _forget(self, size: int, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._bytes -= size
        self._dropping &= bool(self._tasks)

    async def _refuse_as_busy(self, call: IncomingCall) -> None:
        with call:
            await self._refuse(call, 503, BUSY)

    async def _answer(self, call: IncomingCall) -> None:
        with call:
            try:
                reply = await self._run_on_worker(call)
                if reply is not None and call.wants_reply:
                    await self.broker.send(call.reply_to, reply)
            except HandlerFailed as failure:
                log.error("The handler of %s raised", self.subject, exc_info=failure.error)
                await self._refuse(call, 500, describe(failure.error))
            except TooLargeError as error:
                log.warning("A reply on %s was not sent. %s", self.subject, error)
                await self._refuse(call, 413, f"The request ran, but its reply was not sent. {error}")
            except NatsError as error:
                log.warning("A reply on %s was not sent. %s", self.subject, error)
            except AgentError as reason:
                if not call.abandoned:
                    await self._refuse(
                        call, 503, f"{reason} The request {'may have' if call.started else 'did not'} run."
                    )

    async def _run_on_worker(self, call: IncomingCall) -> bytes | None:
        """A call that is given up leaves the queue at once, but keeps its worker until the handler returns."""
        reply = None
        try:
            async with asyncio.timeout(None) as call.waiting, self._slots:
                await call.ask_to_start()
                if call.is_wanted():
                    reply = await self._workers.run(partial(self._start, call))
        except TimeoutError:
            pass
        finally:
            call.waiting = None
            self._calls.remove(call)  # before the reply, so that its reader finds the place free
        raise_if_aborted(call.signal)  # what a handler returns when told to stop is not its answer
        return reply

    def _start(self, call: IncomingCall) -> bytes | None:
        call.started = True  # before the look at the signal, so that "did not run" is never wrong
        if not call.is_wanted():
            call.started = False
            return None
        try:
            return self._handle(call)
        except AgentError as error:
            if error is not call.signal._reason:
                raise
            return None

    async def _refuse(self, call: IncomingCall, code: int, reason: str) -> None:
        if not call.wants_reply:
            return
        if self._encode_failure is None:
            line = " ".join(reason[:500].split()).encode(errors="replace").decode()
            await self.broker.send_if_possible(
                call.reply_to, b"", "", {ERROR_HEADER: line, ERROR_CODE_HEADER: str(code)}
            )
            return
        try:
            async with self._refusing:  # it takes a thread, as it may run the user's codec
                body = await self._workers.run(partial(self._encode_failure, call.data, reason))
        except HandlerFailed as failure:
            log.error("Could not encode an error for a caller on %s", self.subject, exc_info=failure.error)
        else:
            await self.broker.send_if_possible(call.reply_to, body)

    async def drain(self, timeout: float | None) -> None:
        """Several may run at once, and the shortest `timeout` holds."""
        first, self._draining = not self._draining, True
        if first:
            self.broker.spawn(self._finish)
        try:
            async with asyncio.timeout(timeout):
                await self._drained.wait()
        except TimeoutError:
            self._drain_timed_out = True
            for call in self._calls:
                call.abort(AbortedError(_CLOSED), leave_handler=True)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), 2 * FLUSH_TIMEOUT)
            self._end()

    async def _finish(self) -> None:
        await self.broker.unlisten(self)
        while self._tasks:
            await asyncio.wait(self._tasks)
        with suppress(NatsError, TimeoutError):  # the process may exit next, so the replies must be out
            await asyncio.wait_for(self.broker.flush(), FLUSH_TIMEOUT)
        self._end()

    def _end(self) -> None:
        self.broker.services.discard(self)
        self._ending_threads += self._workers.close()
        self._drained.set()
        self.ended.set()
