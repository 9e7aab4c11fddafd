"""One process's tie to the broker: it connects, subscribes again after a loss, and routes what comes back."""

import asyncio
import itertools
import queue
import re
import secrets
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, Self, TypeAlias, TypeVar

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.errors import Error as NatsPyError

from .._base.cancel import time_left
from .._base.logs import log
from ..errors import AgentTimeoutError, describe
from ..limits import backoff
from ..run import on_abort, raise_if_aborted
from ._connector import Address, Connector, hang_up
from ._loop import FLUSH_TIMEOUT, LoopThread, PendingWork, join_loop, leave_loop
from .errors import NatsError, RefusedError, TooLargeError

T = TypeVar("T")
Delivery: TypeAlias = Msg | NatsError

MAX_BACKLOG = 10_000  # messages that wait, to be sent or to be handled
MAX_BACKLOG_BYTES = 64 * 2**20
CONTROL_SUFFIX = "_"  # added to a reply subject, for all that is not the reply
CANCEL = b"cancel"
CLOSED = "The NATS connection is closed; make a new NatsConnection."
_DENIED = re.compile(r'permissions violation for (publish|subscription) to "(.*?)"', re.IGNORECASE)


class Listener(Protocol):
    subject: str
    queue: str

    async def receive(self, message: Msg) -> None: ...
    async def drain(self, timeout: float | None) -> None: ...


class ReplySubject:
    """A reply subject. `deliver` gets its messages, the loss of the broker, and any refusal of what it `watch`es."""

    def __init__(self, broker: "BrokerClient", deliver: Callable[[Delivery], object]) -> None:
        self.subject = f"{broker.inbox}.{next(broker.numbers)}"
        self.deliver = deliver
        self.watched: set[tuple[str, str]] = set()
        self._boxes = broker.reply_subjects

    def watch(self, action: str, subject: str) -> None:
        self.watched.add((action, subject.lower()))  # nats-py lowers the broker's error text

    def __enter__(self) -> Self:
        self._boxes[self.subject] = self
        return self

    def __exit__(self, *exc_info: object) -> None:
        del self._boxes[self.subject]


