"""The caller's side of a request.

A request may wait, in the broker or in a paused server, until its caller has given up, and clocks on two machines
cannot be compared. So our servers ask first:

    caller -> subject       the request; its headers offer a conversation and give the seconds left
    server -> reply + "_"   "may I start?"
    caller -> server        the seconds left, which the server counts from the moment that it asked
    server -> reply + "_"   progress, any number of times
    caller -> server        "cancel", if it gives up
    server -> reply         the reply

Any other responder ignores the headers and just replies.
"""

import asyncio
import math

from nats.aio.msg import Msg

from ..limits import backoff
from ._broker import CANCEL, CONTROL_SUFFIX, MAX_BACKLOG, BrokerClient, Delivery, ReplySubject
from ._loop import PendingWork
from .errors import NatsError, NoRespondersError, RefusedError

CALLER_HEADER = "Yiemagent-Caller"
TIMEOUT_HEADER = "Yiemagent-Timeout"
ERROR_HEADER, ERROR_CODE_HEADER = "Nats-Service-Error", "Nats-Service-Error-Code"  # as NATS's service API has them
PING = b"ping"

_RECONNECT_GRACE = 2.0  # seconds after a reconnect in which the servers may still be on their way back
_START_MARGIN = 0.1  # seconds that a server needs from our "yes" to its start
_PING_INTERVAL = 1.0


class _NotAllowedToAnswer(Exception):
    pass


def nobody_listens(message: Msg) -> bool:
    return not message.data and (message.headers or {}).get("Status") == "503"


async def request(broker: BrokerClient, subject: str, data: bytes, wait: PendingWork, *, offer_control: bool) -> bytes:
    """It is sent again only when it is certain that nobody has begun on it."""
    await broker.connect()
    if broker.inbox_refusal is not None:
        raise RefusedError(str(broker.inbox_refusal))
    failures = -3
    while True:
        wait.cancel_if_unwanted()
        try:
            return await _Request(broker, subject, wait).make(
                data, offer_control and subject not in broker.unanswerable_subjects
            )
        except _NotAllowedToAnswer:
            broker.unanswerable_subjects.add(subject)
        except NoRespondersError:
            pause = backoff(failures := failures + 1, 0.25)
            if (
                asyncio.get_running_loop().time() > broker.reconnected_at + _RECONNECT_GRACE
                or wait.seconds_left() < 2 * pause
            ):
                raise
            await asyncio.sleep(pause)


class _Request:
    def __init__(self, broker: BrokerClient, subject: str, wait: PendingWork) -> None:
        self._broker, self._subject, self._wait = broker, subject, wait
        self._deliveries: asyncio.Queue[Delivery] = asyncio.Queue()
        self._replies = ReplySubject(broker, self._deliveries.put_nowait)
        self._servers: list[str] = []  # those that we let start; more than one only across queue groups
        self._timer: asyncio.TimerHandle | None = None

    async def make(self, data: bytes, offer_control: bool) -> bytes:
        broker, box, seconds = self._broker, self._replies, self._wait.seconds_left()
        headers = {TIMEOUT_HEADER: f"{seconds:.3f}"} if seconds < math.inf else {}
        if offer_control:
            headers[CALLER_HEADER] = box.subject
        with box:
            box.watch("publish", self._subject)
            await broker.send(self._subject, data, box.subject, headers)
            try:
                return await self._reply()
            except asyncio.CancelledError:
                for server in self._servers:
                    await broker.send_if_possible(server, CANCEL)
                raise
            finally:
                if self._timer is not None:
                    self._timer.cancel()

    async def _reply(self) -> bytes:
        while True:
            delivery = await self._deliveries.get()
            if isinstance(delivery, RefusedError):
                raise _NotAllowedToAnswer if self._servers else delivery
            if isinstance(delivery, NatsError):
                if self._servers:
                    await asyncio.sleep(_START_MARGIN)  # our "yes" may just have arrived, and no "cancel" can follow it
                raise NatsError(f"{delivery} The request to {self._subject} may have run.")
            if not delivery.subject.endswith(CONTROL_SUFFIX):
                return self._body(delivery)
            if delivery.reply:
                await self._let_start(delivery.reply)
            elif nobody_listens(delivery):
                raise NatsError(f"The server on {self._subject} went away before it replied. The request may have run.")
            elif self._wait.mail.qsize() < MAX_BACKLOG:
                self._wait.mail.put(("note", delivery.data))

    def _body(self, reply: Msg) -> bytes:
        if nobody_listens(reply):
            raise NoRespondersError(
                f"No responders on the NATS subject {self._subject}. Check its spelling, and that its server runs."
            )
        if (complaint := (reply.headers or {}).get(ERROR_HEADER)) is not None:
            kind = NatsError if (reply.headers or {}).get(ERROR_CODE_HEADER, "5").startswith("5") else RefusedError
            raise kind(f"The request to {self._subject} failed: {complaint}")
        return reply.data

    async def _let_start(self, server: str) -> None:
        seconds = self._wait.seconds_left()
        if seconds <= min(_START_MARGIN, (self._wait.timeout or 0) / 4):
            await self._broker.send_if_possible(server, CANCEL)
            return
        if not self._servers:
            self._replies.watched.clear()  # the request got through, so a refusal of its subject is about another
        self._servers.append(server)
        self._replies.watch("publish", server)
        await self._broker.send_if_possible(server, b"%f" % seconds)
        if self._timer is None:
            self._ping_later()

    def _ping_later(self) -> None:
        """If the server has died, the broker answers with "no responders", long before our deadline."""

        def ping() -> None:
            self._replies.watched.clear()  # a refusal may now be of a ping, and no longer proves that our "yes" was lost
            self._broker.spawn(
                self._broker.send_if_possible, self._servers[0], PING, self._replies.subject + CONTROL_SUFFIX
            )
            self._ping_later()

        self._timer = asyncio.get_running_loop().call_later(_PING_INTERVAL, ping)
