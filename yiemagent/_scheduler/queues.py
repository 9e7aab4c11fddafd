"""An agent's three bounded queues, and the jobs that wait on them."""

import contextvars
from contextlib import AbstractContextManager
from typing import Any, Literal

from attrs import define

from .._base.threads import Queue
from .._run.inputs import RunInput
from .._run.state import Outcome

Lane = Literal["input", "follow-up", "output"]

SLOTS: dict[Lane, int] = {"input": 16, "follow-up": 32, "output": 16}
_SAME_IF_EQUAL = (str, int, float, bytes)


@define(eq=False, repr=False)
class Job:
    """One message, from when it is sent until its outcome is taken."""

    given: RunInput
    streaming: bool = False
    # For a job that runs on the agent's thread: its sender's context variables, and what `thread_scope()` returned.
    context: contextvars.Context | None = None
    scope: AbstractContextManager[Any] | None = None
    is_accepted: bool = False
    is_awaited: bool = False  # someone waits for this very job, so its outcome does not go on the output queue
    outcome: Outcome | None = None

    def can_join(self, active: "Job") -> bool:
        """Whether this prompt may enter that job's run. It must be sure to come from the same user."""
        mine, theirs, given = self.context, active.context, self.given
        if mine is None or theirs is None or given.output or given.options or given.request_id or active.given.output:
            return False
        same_context = len(mine) == len(theirs) and all(v in theirs and _same(mine[v], theirs[v]) for v in mine)
        return same_context and _same(given.deps, active.given.deps)


def _same(one: object, other: object) -> bool:
    """Equal is not enough: two users' empty carts are equal."""
    return one is other or (type(one) is type(other) and type(one) in _SAME_IF_EQUAL and one == other)


class Queues:
    """Nothing here blocks. The scheduler does the waiting, under its own lock, as it watches all three at once."""

    def __init__(self) -> None:
        # A queue exists only while it holds something: three empty ones would be most of an idle agent's memory.
        self._lanes: dict[Lane, Queue[Job]] = {}
        # Outcomes that came while the output queue was full. Dropping one would break the promise of an outcome.
        self._overflow: list[Job] = []
        # Resumes and repeats. They take no slot, as the queues may be full of messages that wait for them.
        self._ahead: list[Job] = []

    def jobs(self, lane: Lane) -> list[Job]:
        queued = list(self._lanes[lane].queue) if lane in self._lanes else []
        return queued + self._overflow if lane == "output" else queued

    def waiting(self) -> list[Job]:
        """The jobs that have yet to run, in the order in which they will."""
        return self._ahead + self.jobs("input") + self.jobs("follow-up")

    def is_full(self, lane: Lane) -> bool:
        return len(self.jobs(lane)) >= SLOTS[lane]

    def has_room(self, job: Job, lane: Lane, running: list[Job]) -> bool:
        """A message also needs a place for its outcome, unless its caller takes that directly."""
        held = sum(len(self.jobs(each)) for each in SLOTS) + sum(not each.is_awaited for each in running)
        return not self.is_full(lane) and (job.is_awaited or held < sum(SLOTS.values()))

    def why_no_room(self, lane: Lane) -> str:
        full = "The agent's queues are full"
        if self.is_full(lane):
            full = f"The {lane} queue is full ({SLOTS[lane]} messages)"
        if self.is_full("output"):
            untaken = len(self.jobs("output"))
            return f"{full}: {untaken} responses on the output queue are not taken. Call take_response."
        return f"{full}: the active run has not finished. Send more slowly, give a longer timeout, or use more agents."

    def put(self, job: Job, lane: Lane) -> None:
        if lane == "output" and (self._overflow or self.is_full(lane)):
            self._overflow.append(job)
            return
        if lane not in self._lanes:
            self._lanes[lane] = Queue(SLOTS[lane])
        self._lanes[lane].put_nowait(job)

    def put_ahead(self, job: Job) -> None:
        self._ahead.append(job)

    def remove(self, job: Job) -> None:
        """Take it off whichever queue it is on, if any."""
        for holder in (self._ahead, self._overflow, *(each.queue for each in self._lanes.values())):
            if job in holder:
                holder.remove(job)
        self._lanes = {lane: each for lane, each in self._lanes.items() if each.queue}
