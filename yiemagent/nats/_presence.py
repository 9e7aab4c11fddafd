"""Noticing a server that dies with a call that it has not begun, and perhaps not even read.

Such a server never asks "may I start?", but neither does a slow one that is not ours. Nothing more may be sent to the
call's own subject, as that one would take it for a request. So each of our servers also listens at two addresses on
the side: one that it shares with the other servers of its subject, and one of its own, which callers learn from its
questions. A caller that has heard nothing for a moment asks at each address that it knows, "do you hold my call?":

    "no responders" at once   None of ours was there. The caller stops asking.
    "no"                      The call is elsewhere. The caller stops asking.
    "yes", or silence         The caller asks again each second. "No responders" now means that the server has died.

A call that is begun or answered quickly costs no message. All of this runs on the event loop.
"""

import asyncio
import hashlib
import re
import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from nats.aio.msg import Msg

from ._broker import PRESENCE_PREFIX, SEND_ERRORS, BrokerClient, Delivery, ReplySubject, nobody_listens
from .errors import NatsError, RefusedError

PING_INTERVAL = 1.0

_FIRST_ASK_AFTER = 0.05
_KNOWN_SERVERS = 8  # of each subject, as each costs a waiting call a message
_KNOWN_SUBJECTS = 1000
_YES, _NO = b"yes", b"no"


def _shared_address(subject: str) -> str:
    return f"{PRESENCE_PREFIX}.{hashlib.sha256(subject.encode()).hexdigest()[:24]}"


class _Listener:
    def __init__(self, broker: BrokerClient, address: str, held: Counter[str]) -> None:
        self.subject, self.queue = address, "yiemagent"
        self._broker, self._held = broker, held

    async def receive(self, message: Msg) -> None:
        if message.reply:
            holds = message.data.decode(errors="replace") in self._held
            await self._broker.send_if_possible(message.reply, _YES if holds else _NO)


class Presence:
    """A server's side. `held` counts the calls that it has, by their reply subjects."""

    def __init__(self, broker: BrokerClient, subject: str) -> None:
        self.name = secrets.token_hex(8)
        self.held: Counter[str] = Counter()
        self._broker = broker
        shared = _shared_address(subject)
        self._listeners = [_Listener(broker, address, self.held) for address in (shared, f"{shared}.{self.name}")]

    def release(self, reply_subject: str) -> None:
        self.held[reply_subject] -= 1
        if not self.held[reply_subject]:
            del self.held[reply_subject]

    async def start(self) -> None:
        with suppress(RefusedError):  # with narrow permissions a server works, and its callers rely on their timeouts
            for listener in self._listeners if not self._broker.inbox_refusal else ():
                await self._broker.subscribe(listener)

    async def stop(self) -> None:
        await asyncio.gather(*map(self._broker.unsubscribe, self._listeners))


def remember_server(broker: BrokerClient, subject: str, name: bytes) -> None:
    """Note the name that a server gave in its question, and forget the oldest past the limits."""
    names = broker.known_servers.setdefault(subject, [])
    if name not in names and re.fullmatch(rb"[0-9a-f]{16}", name):
        names[:] = [name, *names[: _KNOWN_SERVERS - 1]]
    if len(broker.known_servers) > _KNOWN_SUBJECTS:
        del broker.known_servers[next(iter(broker.known_servers))]


class DeathWatch:
    """A caller's side, for one call. It starts when it is made, and calls `on_death` if the call is lost."""

    def __init__(self, broker: BrokerClient, subject: str, reply_subject: str, on_death: Callable[[], None]) -> None:
        self._broker, self._subject, self._reply_subject, self._on_death = broker, subject, reply_subject, on_death
        self._holders: set[str] = set()  # the addresses that said "yes"
        self._tasks: list[asyncio.Task[None]] = []
        self._timer = asyncio.get_running_loop().call_later(_FIRST_ASK_AFTER, self._start)

    def stop(self) -> None:
        self._timer.cancel()
        for task in self._tasks:
            task.cancel()

    def _start(self) -> None:
        shared = _shared_address(self._subject)
        own = [f"{shared}.{name.decode()}" for name in self._broker.known_servers.get(self._subject, ())]
        allowed = [address for address in (shared, *own) if address not in self._broker.unanswerable_subjects]
        self._tasks = [self._broker.spawn(self._watch, address) for address in allowed]

    async def _watch(self, address: str) -> None:
        try:
            if await self._dies(address) and (address in self._holders or not self._holders):
                self._on_death()
        except RefusedError:
            self._broker.unanswerable_subjects.add(address)
        except SEND_ERRORS:
            pass  # the broker is lost, and the call is told of that itself

    async def _dies(self, address: str) -> bool:
        """Ask until it is clear whether a server that may hold the call has gone from this address."""
        answers: asyncio.Queue[Delivery] = asyncio.Queue()
        was_there = False
        with ReplySubject(self._broker, answers.put_nowait) as replies:
            while True:
                await self._broker.send(address, self._reply_subject.encode(), replies.subject)
                await self._broker.confirm("publish", address)  # so that a slow broker is not taken for a silent server
                with suppress(TimeoutError):
                    async with asyncio.timeout(PING_INTERVAL):
                        while True:
                            answer = await answers.get()
                            if isinstance(answer, NatsError) or answer.data == _NO:
                                return False
                            if nobody_listens(answer):
                                return was_there
                            self._holders.add(address)
                was_there = True
