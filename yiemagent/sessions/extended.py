"""The second protocol of a store, which is optional. It adds fast loading, listing, and runs that outlive a request.

As in `Store`, each method is atomic, safe among threads and safe to repeat, and raises `StoreError` if it cannot reach
the database. What it is given to keep is ASCII text that it need not understand. Times are on the database's clock.
Removing a conversation, by any method of either protocol, removes all that is kept for it here.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from .store import Store


class Loaded(NamedTuple):
    snapshot: str | None  # the derived value named "snapshot"
    records: list[str]  # from the last one that the snapshot covers, or else all


class Derived(NamedTuple):
    """Values, by name, that were worked out from a conversation's first records."""

    values: Mapping[str, str]
    records_covered: int
    last_record: str  # the last of those records: if the store has another in its place, the values are not saved
    needs_snapshot: bool  # they build on the values that were saved before, and are not saved if those are gone


class Listed(NamedTuple):
    session_id: str
    updated: float  # seconds since 1970
    pending: bool
    record_count: int
    has_jobs: bool
    info: str | None  # the derived value named "info", if it covers all the records


class Status(NamedTuple):
    holder: str | None = None  # the last holder that did not release it
    is_held: bool = False  # whether that holder's lease still runs
    abort_requested: bool = False
    has_work: bool = False  # whether a job is running, or can start
    last_event: int = 0
    now: float = 0.0


class StoredJob(NamedTuple):
    """A message or a decision that was accepted for a stored run."""

    name: str  # stands for its request id
    lane: str  # "decision", "input" or "follow-up". While calls wait for approval, only a decision can start.
    body: str
    note: str
    state: str = "waiting"  # then "running", and then "done"
    is_aborted: bool = False
    after_event: int = 0  # set by the store: `last_ended_event` when the job was added


class ExtendedStore(Store, Protocol):
    def why_not_extended(self) -> str | None:
        """None if the other methods here can be used. Otherwise the reason, such as tables that could not be added."""

    # Loading

    def load(self, session_id: str) -> Loaded:
        """The snapshot and the records after it, as they were at one moment."""

    def acquire_and_load(self, session_id: str, holder: str, lease: float) -> Loaded | None:
        """`acquire`, and then `load`. None if the conversation could not be taken."""

    def read_last(self, session_id: str, count: int) -> tuple[int, list[str]]:
        """The number of the first of the last `count` records, and those records in order."""

    def read_derived(self, session_id: str, names: Collection[str]) -> dict[str, str]:
        """Those of the named values that are there."""

    def save_and_release(self, session_id: str, holder: str, derived: Derived | None) -> bool:
        """Save values that are no older than those which they replace, and `release`. Then return `has_work`."""

    # Many conversations at once

    def list_page(self, prefix: str | None, limit: int, before: tuple[float, str] | None) -> list[Listed]:
        """In descending order of `(updated, session_id)`. `prefix` is an id up to and with its first slash."""

    def expire_prefix(self, prefix: str | None, older_than: float) -> int:
        """`expire`, among the ids with this prefix. Both leave a conversation that has work."""

    def renew_all(self, holders: Mapping[str, str], lease: float) -> set[str]:
        """`renew` for each session id and its holder. Returns the holders that still hold theirs."""

    def poll(self, session_ids: Collection[str]) -> dict[str, Status]:
        """The status of each, also of one that does not exist."""

    # Stored runs

    def add_job(self, session_id: str, job: StoredJob, slots: int, record_count: int | None) -> StoredJob | None:
        """Durably add a job, unless one has its name, and return the one that has. None if it was refused.

        It is refused if `slots` jobs of its lane are waiting. A decision is also refused if another is not yet done, or
        if the conversation does not have exactly `record_count` records.
        """

    def read_jobs(self, session_id: str, *, name: str | None = None, done: bool = False) -> list[StoredJob]:
        """The job with that name, or else all that are not done, oldest first. With `done`, those that are, too."""

    def write_run(
        self, session_id: str, holder: str, events: Sequence[tuple[int, str]], jobs: Sequence[StoredJob]
    ) -> bool:
        """Add batches of events, each under its last event's number, and set each job's state, note and body.

        False, with nothing written, if `holder` does not hold the conversation. A job that is now done ends the run:
        that write is durable, and the conversation's events so far may be removed five minutes later.
        """

    def read_events(self, session_id: str, start: int) -> list[tuple[int, str]]:
        """The batches numbered `start` or more, in order. It may stop after some hundred."""

    def last_ended_event(self, session_id: str) -> int:
        """The number of the last event of any run that has ended, or 0."""

    def abort_job(self, session_id: str, *, every: bool = False) -> bool:
        """`request_abort`, and mark the running jobs as aborted. False if that reached nothing.

        If no job is running and nobody holds the conversation, it marks the job that is next to start.

        With `every`, mark all the jobs that are not done.
        """

    def ids_with_work(self) -> list[str]:
        """The conversations that have work and no holder."""
