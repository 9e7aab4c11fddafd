"""Accepting a message or a decision for a stored run. No lease is taken: the store itself settles any race."""

from collections.abc import Mapping
from typing import Any

from .._run.conversation import ConversationState
from .._run.decisions import check_edit
from .._run.inputs import RunInput
from ..agent import scheduler_of
from ..errors import AgentBusyError, ConflictError
from ..run import RunContext
from ._jobs import SLOTS, new_job, note_of
from ._loading import Loader
from ._watching import StoredTicket
from ._worker import Worker
from .extended import StoredJob


def send(
    worker: Worker, ids: tuple[str, str], given: RunInput, lane: str, timeout: float | None, kw: Mapping[str, Any]
) -> StoredTicket:
    job = new_job(given, lane, timeout, kw)
    stored = worker.setup.backend.require("A stored run").add_job(ids[0], job, SLOTS[lane], None)
    if stored is None:
        worker.wake_again(ids[0])  # in case the queue is full because nobody is working on it
        raise AgentBusyError(
            f"The {lane} queue of conversation {ids[1]!r} is full ({SLOTS[lane]} messages), so this one was not "
            "stored. Send it again when some have been answered."
        )
    return _ticket(worker, ids, given, stored)


def send_decision(
    worker: Worker, ids: tuple[str, str], given: RunInput, timeout: float | None, kw: Mapping[str, Any]
) -> StoredTicket:
    store, job = worker.setup.backend.require("A stored run"), new_job(given, "decision", timeout, kw)
    history = Loader(worker.setup.backend, *ids).load()
    stored = next(iter(store.read_jobs(ids[0], name=job.name)), None)  # after the load, so a repeat never looks stale
    if stored is None:
        if history.pause is None:
            raise ConflictError("No call is pending, so perhaps these were already decided.")
        given.check_decisions(history)
        _check_edits(worker, history, given, kw)
        stored = store.add_job(ids[0], job, SLOTS["decision"], history.step_count)
    if stored is None:
        raise ConflictError("These calls have just been decided by someone else, so this decision was not stored.")
    return _ticket(worker, ids, given, stored)


def _check_edits(worker: Worker, history: ConversationState, given: RunInput, kw: Mapping[str, Any]) -> None:
    """Now, so that the person hears of a mistake, and not the worker. That takes the tools, and so an agent."""
    if all(decision.arguments is None for decision in given.decisions.values()):
        return
    run = RunContext(deps=worker.setup.deps_from(given.deps), session_id=history.stored_id)
    tools = scheduler_of(worker.setup.factory(**kw)).settings.tools(run)
    for pending in history.pending:
        if pending.tool_call.name in tools:  # otherwise `prepare_context` offers it, and the run will check
            check_edit(pending.tool_call, given.decisions[pending.id], tools, run)


def _ticket(worker: Worker, ids: tuple[str, str], given: RunInput, stored: StoredJob) -> StoredTicket:
    note = note_of(stored)
    if note.fingerprint != given.fingerprint:
        raise ConflictError(f"request_id {given.request_id!r} was used for something else. Give each its own id.")
    if stored.state != "done":
        worker.wake(ids[0])
    return StoredTicket(worker, ids, note.request_id)