class BrokerClient:
    """`run`, `post`, `call` and `close` are for any thread. All else belongs to the loop."""

    def __init__(self, connector: Connector) -> None:
        prefix = connector.options.get("inbox_prefix") or "_INBOX"
        self.connector = connector
        self.inbox = f"{prefix.decode() if isinstance(prefix, bytes) else prefix}.{secrets.token_hex(11)}"
        self.inbox_refusal: NatsError | None = None
        self.numbers = itertools.count()
        self.reply_subjects: dict[str, ReplySubject] = {}
        self.services: set[Listener] = set()  # until they have drained
        self.unanswerable_subjects: set[str] = set()  # subjects whose servers we are not allowed to answer
        self.max_payload = 2**20
        self.reconnected_at = self._failed_at = float("-inf")
        self.closed = False
        self._runner: LoopThread | None = None
        self._client: Client | None = None
        self._address: Address | None = None
        self._attempt: asyncio.Task[NatsError | None] | None = None
        self._restoring: asyncio.Task[None] | None = None
        self._listeners: dict[Listener, Subscription | None] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._waits: set[PendingWork] = set()
        self._posts: deque[tuple[str, tuple[bytes, ...]]] = deque()
        self._posts_due = self._dropping = self._ending = self._was_last = False
        self._ended = threading.Event()

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        if self._runner is None:
            self._runner = join_loop(self)
            if self.closed:  # just now, by a thread that found no loop to leave
                self._runner.call(self.spawn, self._end, 0)
        self._runner.call(function, *arguments)

    def run(
        self,
        work: Callable[[], Awaitable[T]],
        wait: PendingWork,
        late: str,
        on_progress: Callable[[bytes], None] | None = None,
    ) -> T:
        """Block until `work` has run on the loop. `late` is the message of a timeout."""
        self._waits.add(wait)  # before the look at `closed`, so that a close either is seen or sees us
        try:
            if self.closed:
                raise RefusedError(CLOSED)
            self.call(self._begin, work, wait)
            with on_abort(wait.signal, lambda: wait.mail.put(("abort", None))):
                while True:
                    raise_if_aborted(wait.signal)
                    try:
                        kind, value = wait.mail.get(timeout=time_left(wait.deadline))
                    except queue.Empty:
                        raise AgentTimeoutError(late) from None
                    if kind == "result":
                        return value  # type: ignore[no-any-return]
                    if kind == "error":
                        raise value
                    if kind == "note" and on_progress and wait.seconds_left():
                        on_progress(value)
        finally:
            wait.over = True
            self._waits.discard(wait)
            if (task := wait.task) is not None:
                self.call(task.cancel)

    def set_up(self, work: Callable[[], Awaitable[None]]) -> None:
        """`run`, with time enough to try every broker."""
        seconds = self.connector.options["connect_timeout"] * (len(self.connector.addresses) + 4)
        self.run(work, PendingWork(seconds), f"NATS at {self.connector} did not answer within {seconds:g} s.")

    def _begin(self, work: Callable[[], Awaitable[object]], wait: PendingWork) -> None:
        async def perform() -> None:
            try:
                outcome = "result", await work()
            except NatsError as error:
                outcome = "error", error
            except Exception as error:
                log.debug("nats-py raised", exc_info=True)
                outcome = "error", NatsError(f"NATS at {self.connector} failed: {describe(error)}")
            wait.task = None
            wait.mail.put(outcome)

        wait.task = task = self.spawn(perform)
        if wait.over:
            task.cancel()

    def spawn(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> asyncio.Task[T]:
        task = asyncio.create_task(work(*arguments))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    # Connecting

    async def connect(self) -> None:
        """Whoever needs the broker while it is away shares one attempt, and its error."""
        if self._attempt is None and self._client is None:
            self._attempt = self.spawn(self._try_to_connect)
        if self._attempt is not None and (error := await asyncio.shield(self._attempt)):
            raise type(error)(str(error))

    async def _try_to_connect(self) -> NatsError | None:
        now, again = asyncio.get_running_loop().time, self._address is not None
        try:
            self._client, self._address = await self.connector.connect_to_any(self._on_error, self._on_loss)
            self.max_payload = self._client.max_payload
            self.inbox_refusal = None
            self.unanswerable_subjects.clear()
            async with asyncio.timeout(self.connector.options["connect_timeout"]):
                try:
                    await self._subscribe(f"{self.inbox}.*", "", self._route)
                except RefusedError as error:  # a user who only publishes, or only serves, can do without
                    self.inbox_refusal = error
                for listener in tuple(self._listeners):
                    with suppress(RefusedError):  # `_on_error` has logged it
                        await self._attach(listener)
        except Exception as error:
            if self._client is not None:
                self._on_loss(self._client)
            self._failed_at = now()
            return error if isinstance(error, NatsError) else NatsError(f"NATS at {self.connector}: {describe(error)}")
        finally:
            self._attempt = None
        if again:
            self.reconnected_at = now()
        log.info("Connected to NATS at %s", self._address.url)
        return None

    def _on_loss(self, client: Client) -> None:
        if client is not self._client or self._address is None:
            return
        self._client = None
        self.connector.remember_cluster(client, self._address)
        hang_up(client)
        self.spawn(self._dismiss, client)
        why = f" ({client.last_error})" if client.last_error else ""
        text = f"The connection to NATS at {self._address.url} was {'closed' if self.closed else 'lost'}{why}."
        for box in tuple(self.reply_subjects.values()):
            box.deliver(NatsError(text))
        if not self.closed:
            log.warning("%s", text)
            if self._listeners and (self._restoring is None or self._restoring.done()):
                self._restoring = self.spawn(self._restore)

    async def _dismiss(self, client: Client) -> None:
        with suppress(Exception):
            await asyncio.wait_for(client.close(), FLUSH_TIMEOUT)

    async def _restore(self) -> None:
        """Servers must come back by themselves. Callers connect when they next need to."""
        failures, last = -2, ""
        while self._listeners and not self.closed and self._client is None:
            await asyncio.sleep(backoff(failures, max(self.connector.options["reconnect_time_wait"], 0.05)))
            failures += 1
            try:
                await self.connect()
            except NatsError as error:
                if last != (last := str(error)):
                    log.warning("%s Still trying.", error)

    async def _on_error(self, error: Exception) -> None:
        watchers = []
        if denied := _DENIED.search(str(error)):
            watchers = [
                box for box in self.reply_subjects.values() if (denied[1].lower(), denied[2].lower()) in box.watched
            ]
            for box in watchers:
                box.deliver(RefusedError(f"NATS refused: {denied[0]}. Check this user's permissions."))
        expected = isinstance(error, OSError) or "EOF" in str(error) or (watchers and not self._attempt)
        (log.debug if expected or self.inbox.lower() in str(error) else log.warning)("NATS reported: %s", error)

    async def _route(self, message: Msg) -> None:
        if box := self.reply_subjects.get(message.subject.removesuffix(CONTROL_SUFFIX)):
            box.deliver(message)
        elif message.reply and message.subject.endswith(CONTROL_SUFFIX):  # a server asks to start what nobody waits for
            await self.send_if_possible(message.reply, CANCEL)

    def _connected(self) -> Client:
        if self._client is None or not self._client.is_connected:
            raise NatsError(f"The connection to NATS at {self.connector} was lost, and nothing was sent.")
        return self._client

    # Sending

    async def send(self, subject: str, data: bytes, reply: str = "", headers: Mapping[str, str] | None = None) -> None:
        """Hand a message to the socket now or never: it does not wait for a connection."""
        client = self._connected()
        # nats-py leaves the headers out of its check, and the broker then hangs up on everyone who shares the socket.
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items()) if headers else ""
        size = len(data) + (len(f"NATS/1.0\r\n{lines}\r\n".encode()) if lines else 0)
        if size > self.max_payload:
            raise TooLargeError(
                f"The message is too large for NATS: {size:,} bytes, and the broker's max_payload is "
                f"{self.max_payload:,}. Send less, or raise that setting."
            )
        if client.pending_data_size > MAX_BACKLOG_BYTES:
            raise NatsError(f"NATS at {self.connector} is not taking messages, so this one was not sent.")
        await client.publish(subject, data, reply, dict(headers) if headers else None)

    async def send_if_possible(self, *message: Any) -> None:
        try:
            await self.send(*message)
        except (NatsError, NatsPyError) as error:
            log.debug("A NATS message was dropped: %s", error)

    async def confirmed(self, action: str, subject: str, step: Callable[[], Awaitable[T]]) -> T:
        """Take a step, then wait for the broker's answer to a ping, which follows any refusal of that step."""
        outcome: asyncio.Queue[Delivery | None] = asyncio.Queue()
        with ReplySubject(self, outcome.put_nowait) as box:
            box.watch(action, subject)
            value = await step()
            ping = self.spawn(self._connected().flush, 24 * 3600)  # whoever waits for us has the real deadline
            ping.add_done_callback(lambda _: outcome.put_nowait(None))
            if isinstance(error := await outcome.get(), NatsError):
                if self._client is None:
                    ping.cancel()
                raise error
            await ping
        return value

    async def flush(self) -> None:
        await self.confirmed("publish", "", partial(asyncio.sleep, 0))

    def post(self, subject: str, *forms: bytes) -> None:
        """Queue the first of `forms` that fits, without waiting. It is dropped if the broker is away."""
        if self.closed:
            return
        if len(self._posts) >= MAX_BACKLOG:
            self._drop("Too many are waiting.")
            return
        self._posts.append((subject, forms))
        if not self._posts_due:
            self._posts_due = True
            self.call(self.spawn, self._send_posts)

    async def _send_posts(self) -> None:
        try:
            if self._client or asyncio.get_running_loop().time() > self._failed_at + 1:
                await self.connect()
        except NatsError as error:
            self._drop(str(error))
        self._posts_due = False
        for _ in range(len(self._posts)):
            subject, forms = self._posts.popleft()
            try:
                await self.send(subject, next((each for each in forms if len(each) <= self.max_payload), forms[-1]))
                self._dropping = False
            except (NatsError, NatsPyError) as error:
                self._drop(str(error))

    def _drop(self, why: str) -> None:
        if not self._dropping:
            self._dropping = True
            log.warning("Events for NATS are being dropped. %s", why)

    # Listening

    async def _subscribe(self, subject: str, group: str, receive: Callable[[Msg], Awaitable[None]]) -> Subscription:
        client, made = self._connected(), []

        async def step() -> Subscription:
            made.append(await client.subscribe(subject, group, receive))
            return made[0]

        try:
            return await self.confirmed("subscription", subject, step)
        except (NatsError, asyncio.CancelledError):
            if made and client is self._client:
                self.spawn(made[0].unsubscribe)
            raise

    async def _attach(self, listener: Listener) -> None:
        subscription = await self._subscribe(listener.subject, listener.queue, listener.receive)
        if listener in self._listeners:
            self._listeners[listener] = subscription
        else:
            await subscription.unsubscribe()

    async def listen(self, listener: Listener) -> None:
        await self.connect()
        self._listeners[listener] = None
        try:
            await self._attach(listener)
        except BaseException:
            self._listeners.pop(listener, None)
            raise
        self.services.add(listener)

    async def unlisten(self, listener: Listener) -> None:
        """When this returns, the listener has been given every message that the broker had meant for it."""
        if (subscription := self._listeners.pop(listener, None)) and self._client is not None:
            with suppress(TimeoutError, NatsPyError):
                await asyncio.wait_for(subscription.drain(), FLUSH_TIMEOUT)  # type: ignore[no-untyped-call]

    # Closing

    def close(self, timeout: float | None, *, wait: bool = True) -> None:
        """Fail the waits, give the servers `timeout` seconds to drain, and hang up."""
        self.closed = True
        if (runner := self._runner) is None:
            return
        runner.call(self.spawn, self._end, timeout)
        if wait and self._ended.wait(None if timeout is None else timeout + 5 * FLUSH_TIMEOUT) and self._was_last:
            runner.ended.wait(2 * FLUSH_TIMEOUT)
            runner.thread.join(FLUSH_TIMEOUT)

    async def _end(self, timeout: float | None) -> None:
        if self._ending:
            return
        self._ending = True
        for wait in tuple(self._waits):
            wait.over = True
            if wait.task is not None:
                wait.task.cancel()  # here, so that its "cancel" goes out before we hang up
            wait.mail.put(
                ("error", RefusedError("The NATS connection was closed during the call, which may have run."))
            )
        try:
            drains = [listener.drain(timeout) for listener in tuple(self.services)]
            await asyncio.gather(*drains, return_exceptions=True)
            async with asyncio.timeout(FLUSH_TIMEOUT):
                if self._posts:
                    await self._send_posts()
                await self.flush()
        except (TimeoutError, NatsError, NatsPyError):
            pass
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()
        if self._client is not None:
            self._on_loss(self._client)
        if others := self._tasks - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=FLUSH_TIMEOUT)
        self._was_last = leave_loop(self)
        self._ended.set()
