"""A message or a decision that waits in a store for a worker, and its stored form.

A job has two JSON texts. The *body* is what was sent, and is emptied once the conversation's records hold it. The
*note* is small and stays: it recognises a repeat, counts takeovers, and says how the job ended.
"""

from collections.abc import Mapping
from typing import Any

from attrs import define, evolve, frozen

from .._base.jsonable import from_json, to_compact_json, to_json
from .._run.inputs import RunInput
from ..approvals import Decision
from ..history import converter, dump_messages, load_messages
from ..messages import UserMessage, sealed
from ._loading import name_of
from ._records import to_stored_json
from .extended import StoredJob

# In the order in which they run, with the number of jobs that may wait in each.
SLOTS = {"decision": 1, "input": 16, "follow-up": 32}


@define
class Note:
    request_id: str
    fingerprint: str
    kw: dict[str, Any]
    run_id: str = ""
    takeovers: int = 0  # since `progress` last went up
    progress: int = 0
    error: Any = None  # what a job that is done failed with, as `_event_codec` writes it
    is_typed: bool = False  # whether its response has an `output`


@frozen
class Body:
    message: UserMessage | None
    decisions: dict[str, Decision]
    deps: Any
    options: dict[str, Any]
    timeout: float | None


def checked_json(value: Any, what: str) -> Any:
    """Raise unless `value` comes back from a store as it is."""
    try:
        if (copy := from_json(to_compact_json(value))) == value:
            return copy
    except (TypeError, ValueError):
        pass
    raise TypeError(
        f"{what} is stored until a worker takes it up, so it must be a JSON value: None, a boolean, a number, a "
        f"string, or a list or dict of those. This {type(value).__name__} is not. Pass an id, and load the object in "
        "the factory or in Sessions(load_deps=...)."
    )


def new_job(given: RunInput, lane: str, timeout: float | None, kw: Mapping[str, Any]) -> StoredJob:
    if isinstance(kw.get("output_type"), type):
        raise TypeError("A stored run takes its output_type from the agent: give it to YiemAgent, in the factory.")
    request_id = given.request_id or ""
    note = Note(request_id, given.fingerprint, {name: checked_json(each, f"{name}=") for name, each in kw.items()})
    body = {
        "message": dump_messages([given.message])[0] if given.message else None,
        "decisions": {key: converter.unstructure(each) for key, each in given.decisions.items()},
        "deps": checked_json(given.deps, "deps"),
        "options": checked_json(given.options, "options"),
        "timeout": timeout,
    }
    return StoredJob(name_of(request_id), lane, to_stored_json(body), to_stored_json(converter.unstructure(note)))


def note_of(job: StoredJob) -> Note:
    return Note(**from_json(job.note))


def with_note(job: StoredJob, state: str, **changes: Any) -> StoredJob:
    return evolve(job, state=state, note=to_stored_json(converter.unstructure(evolve(note_of(job), **changes))))


def body_of(job: StoredJob) -> Body:
    data = from_json(job.body)
    message: Any = sealed(load_messages([data["message"]])[0]) if data["message"] else None
    decisions = {key: converter.structure(each, Decision) for key, each in data["decisions"].items()}
    return Body(message, decisions, data["deps"], data["options"], data["timeout"])


def in_order(jobs: list[StoredJob]) -> list[StoredJob]:
    """Jobs that are not done, in the order in which they are to run. A store gives them oldest first."""

    def rank(job: StoredJob) -> int:
        if job.state != "running":
            return list(SLOTS).index(job.lane)
        return -2 if note_of(job).run_id else -1  # the job that began the run may be newer than one that joined it

    return sorted(jobs, key=rank)


def can_join(job: StoredJob, active: StoredJob) -> bool:
    """Compared as JSON text, because to Python `1` and `True` are equal, and as `deps` they may be two users."""

    def sender(each: StoredJob) -> str:
        body = from_json(each.body)
        return to_json([body["deps"], body["options"], note_of(each).kw], sort_keys=True)

    return not job.is_aborted and sender(job) == sender(active)
