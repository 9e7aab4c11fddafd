"""All that is stored of one conversation, for a user who asks for their data."""

from typing import Any

from .._base.jsonable import from_json, to_jsonable
from .._run.conversation import ConversationState
from ..history import dump_messages
from ._backend import Backend
from ._ids import split
from ._jobs import note_of
from ._records import record_data, replay


def export(backend: Backend, ids: tuple[str, str]) -> dict[str, Any]:
    """Derived values and events are left out, as they only repeat what is here."""
    store = backend.require("export")
    jobs = store.read_jobs(ids[0], done=True)  # first, so that a message which begins meanwhile is in both, not neither
    records = store.read(ids[0])
    state = replay(ConversationState(ids[1]), records, whole=True)
    sent = [
        {"request_id": note.request_id, "state": job.state, "kw": note.kw, **from_json(job.body or "{}")}
        for job, note in zip(jobs, map(note_of, jobs), strict=True)
    ]
    return {
        "id": ids[1],
        "owner": split(ids[0])[0],
        "messages": dump_messages(state.messages),
        "usage": to_jsonable(state.usage),
        "cost": state.cost,
        "records": [record_data(record) for record in records],
        "jobs": sent,
    }
