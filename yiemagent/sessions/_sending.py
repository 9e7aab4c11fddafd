"""Accepting a message or a decision for a stored run. No lease is taken: the store itself settles any race."""

import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from attrs import evolve

from .._run.conversation import ConversationState
from .._run.decisions import check_answers, check_edits
from .._run.inputs import RunInput, check_given_again, not_pending
from .._run.waiting import id_for_answers, is_due, too_late
from ..errors import AgentBusyError, ConflictError
from ..run import RunContext
from . import _runs as runs
from ._engine import Engine
from ._ids import Ids
from ._loading import Loader, name_of
from ._resuming import Resume
from ._setup import Setup
from ._texts import Texts
from ._watching import StoredTicket
from .store import Claim, RunRow


def send(
    engine: Engine,
    ids: Ids,
    given: RunInput,
    lane: str,
    timeout: float | None,
    kw: Mapping[str, Any],
    at: datetime | None = None,
) -> StoredTicket:
    setup = engine.setup
    texts = setup.texts(ids.stored)
    row = runs.queued(texts, ids.stored, setup.name, given, lane, timeout, kw)
    slots, queue = runs.SLOTS[lane], f"The {lane} queue"
    delay = 0.0 if at is None else (at - datetime.now(UTC)).total_seconds()
    if at is not None and delay > 0:
        row, slots, queue = runs.scheduled(row, at), runs.MAX_SCHEDULED, "The schedule"
    stored = setup.store.add_run(ids.stored, row, texts.new_parts, slots)
    if stored is None:
        engine.wake_again(ids.stored)  # in case the queue is full because nobody is working on it
        raise AgentBusyError(
            f"{queue} of conversation {ids.shown!r} is full ({slots:,} messages), so this one was not stored. "
            "Send it again when some have been answered."
        )
    if delay > 0:
        setup.sweepers.get().expect(delay)
    return _ticket(engine, ids, given, stored, is_repeat=stored.run_id != row.run_id)


def send_answers(
    engine: Engine, ids: Ids, given: RunInput, timeout: float | None, kw: Mapping[str, Any]
) -> StoredTicket:
    if not given.decisions:
        raise ConflictError("No decision was given. Give a dict from the id of a pending call to its answer.")
    setup = engine.setup
    loader = Loader(setup, ids)
    history = loader.load()
    resume = Resume.read(loader.texts, history)
    if given.request_id is None:
        given = evolve(given, request_id=id_for_answers(given, partial(_is_used_up, setup, ids, given)))
    # After the load, so that a repeat never looks stale.
    for earlier in setup.store.read_runs(ids.stored, name=name_of(given.request_id or "")):
        return _ticket(engine, ids, given, earlier, is_repeat=True)

    texts = setup.texts(ids.stored)
    row = runs.queued(texts, ids.stored, resume.sessions_name or setup.name, given, "decision", timeout, kw)
    loader.recall(history, given.request_id or "")
    if history.first_response(given.request_id) is not None:  # it came through `open`, and a worker only replays that
        given.check_request_id(history)
        replay = setup.store.add_run(ids.stored, row, texts.new_parts, None)
        return _ticket(engine, ids, given, replay or row, is_repeat=True)
    _check_keys(history, given)
    check_answers(history, given.decisions)
    if kw and row.sessions_name == setup.name:  # or else another factory will build the agent
        setup.check_keywords(kw)
    if history.pause is not None:
        _check_that_it_can_go_on(setup, history, resume, given, kw)
    stored = setup.store.add_run(ids.stored, row, texts.new_parts, None, Claim(keys=list(given.decisions)))
    if stored is None:
        for each in history.pending:
            if each.id in given.decisions and is_due(each):
                raise too_late(each)
        raise ConflictError("These calls have just been decided by someone else, so this decision was not stored.")
    return _ticket(engine, ids, given, stored, is_repeat=stored.run_id != row.run_id)


def _is_used_up(setup: Setup, ids: Ids, given: RunInput, request_id: str) -> bool:
    rows = setup.store.read_runs(ids.stored, name=name_of(request_id))
    if not rows or not rows[0].has_ended:
        return False
    unclaimed = setup.store.list_waits(None, ids.stored, None, None, None)
    return any(wait.key in given.decisions for wait in unclaimed)


