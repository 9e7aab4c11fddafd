"""Lists of conversations, as for a chat's sidebar."""

from collections.abc import Iterator
from datetime import UTC, datetime

from attrs import field, frozen

from .._base.logs import log
from ..models import LLMUsage
from ._backend import Backend
from ._ids import split
from ._loading import Info, Loader, unseal
from ._records import UnreadableError
from .extended import ExtendedStore, Listed

Position = tuple[float, str]


@frozen
class SessionInfo:
    """One conversation, as `Sessions.list` gives it.

    - `id` opens it on the same `Sessions` that listed it.
    - `owner` is what was given to `Sessions.of`, as a string, or None if it has no owner.
    - `updated` is when it last changed, in UTC.
    - `preview` is the first 100 characters of its first message.
    - `pending` says whether a call waits for a decision.
    - `usage` and `cost` are the totals of its runs.
    """

    id: str
    owner: str | None
    updated: datetime
    preview: str
    pending: bool
    usage: LLMUsage
    cost: float | None
    # Its exact place in the store's order, which `updated` has rounded.
    _position: Position | None = field(default=None, repr=False, eq=False, kw_only=True, alias="_position")


def position_of(info: SessionInfo, prefix: str | None) -> Position:
    if not isinstance(info, SessionInfo):
        raise TypeError(f"before is the last SessionInfo of the page before, not {type(info).__name__}")
    return info._position or (info.updated.timestamp(), (prefix or "") + info.id)


def all_rows(store: ExtendedStore, prefix: str | None, page: int, before: Position | None) -> Iterator[Listed]:
    while True:
        rows = store.list_page(prefix, page, before)
        yield from rows
        if len(rows) < page:
            return
        before = rows[-1].updated, rows[-1].session_id


def describe_row(backend: Backend, row: Listed, prefix: str | None) -> SessionInfo:
    info = unseal(row.info, Info) or (_rebuilt(backend, row.session_id) if row.record_count else Info())
    return SessionInfo(
        row.session_id.removeprefix(prefix or ""),
        split(row.session_id)[0],
        datetime.fromtimestamp(row.updated, UTC),
        info.preview,
        row.pending,
        info.usage,
        info.cost,
        _position=(row.updated, row.session_id),
    )


def _rebuilt(backend: Backend, stored_id: str) -> Info:
    """For a conversation that is in a run now, or whose last holder crashed or was of release 0.9."""
    loader = Loader(backend, stored_id, stored_id)
    try:
        state = loader.load()
    except UnreadableError as error:  # one unreadable conversation must not hide all the others
        log.error("Listed without its preview and usage: %s", error)
        return Info()
    backend.require("list").save_and_release(stored_id, "", loader.derive(state))  # as no holder, it only saves
    return Info(state.preview, state.usage, state.cost)
