"""Conversations that any worker can open, and runs that any worker can go on with."""

import builtins
import math
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from copy import copy
from datetime import date, datetime, timedelta
from functools import partial
from itertools import islice
from typing import Any, Literal, NoReturn, Self

from attrs import evolve

from .._base.callbacks import refuse_async
from .._base.cancel import CancelScope, check_duration, check_timeout
from .._base.threads import guarded_generator
from .._run.inputs import RunInput, keys_with_bare_text
from ..agent import YiemAgent
from ..api import Prompt, Ticket, stream_run
from ..approvals import DecisionLike
from ..events import Event, RunEndEvent
from ..history import to_user_message
from ..messages import Message, UserMessage
from ..results import PendingCall
from ..run import raise_if_aborted
from . import _inbox, _metadata
from . import _receipts as receipts
from . import _runs as runs
from ._engine import Engine, all_engines
from ._ids import Ids, Owner, check_name, prefix_of, stored_id
from ._loading import Loader, name_of
from ._opened import Opened, busy, list_old_waits, pause_before_next_try
from ._request_log import read_requests
from ._sending import cancel_waits, retry, send, send_answers
from ._setup import Setup
from ._sql import hurried
from ._watching import StoredTicket, Watch
from .listing import STATES, RunInfo, SessionInfo, State, all_rows, describe_row, describe_run, export
from .spending import Budget, Spend, read_spend
from .store import Codec, Store, check_store

_LONGEST_PAGE = 1000
_FOR_EVER = 1000 * 365 * 86_400  # seconds


