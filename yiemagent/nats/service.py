"""The server's side of a subject. _request.py shows the conversation."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

from nats.aio.msg import Msg

from .._base.cancel import check_timeout
from .._base.fork import this_process
from .._base.logs import log
from ..errors import AbortedError, AgentError, AgentTimeoutError, describe
from ..run import AbortSignal, raise_if_aborted
from ._broker import CANCEL, CONTROL_SUFFIX, MAX_BACKLOG, MAX_BACKLOG_BYTES, BrokerClient, Delivery, ReplySubject
from ._loop import FLUSH_TIMEOUT
from ._request import CALLER_HEADER, ERROR_CODE_HEADER, ERROR_HEADER, PING, TIMEOUT_HEADER, nobody_listens
from ._workers import HandlerFailed, Workers, in_handler
from .errors import NatsError, RefusedError, TooLargeError

_CONFIRM_TIMEOUT = 10.0  # seconds for which a silent caller may keep a worker waiting
BUSY = "The server is busy, so this request did not run. Try again, or give it more workers."
_CLOSED = "The server was closed."
_CALLER_TIMED_OUT = "The caller's time ran out."


def _parse_seconds(text: str | bytes | None) -> float:
    try:
        seconds = float(text or "inf")
    except ValueError:
        return math.inf
    return seconds if seconds < 1e9 else math.inf


class IncomingCall:
    """One message. A handler's thread may use `data`, `wants_reply`, `signal` and `note`."""

    def __init__(self, broker: BrokerClient, message: Msg) -> None:
        headers = message.headers or {}
        self.data, self.reply_to = message.data, message.reply
        self.wants_reply = bool(message.reply)
        self.signal = AbortSignal()
        self.started = self.abandoned = False
        self.waiting: asyncio.Timeout | None = None  # ends the wait for a worker, or for the handler
        self._broker = broker
        # A bridge between accounts gives the request another reply subject, which takes the reply and nothing else.
        self._has_control = (
            self.wants_reply and headers.get(CALLER_HEADER) == message.reply and not broker.inbox_refusal
        )
        self._replies = ReplySubject(broker, self._on_delivery)
        self._answer: asyncio.Future[float | None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = math.inf
        self._end_by(time.monotonic() + _parse_seconds(headers.get(TIMEOUT_HEADER)))

    def __enter__(self) -> Self:
        self._replies.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._replies.__exit__()
        if self._timer is not None:
            self._timer.cancel()

    def _end_by(self, deadline: float) -> None:
        if deadline < self._deadline:
            self._deadline = deadline
            if self._timer is not None:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(deadline - time.monotonic(), self._time_out)

    def abort(self, reason: AgentError, *, leave_handler: bool = False) -> None:
        self.signal.abort(reason)
        if self.waiting is not None and not self.waiting.expired() and (leave_handler or not self.started):
            self.waiting.reschedule(0)

    def _abandon(self, reason: AgentError) -> None:
        self.abandoned = True
        self.abort(reason)

    def _time_out(self) -> None:
        self._abandon(AgentTimeoutError(_CALLER_TIMED_OUT))

    def is_wanted(self) -> bool:
        """For any thread. It looks at the clock itself: after a pause of the process, the timer has yet to fire."""
        if time.monotonic() >= self._deadline:
            self.abandoned = True
            self.signal.abort(AgentTimeoutError(_CALLER_TIMED_OUT))
        return not self.signal.aborted

    async def ask_to_start(self) -> None:
        """Aborts the signal, unless the caller still waits or is of a kind that cannot be asked."""
        if not self._has_control or self.signal.aborted:
            return
        asked, side = time.monotonic(), self.reply_to + CONTROL_SUFFIX
        self._answer = asyncio.get_running_loop().create_future()
        self._replies.watch("publish", side)
        try:
            await self._broker.send(side, b"", self._replies.subject)
            async with asyncio.timeout(_CONFIRM_TIMEOUT):
                seconds = await self._answer
        except (NatsError, TimeoutError):
            self.abort(AbortedError("The caller did not confirm that it still waits."))
        else:
            if seconds is not None:
                self._end_by(asked + seconds)

    def _on_delivery(self, delivery: Delivery) -> None:
        seconds = None
        if isinstance(delivery, RefusedError):  # our permissions cover the reply alone
            self._has_control = False
        elif isinstance(delivery, NatsError):
            if self._has_control:  # such a caller has failed its call, or can no longer cancel it
                self.abort(AbortedError(str(delivery)))
        elif delivery.data == PING:
            return
        elif delivery.data == CANCEL or nobody_listens(delivery):
            self._abandon(AbortedError("The caller gave up."))
        else:
            seconds = _parse_seconds(delivery.data)
        if self._answer is not None and not self._answer.done():
            self._answer.set_result(seconds)

    def send_progress(self, data: bytes) -> None:
        """Send progress, if the caller can tell that from a reply."""
        if self._has_control and not self.signal.aborted:
            self._broker.call(self._broker.spawn, self._broker.send_if_possible, self.reply_to + CONTROL_SUFFIX, data)


class NatsService:
    """A running server, as `serve` and `serve_tools` return it. It is a context manager that closes on exit."""

    def __init__(self, service: "SubjectServer") -> None:
        self._service = service
        self._process = this_process()

    def close(self, timeout: float | None = 30) -> None:
        """Take no more requests, and answer those that have come. After `timeout`, abort the rest and say so to them.

        From a handler it returns at once. In a forked child, where nothing serves, it does nothing.
        """
        timeout = check_timeout(timeout)
        if self._process == this_process():
            self._service.broker.call(self._service.broker.spawn, self._service.drain, timeout)
            if not in_handler():
                self._service.join(None if timeout is None else timeout + 5 * FLUSH_TIMEOUT)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until it is closed, as a server's main thread does. False if `timeout` passed first."""
        return self._process != this_process() or self._service.ended.wait(check_timeout(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<NatsService on {self._service.subject!r}{', closed' if self._service.ended.is_set() else ''}>"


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

    def start(self) -> NatsService:
        self.broker.set_up(partial(self.broker.listen, self))
        return NatsService(self)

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
