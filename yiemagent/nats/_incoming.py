"""The server's side of a subject. _request.py shows the conversation."""

import asyncio
import math
import time
from typing import Self

from nats.aio.msg import Msg

from ..errors import AbortedError, AgentError, AgentTimeoutError
from ..run import AbortSignal
from ._broker import CANCEL, CONTROL_SUFFIX, BrokerClient, Delivery, ReplySubject
from ._request import CALLER_HEADER, PING, TIMEOUT_HEADER, nobody_listens
from .errors import NatsError, RefusedError

_CONFIRM_TIMEOUT = 10.0  # seconds for which a silent caller may keep a worker waiting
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