class EventStream(Iterator[Event], AbstractContextManager["EventStream"]):
    """A run's events. It holds the lease until the run ends, or until it is closed or dropped, read or not."""

    def __init__(self, events: Generator[Any, None, None]) -> None:
        self._events: Generator[Event, None, None] = events

    def __next__(self) -> Event:
        return next(self._events)

    def close(self) -> None:
        self._events.close()

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Sessions:
    """Conversations in a store, which any process can go on with. Build one at import, and share it among threads.

    There are two ways to answer a message. `open` and `stream` run on the caller's thread. `prompt` makes a *stored
    run*: the message waits in the store, any worker answers it, and anyone can `watch`. Either way, the one who runs
    holds the conversation's *lease*, which keeps all others out.

    - `factory(**kw)` builds a new `YiemAgent` for each `open`, `stream` and stored run, on the thread that will run it.
      What it raises goes to the caller, or fails the stored run.
    - `store` is a `SQLiteStore`, a `PostgresStore` or any other `Store`.
    - `lease` is for how many seconds, at most, a process that has crashed keeps a conversation from the others.
    - `load_deps(deps)` turns the JSON `deps` of a stored run, unless they are None, into the run's own object. It is
      called on the worker, and if it raises, the run fails.
    - `wake(id)` must see to it that some process soon calls `work(id)`. It is called on any thread, and what it raises
      is logged. By default, threads of this process do the work, and about once a `lease` they look for runs that have
      no worker.
    - `name` tells these sessions' work from that of others on the same database, which have another factory.
    - `codec` has `encode(bytes)` and `decode(bytes)`, which all stored text passes through. Use it to encrypt.
    - `budget(owner)` gives a `Budget` or None, once for each run. `owner` is a string, or None if there is none. Past
      the budget, a run fails with `BudgetError` in place of its next model call.
    - `keep_requests` is for how long, in seconds or as a `timedelta`, `requests` gives what was sent to the model.

    An `id` is a string of 1 to 256 characters, and one that is new names an empty conversation. Whoever has an id can
    reach its conversation, so use `of` for any id from a browser. A method raises `StoreError` if the store fails.
    """

    def __init__(
        self,
        factory: Callable[..., YiemAgent],
        store: Store,
        *,
        lease: float = 30,
        load_deps: Callable[[Any], Any] | None = None,
        wake: Callable[[str], object] | None = None,
        name: str = "",
        codec: Codec | None = None,
        budget: Callable[[str | None], Budget | None] | None = None,
        keep_requests: float | timedelta | None = None,
    ) -> None:
        if not callable(factory):
            raise TypeError("factory must be a function that builds a YiemAgent, such as lambda: YiemAgent(llm)")
        check_store(store)
        check_name(name)
        if not check_timeout(lease, "lease"):
            raise ValueError(f"lease must be a number of seconds above zero, not {lease!r}")
        for what, function in (("load_deps", load_deps), ("wake", wake), ("budget", budget)):
            if function is not None and not callable(function):
                raise TypeError(f"{what} must be a function, not {type(function).__name__}")
            refuse_async(function, what)
        if codec is not None and not (hasattr(codec, "encode") and hasattr(codec, "decode")):
            raise TypeError(
                f"codec needs the methods encode(bytes) and decode(bytes), and {type(codec).__name__} lacks one"
            )
        self._store = store
        self._setup = Setup(
            store=store,
            factory=factory,
            load_deps=load_deps,
            lease_seconds=lease,
            name=name,
            codec=codec,
            budget=budget,
            keep_requests=_seconds_to_keep(keep_requests),
        )
        self._engine = Engine(self._setup, wake)
        self._prefix: str | None = None

    @classmethod
    def _onlooker(cls, store: Store) -> Self:
        """For the admin: sessions that do no run, with the codec and the workers of the application's on that store."""
        engines = [each for each in all_engines() if each.setup.store == store and each.setup.factory is not _no_agent]

        def wake(stored_id: str) -> None:
            """If it is not clear whose work this is, a sweep or `recover` will find it."""
            names = {row.sessions_name for row in store.read_runs(stored_id)}
            named = [each for each in engines if each.setup.name in names and not each.setup.closing.is_set()]
            if named and all(each.setup.factory == named[0].setup.factory for each in named):
                named[0].wake(stored_id)

        codecs = (each.setup.codec for each in engines)
        return cls(_no_agent, store, wake=wake, codec=next(filter(None, codecs), None))

    def of(self, owner: Owner) -> Self:
        """Return the same sessions, narrowed to one owner's conversations. No id then reaches anyone else's.

        Ids in the results are the owner's own. The owners `7` and `"7"` are the same one.
        """
        if self._prefix is not None:
            raise ValueError("these sessions are already one owner's; call `of` on the whole")
        narrowed = copy(self)
        narrowed._prefix = prefix_of(owner)
        return narrowed

    def _ids(self, id: str) -> Ids:
        self._engine.note_use()
        return Ids(stored_id(id, self._prefix), id)

    # Running on the caller's thread

    @contextmanager
    def open(self, id: str, *, timeout: float | None = 30, **kw: Any) -> Iterator[YiemAgent]:
        """Take the lease for a `with` block, and give the conversation's agent, which saves each step as it goes.

        `kw` goes to the factory, over the keywords of a run that has paused. Stored runs that are due go first. Raises
        `AgentBusyError` if the conversation is not free within `timeout` seconds. At the end of the block the agent is
        stopped.
        """
        opened = Opened(self._engine, self._ids(id))

        def hold() -> Generator[YiemAgent, None, None]:
            yield opened.open(check_timeout(timeout), kw)

        yield from guarded_generator(hold(), opened.close)

    def stream(
        self,
        id: str,
        message: Prompt,
        *,
        timeout: float | None = None,
        wait: float | None = 5,
        deps: Any = None,
        output_type: Any = None,
        request_id: str | None = None,
        options: Mapping[str, Any] | None = None,
        **kw: Any,
    ) -> EventStream:
        """Do `open` and `stream_agent` in one, for a view whose body is read after the view has returned.

        It takes the lease now, and raises `AgentBusyError` if that takes more than `wait` seconds. It also raises now
        if the conversation cannot take the message. `timeout` is one deadline for that wait and the run.

        Returns an iterator of events, which has `close()` and works in a `with` block. Closing or dropping it aborts
        the run, and gives up the lease.
        """
        given = RunInput(to_user_message(message), deps, output_type, request_id, options)
        scope = CancelScope(check_timeout(timeout))
        opened = Opened(self._engine, self._ids(id), scope)

        def run() -> Generator[Event | None, None, None]:
            agent = opened.open(scope.within(check_timeout(wait, "wait")).timeout, kw)
            if request_id is not None:
                opened.recall(request_id)
            given.check_message(agent._conversation.state)
            opened.expect_run(request_id)
            yield None
            raise_if_aborted(scope.signal)
            with closing(stream_run(agent, given, scope.time_left())) as events:
                for event in events:
                    if isinstance(event, RunEndEvent):  # a client that sees it may send its next message at once
                        opened.close()
                    yield evolve(event, session_id=id) if self._prefix else event

        events = guarded_generator(run(), opened.close)
        next(events)  # up to the `yield None`: the lease is taken, and the generator now answers for it
        return EventStream(events)

    # Stored runs

    def prompt(
        self,
        id: str,
        message: Prompt,
        *,
        request_id: str | None = None,
        deps: Any = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **kw: Any,
    ) -> Ticket:
        """Store a message for any worker to answer, and return a `Ticket` for `take_response` or `watch`.

        - `request_id` makes a repeat safe, as it gets the same ticket, whose response is then `replayed`.
        - `deps` (for `load_deps`), `options` (for the model) and `kw` (for the factory) must be JSON values. If they
          equal those of the run under way, the message may join that run after its current tool calls.
        - `timeout` bounds the run, in seconds from when a worker takes it up. With None, a run fails only after 30
          minutes without a saved step.

        It never waits for a run. While calls wait for a decision, the message waits behind them. Raises
        `AgentBusyError` if 16 prompts are waiting, and `ConflictError` if the `request_id` was used for something else.
        """
        given = RunInput(to_user_message(message), deps, None, _or_new(request_id), options)
        return Ticket(send(self._engine, self._ids(id), given, "input", check_timeout(timeout), kw))

    def follow_up(
        self,
        id: str,
        message: Prompt,
        *,
        request_id: str | None = None,
        deps: Any = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        at: datetime | None = None,
        **kw: Any,
    ) -> Ticket:
        """Do as `prompt`, but give the message a run of its own, after all prompts. Up to 32 can wait.

        With `at`, an aware `datetime`, it is queued at that time, and holds up nothing until then. Up to 1,000 can be
        scheduled so.
        """
        if at is not None and (not isinstance(at, datetime) or at.utcoffset() is None):
            raise TypeError(f"at is a datetime with a time zone, such as datetime.now(UTC) + delay, not {at!r:.80}")
        given = RunInput(to_user_message(message), deps, None, _or_new(request_id), options)
        return Ticket(send(self._engine, self._ids(id), given, "follow-up", check_timeout(timeout), kw, at))

    def cancel(self, id: str, request_id: str) -> bool:
        """Withdraw a message that is queued or scheduled. False if its run has begun, or if there is no such message.

        Its ticket then gets an empty response with `stop_reason="aborted"`.
        """
        _check_request_id(request_id)
        return self._store.cancel(self._ids(id).stored, name_of(request_id))

    def decide(
        self,
        id: str,
        decisions: Mapping[str, DecisionLike],
        *,
        deps: Any = None,
        request_id: str | None = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **kw: Any,
    ) -> Ticket:
        """Store answers to any of the pending calls, and return a `Ticket`. A worker goes on when no call is left.

        `decisions` is as for `resume_agent`. The other arguments are as for `prompt`, and default to those of the
        paused run. An answer for a `run.call_key` may come before its tool has returned the `Wait`. The same answers
        again get the same ticket. To check edited arguments, it calls the factory and `load_deps` on this thread.

        Raises `ConflictError`, and stores nothing, if an id is not pending, if an answer is late or does not fit, or
        if someone else has answered first. A keyword that the factory does not take raises `TypeError`.
        """
        given = RunInput(None, deps, None, request_id, options, decisions, bare_texts=keys_with_bare_text(decisions))
        return Ticket(send_answers(self._engine, self._ids(id), given, check_timeout(timeout), kw))

    def retry(self, id: str, request_id: str) -> Ticket:
        """Let a failed stored run go on from its last saved step, as it was sent, and return its `Ticket`.

        It keeps its `run_id`, and repeats no tool call. Raises `ConflictError` if it has not failed, or if the
        conversation has moved on since.
        """
        _check_request_id(request_id)
        return Ticket(retry(self._engine, self._ids(id), request_id))

    def ticket(self, id: str, request_id: str) -> Ticket:
        """Get a stored run's `Ticket` again, in any process. Raises `ConflictError` if there is none."""
        _check_request_id(request_id)
        source = StoredTicket(self._engine, self._ids(id), request_id)
        source.row()
        return Ticket(source)

    def watch(self, id: str, *, after: str | Ticket | None = None, timeout: float | None = None) -> Watch:
        """Follow the events of the conversation's stored runs, from any process. `after` says where they begin:

        - With None, at the start of the run under way.
        - With a `Ticket`, at the start of the run that was under way, or next, when its message was sent. Use this
          after `prompt`, as a quick run may be over before you watch.
        - With an event's `cursor`, after that event. A cursor that is gone or malformed counts as None.

        Returns an iterator of events, which has `close()` and works in a `with` block. It ends, with no error, when
        nothing runs or can run, or after `timeout` seconds. Closing it leaves the run alone. A run that fails raises
        nothing here: its `RunEndEvent` has the `error`.
        """
        place = after._source if isinstance(after, Ticket) else after
        if isinstance(after, Ticket) and not (
            isinstance(place, StoredTicket) and place.ids.stored == self._ids(id).stored
        ):
            raise ValueError(f"after is a ticket, but not one for a stored run of conversation {id!r}")
        return Watch(self._engine, self._ids(id), place, check_timeout(timeout))

    def waiting(self, id: str) -> builtins.list[UserMessage]:
        """The accepted messages that are not yet in the history, in the order in which they will be answered."""
        ids = self._ids(id)
        loader, found = Loader(self._setup, ids), []
        rows = runs.in_order(self._store.read_runs(ids.stored))
        # A worker claims a run before it builds the agent and saves the message.
        history = loader.load() if rows and rows[0].state != "queued" else None
        for row in rows:
            if (
                history is None
                or row.state == "queued"
                or not history.request(runs.note_of(loader.texts, row).request_id)
            ):
                body = runs.body_of(loader.texts, row)
                if body is not None and body.message is not None:
                    found.append(body.message)
        return found

    def abort(self, id: str) -> bool:
        """Abort the conversation's active run, in whichever process it is, or cancel the calls that wait in it.

        A stored run is stopped also if its worker is dead, or has yet to come. It keeps the question and the text so
        far, as a response with `stop_reason="aborted"`. Queued messages go on.

        Returns False if nothing runs, waits or is due. True says only that the request was left: the run may
        finish first.
        """
        return self._abort(id, every=False)

    def _abort(self, id: str, *, every: bool) -> bool:
        stored = self._ids(id).stored
        # If an answer comes between the first two, the third finds its run.
        found = self._store.abort(stored, every=every)
        if not found and not every:
            found = cancel_waits(self._engine, stored) or self._store.abort(stored)
        if found:
            status = self._store.poll([stored])[stored]
            if status.has_work and not status.is_held:  # a worker has to record the end
                self._engine.wake(stored)
        elif runs.left_by_open(self._store.read_runs(stored)):
            self._engine.wake(stored)  # a run of `open` whose process died: the next holder marks it as failed
        return found

    def work(self, id: str) -> bool:
        """Answer the messages that wait in this conversation, on this thread. This is what `wake` has a worker call.

        It is safe to call twice, late or for nothing. Returns False if another holds the conversation, or after
        `close`. A run's own error goes to its ticket and to the log. Only what leaves the run unfinished is raised
        here, such as a `StoreError`, and another worker then takes it over.
        """
        return self._engine.work(self._ids(id).stored)

    def recover(self) -> int:
        """Call `wake` for each conversation that has work and no live worker, and return how many there are.

        It takes only what was sent under this `name`. With a `wake` of your own, call it now and then, so that a
        crashed run goes on even if nobody watches it. With the default one, each process does so by itself.
        """
        self._engine.note_use()
        return self._engine.recover(self._prefix)

    def close(self, timeout: float | None = 30) -> None:
        """Before this process exits, let each of its stored runs finish its step, and leave the rest to other workers.

        It waits for up to `timeout` seconds. Afterwards these sessions still store messages and watch, but do no stored
        run. The store stays open. A process that exits normally does this by itself.
        """
        self._engine.close(CancelScope(check_timeout(timeout)))

    # Reading. None of these takes the lease.

    def history(self, id: str, last: int | None = None) -> tuple[Message, ...]:
        """The messages saved so far, oldest first, or only the `last` so many. It does not wait for the lease."""
        loader = Loader(self._setup, self._ids(id))
        if last is None:
            return loader.whole().messages
        if type(last) is not int or last < 0:
            raise ValueError(f"last must be a whole number of messages, 0 or more, not {last!r}")
        return loader.last_messages(last)

    def pending(
        self,
        id: str | None = None,
        *,
        kind: Literal["approval", "wait"] | None = None,
        limit: int | None = None,
        after: PendingCall | None = None,
    ) -> builtins.list[PendingCall]:
        """The calls that wait for an answer, in one conversation or in all, the longest waiting first.

        With `kind`, only approvals or only waits. For pages, give a `limit` of up to 1,000, and the last call of one
        page as `after` for the next. A call is left out as soon as an answer for it is stored.
        """
        if kind not in (None, "approval", "wait"):
            raise ValueError(f'kind is "approval", "wait" or None, not {kind!r}')
        if not isinstance(after, PendingCall | None):
            raise TypeError(f"after is the last PendingCall of the page before, not {type(after).__name__}")
        if limit is not None:
            _check_limit(limit)
        self._engine.note_use()
        stored = None if id is None else self._ids(id).stored
        place = None if after is None else _inbox.position_of(after)
        read = partial(self._store.list_waits, self._prefix, stored, kind)
        rows = read(limit, place)
        if rows and not rows[0].key:  # the first look since an upgrade
            for row in read(None, None):
                if not row.key:
                    list_old_waits(self._engine, row.session_id)
            rows = read(limit, (0, ""))
        return _inbox.calls_in(self._setup, rows, self._prefix)

    def list(self, limit: int = 50, before: SessionInfo | None = None) -> builtins.list[SessionInfo]:
        """A page of up to `limit` conversations, the last changed first. `limit` is at most 1,000.

        For the next page, give the last `SessionInfo` of this one as `before`.
        """
        _check_limit(limit)
        if not isinstance(before, SessionInfo | None):
            raise TypeError(f"before is the last SessionInfo of the page before, not {type(before).__name__}")
        self._engine.note_use()
        position = None
        if before is not None:
            position = before._position or (before.updated.timestamp(), (self._prefix or "") + before.id)
        rows = all_rows(self._store, self._prefix, limit, position)
        # The others are only open, and still empty.
        used = (row for row in rows if row.record_count or row.has_runs or row.metadata)
        return [describe_row(self._setup, row, self._prefix) for row in islice(used, limit)]

    def runs(
        self, id: str | None = None, *, state: State | None = None, limit: int = 50, before: RunInfo | None = None
    ) -> builtins.list[RunInfo]:
        """A page of up to `limit` runs, of one conversation or of all, the last sent first. `limit` is at most 1,000.

        With `state`, such as "failed" or "stalled", only the runs in that state. For the next page, give the last
        `RunInfo` of this one as `before`.
        """
        if state is not None and state not in STATES:
            raise ValueError(f"state is None or one of {', '.join(STATES)}, not {state!r:.80}")
        if not isinstance(before, RunInfo | None):
            raise TypeError(f"before is the last RunInfo of the page before, not {type(before).__name__}")
        _check_limit(limit)
        self._engine.note_use()
        stored = None if id is None else self._ids(id).stored
        rows = self._store.list_runs(self._prefix, stored, state, limit, before._position if before else None)
        return [describe_run(self._setup, row, self._prefix) for row in rows]

    def spend(self, since: date | None = None, until: date | None = None) -> builtins.list[Spend]:
        """What was spent, as a row for each day in UTC, owner and model, the oldest day first.

        It gives each day that has a part from `since` to just before `until`. Both are dates, which stand for their
        first moment, or aware `datetime`s. The rows outlast `delete` and `expire`.
        """
        self._engine.note_use()
        return read_spend(self._store, self._prefix, since, until)

    def requests(self, id: str, run_id: str) -> builtins.list[dict[str, Any]]:
        """The bodies that a run sent to models, oldest first, with those of its retries, summaries and inner agents.

        They are there only if its worker had `keep_requests`, and for that long. Credentials are left out.
        """
        if not isinstance(run_id, str):
            raise TypeError(f"run_id is a string, such as response.run_id, not {type(run_id).__name__}")
        stored = self._ids(id).stored
        if not (run_id.isascii() and run_id.isalnum()):  # no run has such an id, and a database might refuse it
            return []
        return [body for _, body in read_requests(self._setup, stored, run_id)]

    def update(self, id: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Merge a JSON object, such as `{"title": ...}`, into the conversation's `SessionInfo.metadata`, and return it.

        Each key replaces its earlier value, and a value of None removes it. The whole has at most 16 kB. It does not
        wait for a run, and does not move the conversation in the list.
        """
        return _metadata.merge(self._setup, self._ids(id).stored, metadata)

    def _info(self, id: str) -> SessionInfo | None:
        """For the admin: one conversation's entry in the list. None if there is no such conversation."""
        row = self._store.read_listed(self._ids(id).stored)
        return describe_row(self._setup, row, self._prefix) if row else None

    def export(self, id: str) -> dict[str, Any]:
        """All that is stored of a conversation, as a dict for `json.dumps`.

        It has the `id`, `owner`, `metadata`, `usage` and `cost`, the `messages` of the history, the `records` (which
        hold rewound messages too), the `jobs` of stored runs (which hold the messages that still wait, and the
        errors), and the `requests` that are kept.
        """
        return export(self._setup, self._ids(id))

    # Erasing

    def delete(self, id: str, *, timeout: float | None = 30) -> None:
        """Remove a conversation for good, with any messages that wait in it.

        It waits for the run under way, but not for the stored runs that are queued behind it. Raises `AgentBusyError`
        if another holds the conversation for all of `timeout` seconds.
        """
        scope = CancelScope(check_timeout(timeout))
        hurried(scope, lambda: self._delete(self._ids(id), scope))

    def _delete(self, ids: Ids, scope: CancelScope) -> None:
        """A worker goes from one run to the next faster than anyone who polls can step in, so a busy queue would keep
        us out for ever. So we do not wait for a worker that came after us. To it, this is as if its lease had lapsed.
        """
        first_holder, to_override, tries = None, None, 0
        while not self._store.delete(ids.stored, to_override):
            status = self._store.poll([ids.stored])[ids.stored]
            first_holder = first_holder or status.holder
            is_later_worker = status.holder not in (first_holder, to_override) and status.has_work
            if is_later_worker and any(
                row.state == "running" for row in runs.in_order(self._store.read_runs(ids.stored))
            ):
                to_override = status.holder
                continue
            if scope.expired:
                raise busy(ids.shown, scope.timeout)
            tries += 1
            pause_before_next_try(scope, tries)
        receipts.erase(ids.stored)

    def delete_all(self, *, timeout: float | None = 30) -> int:
        """Remove all of one owner's conversations and spend, and return how many. It is for `sessions.of(owner)`.

        It aborts their runs, and waits for each conversation as `delete` does. If that raises `AgentBusyError`, some
        are left, so call it again. A message that is sent meanwhile may begin a new conversation, which stays. On the
        whole sessions it raises `ValueError`.
        """
        if self._prefix is None:
            raise ValueError("delete_all erases one owner's conversations: call sessions.of(owner).delete_all()")
        store = self._store
        check_timeout(timeout)
        idle_count, in_use = store.expire(self._prefix, 0), set[str]()
        while found := {row.session_id for row in all_rows(store, self._prefix, _LONGEST_PAGE, None)} - in_use:
            for each in found:  # all are told first, so that they stop side by side
                store.abort(each, every=True)
            for each in found:
                self.delete(each.removeprefix(self._prefix), timeout=timeout)
            in_use |= found
        store.delete_spend(self._prefix)
        receipts.tidy(self._setup)
        receipts.erase_owners(self._prefix)
        return idle_count + len(in_use)

    def expire(self, older_than: float | timedelta) -> int:
        """Remove the conversations that have not changed for that many seconds, or for a `timedelta`. Returns how many.

        It leaves those that are held, or have a stored run that can go on.
        """
        seconds = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        if seconds is None:
            raise TypeError("older_than must be a number of seconds or a timedelta")
        age = math.inf if check_timeout(seconds, "older_than") is None else seconds
        count = self._store.expire(self._prefix, age)
        receipts.tidy(self._setup)
        return count


def _no_agent(**kw: Any) -> NoReturn:
    raise TypeError("these sessions run no agent")


def _seconds_to_keep(given: float | timedelta | None) -> float | None:
    if given is None:
        return None
    seconds = check_duration(given, "keep_requests")
    if seconds == 0:
        raise ValueError("keep_requests is a time above zero, or None to keep none")
    return _FOR_EVER if seconds is None else seconds


def _check_request_id(request_id: str) -> None:
    if not isinstance(request_id, str):
        raise TypeError(f"request_id is a string, such as ticket.request_id, not {type(request_id).__name__}")


def _check_limit(limit: int) -> None:
    if type(limit) is not int or not 1 <= limit <= _LONGEST_PAGE:
        raise ValueError(f"limit must be a whole number from 1 to {_LONGEST_PAGE}, not {limit!r}")


def _or_new(request_id: str | None) -> str:
    return os.urandom(16).hex() if request_id is None else request_id
