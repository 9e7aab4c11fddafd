"""The second protocol of a store, which is optional, and the values that pass through it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from attrs import frozen

from .store import Store


@frozen
class Loaded:
    """What a store returns to open a conversation with.

    - `snapshot` is the derived value named `"snapshot"`, or None if there is none.
    - `records` are in order. With a snapshot they begin at the last record that it covers, so one that covers 10 comes
      with the records from index 9 on. Without a snapshot they are all the records.
    """

    snapshot: str | None
    records: list[str]


@frozen
class Derived:
    """Values that were worked out from a conversation's first records, for a store to keep.

    - `values` maps each one's name to its text.
    - `records_covered` is how many records they were worked out from. Keep it with each value.
    - `last_record` is the text of the last of those records.
    - `needs_snapshot` is true if they build on the values that were saved before.
    """

    values: Mapping[str, str]
    records_covered: int
    last_record: str
    needs_snapshot: bool


@frozen
class Listed:
    """One conversation on a page of a store's list.

    - `session_id` is its id in the store.
    - `updated` is when it was created, or last had `append` or `add_job` called for it, in seconds since 1970.
    - `pending` is what the last `append` said, or false if there was none.
    - `record_count` is how many records it has.
    - `has_jobs` says whether it has any job, even one that is done.
    - `info` is the derived value named `"info"` if that covers all the records, and otherwise None.
    """

    session_id: str
    updated: float
    pending: bool
    record_count: int
    has_jobs: bool
    info: str | None


@frozen
class Status:
    """A conversation as a store's `poll` sees it at one moment.

    - `holder` is whoever acquired it last, even if that lease has run out. It is None after a release.
    - `is_held` says whether that holder's lease still runs.
    - `abort_requested` says whether `take_abort` would find a request.
    - `has_work` says whether a job is running, or can start.
    - `last_event` is the number of its newest batch of events, or 0 if it has none.
    - `now` is the database's time, in seconds since 1970. Give it also for a conversation that does not exist.
    """

    holder: str | None = None
    is_held: bool = False
    abort_requested: bool = False
    has_work: bool = False
    last_event: int = 0
    now: float = 0.0


@frozen
class StoredJob:
    """A message or a decision that was accepted for a stored run, as a store keeps it.

    - `name` stands for its request id, and is unique in its conversation.
    - `lane` is the queue that it waits in: `"decision"`, `"input"` or `"follow-up"`.
    - `body` and `note` are texts that the store need not understand. `body` may be empty.
    - `state` is `"waiting"`, then `"running"`, and then `"done"`. A job may skip the second.
    - `is_aborted` is false until `abort_job` sets it. Nothing else changes it.
    - `after_event` is set by `add_job`, to what `last_ended_event` returns at that moment.
    """

    name: str
    lane: str
    body: str
    note: str
    state: str = "waiting"
    is_aborted: bool = False
    after_event: int = 0


class ExtendedStore(Store, Protocol):
    """What a store needs, beyond `Store`, for fast loading, lists and stored runs. It must have all of these methods.

    Beside a conversation's records and its lease, such a store keeps three things:

    - *Derived values* are texts, by name, that save replaying the records. The store may drop them at any time, but
      only all of a conversation's at once.
    - *Jobs* are the messages and decisions of stored runs, each a `StoredJob`. A waiting job *can start* if it is a
      decision, or if the conversation is not pending, which is what the last `append` said. A conversation *has work*
      while a job is running or can start.
    - *Batches of events* are texts, each under a number. The numbers rise, have gaps, and need 64 bits.

    These rules hold for every method:

    - It is atomic, safe among threads and processes, and safe to repeat. It sees all writes that have returned.
    - It raises `StoreError` if it cannot reach the database, and never waits for a lease.
    - It takes a conversation that does not exist as an empty one. `acquire` and `add_job` create it.
    - Texts are ASCII, may be megabytes long, and must come back unchanged. Times are on the database's clock.
    - A write that is not called durable may be lost in a power cut, but only with all that was written after it.

    Three methods of `Store` have more to do. `delete` and `expire` also remove a conversation's derived values, jobs
    and events. `expire` leaves a conversation that has work, and goes by the `updated` of `Listed`. `release` may
    forget a conversation only if it has neither records nor jobs.

    This protocol will not change. A later release puts any new method in a further protocol, which is optional too. The
    values may gain fields, with defaults, so build them by keyword and read them by name.
    """

    def why_not_extended(self) -> str | None:
        """None if the other methods here can be used. Otherwise a sentence that tells the user why not.

        It is called before nearly every use of the store, so answer from memory.
        """

    # Loading

    def load(self, session_id: str) -> Loaded:
        """The snapshot and the records that go with it, as they were at one moment."""

    def acquire_and_load(self, session_id: str, holder: str, lease: float) -> Loaded | None:
        """Do `acquire`, and then `load`. None if the conversation could not be taken."""

    def read_last(self, session_id: str, count: int) -> tuple[int, list[str]]:
        """Up to `count` of the last records, as the index of the first and a list in order. With none, `(0, [])`."""

    def read_derived(self, session_id: str, names: Collection[str]) -> dict[str, str]:
        """The derived values with these names, by name. Those that are not there are left out."""

    def save_and_release(self, session_id: str, holder: str, derived: Derived | None) -> bool:
        """Save any derived values, and do `release`. Returns whether the conversation has work after that.

        Save them whether or not `holder` holds the conversation, but none of them in these two cases:

        - The record at index `records_covered - 1` is missing, or is not `last_record`.
        - `needs_snapshot` is true, and the conversation has no value named `"snapshot"`.

        Each replaces the value of its name, unless that one covers more records. Values with other names stay.
        """

    # Many conversations at once

    def list_page(self, prefix: str | None, limit: int, before: tuple[float, str] | None) -> list[Listed]:
        """The first `limit` conversations, in descending order of `(updated, session_id)`.

        With `before`, only those whose pair is less than that one. With `prefix`, only those whose id starts with it. A
        prefix always has one slash, at its end, so an index on that part of the id finds them.
        """

    def expire_prefix(self, prefix: str | None, older_than: float) -> int:
        """Do `expire` among the ids that start with `prefix`, or with None among all. `older_than` may be infinite.

        It may remove them a few at a time, as long as each conversation goes whole.
        """

    def renew_all(self, holders: Mapping[str, str], lease: float) -> set[str]:
        """Do `renew` for each session id and its holder. Returns the holders for which that succeeded."""

    def poll(self, session_ids: Collection[str]) -> dict[str, Status]:
        """The status of each of these ids, also of one that does not exist.

        A process calls this about 12 times a second for all that it holds or watches, so make it one query.
        """

    # Stored runs

    def add_job(self, session_id: str, job: StoredJob, slots: int, record_count: int | None) -> StoredJob | None:
        """Durably add a waiting job, whoever holds the conversation. Returns it as stored, or None if it is refused.

        If the conversation has a job of that name, in any state, add nothing and return that one. Otherwise refuse:

        - a message, if `slots` jobs of its lane are waiting. `record_count` is then None.
        - a decision, if another decision is not yet done, or if there are not exactly `record_count` records.
        """

    def read_jobs(self, session_id: str, *, name: str | None = None, done: bool = False) -> list[StoredJob]:
        """The jobs that are not done, in the order in which they were added.

        With `done`, those that are done come too, anywhere in the list. With `name`, the list has only that job,
        whatever its state, or is empty.
        """

    def write_run(
        self, session_id: str, holder: str, events: Sequence[tuple[int, str]], jobs: Sequence[StoredJob]
    ) -> bool:
        """Add batches of events, and update jobs. False, with nothing written, if `holder` is not the holder.

        Each of `events` is a number and a text. Skip one whose number is there already. For each of `jobs`, set the
        `state`, `note` and `body` of the stored job with its name, and no other field.

        If one of `jobs` is done, this write ends a run, and must be durable. All the conversation's batches so far,
        these included, then count as *ended*. Keep an ended batch for at least five minutes, and any other for as long
        as the conversation.
        """

    def read_events(self, session_id: str, start: int) -> list[tuple[int, str]]:
        """The batches numbered `start` or more, as numbers and texts, in order. It may stop at any after the first."""

    def last_ended_event(self, session_id: str) -> int:
        """The highest number of an ended batch that is still kept, or 0 if there is none."""

    def abort_job(self, session_id: str, *, every: bool = False) -> bool:
        """Do `request_abort`, and set `is_aborted` on the running jobs. False if there was no lease and no job to mark.

        If no job is running and no lease runs, mark the job that is next. Of those that can start, that is a decision,
        or else the oldest in the lane `"input"`, or else the oldest follow-up.

        With `every`, mark all the jobs that are not done.
        """

    def ids_with_work(self) -> list[str]:
        """The conversations that have work and no lease that still runs, in any order.

        `Sessions.recover` calls this, so it is also a good time to remove old batches of events.
        """