def _check_keys(history: ConversationState, given: RunInput) -> None:
    """A webhook may be quicker than the tool that asked for it, so the key of a call that still runs will do."""
    unknown = given.decisions.keys() - {each.key for each in history.waiting_calls()}
    if unknown:
        running = set(history.keys_of_running_calls())
        is_for_a_wait = {key for key, each in given.decisions.items() if each.resolved or not each.approved}
        unknown -= running & is_for_a_wait
    if unknown:
        raise not_pending(unknown)
    given.check_bare_texts(history)


def _check_that_it_can_go_on(
    setup: Setup, history: ConversationState, resume: Resume, given: RunInput, kw: Mapping[str, Any]
) -> None:
    """Now, so that the person hears of a mistake, and not the worker."""
    deps = resume.deps if given.deps is None else given.deps
    kw = {**resume.kw, **kw}
    resume.check_given_again(kw)
    if history.sent_with is not None:
        check_given_again(history.sent_with, deps, given.options or history.sent_with.options)
    if any(decision.arguments is not None for decision in given.decisions.values()):  # that takes the tools
        run = RunContext(deps=setup.deps_from(deps), session_id=history.stored_id)
        check_edits(history, given.decisions, setup.new_agent(kw)._settings.tools, run)


def retry(engine: Engine, ids: Ids, request_id: str) -> StoredTicket:
    store, loader = engine.setup.store, Loader(engine.setup, ids)
    rows = store.read_runs(ids.stored, ended=True)
    asked = next((row for row in rows if row.name == name_of(request_id)), None)
    if asked is None:
        raise ConflictError(
            f"Conversation {ids.shown!r} has no stored run with the request_id {request_id!r}. "
            "For a run of open or stream, send the message again."
        )
    if asked.state != "failed":
        raise ConflictError(f"Only a failed run can be retried, and that of request_id {request_id!r} has not failed.")
    leader, *joined = sorted(
        (row for row in rows if row.run_id == asked.run_id and row.state == "failed"),
        key=lambda row: row.lane == "joined",
    )
    body = runs.body_of(loader.texts, leader)
    if body is None:
        raise ConflictError(f"The message of request_id {request_id!r} is no longer stored. Send it again.")
    history = loader.load()
    waiting = {each.key for each in history.waiting_calls()}
    claim = Claim(keys=list(waiting & body.decisions.keys()), may_be_late=True)
    names = [row.name for row in (leader, *joined)]
    if _has_moved_on(loader, history, leader, body, rows) or not store.reopen(ids.stored, names, claim):
        raise ConflictError(
            f"Conversation {ids.shown!r} has moved on since the run of request_id {request_id!r} failed, so it was not "
            "retried. Check what it had done, and send a new message."
        )
    engine.wake(ids.stored)
    return StoredTicket(engine, ids, request_id)


def _has_moved_on(
    loader: Loader, history: ConversationState, failed: RunRow, body: runs.Body, rows: Sequence[RunRow]
) -> bool:
    request_id = runs.note_of(loader.texts, failed).request_id
    loader.recall(history, request_id)
    if history.request(request_id):
        return request_id not in history.unanswered
    # It failed before its first step was saved.
    if body.message is None:
        return not body.decisions.keys() <= {each.key for each in history.waiting_calls()}
    has_later_run = any(row.started is not None and row.sent > failed.sent for row in rows)
    return has_later_run or history.pause is not None


def cancel_waits(engine: Engine, stored_id: str) -> bool:
    """Send a run that aborts the calls that wait. False if there are none, or if an answer has just come."""
    setup = engine.setup
    waits = setup.store.list_waits(None, stored_id, None, None, None)
    if not waits:
        return False
    given = RunInput(None, request_id=f"abort-{os.urandom(12).hex()}")
    # It holds no text, and without a codec any worker can read it. The admin cannot know which codec that one has.
    texts = Texts(setup.store, None, stored_id)
    row = runs.queued(texts, stored_id, waits[0].sessions_name, given, "decision", None, {}, cancels=True)
    claim = Claim(keys=[wait.key for wait in waits], may_be_late=True)
    return setup.store.add_run(stored_id, row, texts.new_parts, None, claim) is not None


def _ticket(engine: Engine, ids: Ids, given: RunInput, stored: RunRow, *, is_repeat: bool) -> StoredTicket:
    if is_repeat and runs.note_of(engine.setup.texts(ids.stored), stored).fingerprint != given.fingerprint:
        raise ConflictError(f"request_id {given.request_id!r} was used for something else. Give each its own id.")
    if stored.is_open:
        engine.wake(ids.stored)
    return StoredTicket(engine, ids, given.request_id or "", is_repeat=is_repeat)
