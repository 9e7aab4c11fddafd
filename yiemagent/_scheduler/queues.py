"""An agent's three bounded queues, and the jobs that wait on them."""

import contextvars
import queue
from contextlib import AbstractContextManager
from typing import Any, Literal

from .._run.inputs import RunInput
from ..errors import AgentError
from ..results import Response

Lane = Literal["input", "follow-up", "output"]

SLOTS: dict[Lane, int] = {"input": 16, "follow-up": 32, "output": 16}
_SAME_IF_EQUAL = (str, int, float, bytes)


class Job:
    """An accepted order, until it has its outcome. With no `context`, it runs on its caller's thread."""

    def __init__(self, order: RunInput, *, streaming: bool = False) -> None:
        self.order = order
        self.streaming = streaming
        self.context: contextvars.Context | None = None
        self.scope: AbstractContextManager[Any] | None = None
        self.outcome: Response | AgentError | None = None
        # Someone has waited for it, so it never goes on the output queue.
        self.claimed = False

    def can_join(self, other: "Job") -> bool:
        mine, theirs, order = self.context, other.context, self.order
        if mine is None or theirs is None or order.output or order.options or order.request_id or other.order.output:
            return False
        same_context = len(mine) == len(theirs) and all(v in theirs and _same(mine[v], theirs[v]) for v in mine)
        return same_context and _same(order.deps, other.order.deps)


def _same(one: object, other: object) -> bool:
    """Equal is not enough: two users' empty carts are equal."""
    return one is other or (type(one) is type(other) and type(one) in _SAME_IF_EQUAL and one == other)


class Queues:
    """Nothing here blocks or locks: the dispatcher does both, as it waits for more than one queue at a time."""

    def __init__(self) -> None:
        # A queue exists only while it holds something: three empty ones would be most of an idle agent's memory.
        self._lanes: dict[Lane, queue.Queue[Job]] = {}
        self._past_output: list[Job] = []  # outcomes that came while the output queue was full
        self._ahead: list[Job] = []  # they take no slot: the queues may be full of what waits for them

    def jobs(self, lane: Lane) -> list[Job]:
        return list(self._lanes[lane].queue) if lane in self._lanes else []

    def waiting(self) -> list[Job]:
        """In the order in which they are to run."""
        return self._ahead + self.jobs("input") + self.jobs("follow-up")

    def full(self, lane: Lane) -> bool:
        return lane in self._lanes and self._lanes[lane].full()

    def has_room(self, job: Job, lane: Lane, running: list[Job]) -> bool:
        """A message also needs a place for its outcome, unless its caller takes that directly."""
        held = sum(each.qsize() for each in self._lanes.values()) + len(self._past_output)
        held += sum(not each.claimed for each in running)
        return not self.full(lane) and (job.claimed or held < sum(SLOTS.values()))

    def why_no_room(self, lane: Lane) -> str:
        full = (
            f"The {lane} queue is full ({SLOTS[lane]} messages)" if self.full(lane) else "The agent's queues are full"
        )
        if self.full("output"):
            untaken = SLOTS["output"] + len(self._past_output)
            return f"{full}: {untaken} responses on the output queue are not taken. Call take_response."
        return f"{full}: the active run has not finished. Send more slowly, give a longer timeout, or use more agents."

    def put(self, job: Job, lane: Lane) -> None:
        if lane not in self._lanes:
            self._lanes[lane] = queue.Queue(SLOTS[lane])
        if lane == "output" and self.full(lane):
            self._past_output.append(job)
        else:
            self._lanes[lane].put_nowait(job)

    def put_ahead(self, job: Job) -> None:
        self._ahead.append(job)

    def remove(self, job: Job) -> bool:
        """False if it was on no queue."""
        for lane, holder in self._lanes.items():
            if job in holder.queue:
                holder.queue.remove(job)
                if lane == "output" and self._past_output:
                    holder.put_nowait(self._past_output.pop(0))
                if holder.empty():
                    del self._lanes[lane]
                return True
        for others in (self._ahead, self._past_output):
            if job in others:
                others.remove(job)
                return True
        return False
