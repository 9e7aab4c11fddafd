"""A conversation in memory.

Every change is a `Step`. A store keeps the steps, and loading applies them again, so there is no second path to get
wrong. There is one writer at a time: the active run, or a rewind while there is none. Readers on other threads need
no lock, because a step is applied to a copy of the state, which then replaces the old one in a single assignment. For
the same reason an interrupt cannot leave half a step behind.
"""

from copy import copy
from datetime import datetime
from typing import Any, Protocol

from attrs import define, evolve, field, frozen

from .._base.fork import Process
from ..limits import REMEMBERED_REQUESTS
from ..messages import AgentToolCall, Message, ToolResultMessage, calls_of, sealed
from ..models import NO_USAGE, LLMUsage, add_costs
from ..results import PendingCall, Response
from ..run import AbortSignal
from ..tools._lifecycle import MAY_HAVE_RUN, NOT_RUN
from .steps import Answer, Begin, Pause, Step, Summary
from .window import WindowFacts


class Journal(Protocol):
    """Where a stored conversation's steps go."""

    def save(self) -> None:
        """Store the conversation's `unsaved` steps. If this raises, the run fails and starts no further tool."""

    def run_begins(self, signal: AbortSignal) -> None:
        """A run is starting, and this is its signal."""


@frozen
class Request:
    """What is remembered of one `request_id`, so that a repeat can be recognised and answered."""

    fingerprint: str
    answer: Answer | None = None
    end: int = 0  # the position after its run's messages, which may since have been rewound or forgotten
    pending: tuple[PendingCall, ...] = ()


def response_of(answer: Answer, messages: tuple[Message, ...], pending: tuple[PendingCall, ...]) -> Response:
    return Response(
        answer.text,
        stop_reason=answer.stop_reason,
        usage=answer.usage,
        cost=answer.cost,
        messages=messages,
        run_id=answer.run_id,
        pending=pending,
    )


def error_result(call: AgentToolCall, text: str) -> ToolResultMessage:
    return sealed(ToolResultMessage(call.id, call.name, text, is_error=True))


@define(slots=False, eq=False)
class ConversationState:
    """What the steps so far add up to. `apply` replaces a field's value and never alters it, so copies can share."""

    session_id: str | None = None
    messages: tuple[Message, ...] = ()
    # Users' messages that the model has not answered yet. They enter `messages` in the same step as its reply, so a
    # run that fails before then leaves no trace. They are not stored.
    staged: tuple[Message, ...] = ()
    staged_in: Process | None = None
    step_count: int = 0
    forgotten: int = 0  # how many of the oldest messages have left memory
    usage: LLMUsage = NO_USAGE
    cost: float | None = None
    summary: Summary | None = None
    window: WindowFacts | None = None
    mends: tuple[str, ...] = ()
    output_type: str | None = None  # the name of the one that the last exchange asked for
    # The last reply's calls, until each has its result. The results then enter `messages` together, in order.
    open_calls: tuple[AgentToolCall, ...] = ()
    started: frozenset[str] = frozenset()
    results: dict[str, Message] = field(factory=dict)
    pause: Pause | None = None
    requests: dict[str, Request] = field(factory=dict)
    max_requests: int | None = REMEMBERED_REQUESTS
    # The ids of requests in the last exchange that have no answer yet. A repeat of one goes on from where it failed.
    unanswered: tuple[str, ...] = ()

    @property
    def length(self) -> int:
        """The position after the last message."""
        return self.forgotten + len(self.messages)

    @property
    def with_staged(self) -> tuple[Message, ...]:
        """The history as readers see it. A forked child leaves out what a run in its parent had staged."""
        return self.messages + self.staged if self.staged_in and self.staged_in.is_current else self.messages

    @property
    def unfinished_calls(self) -> list[AgentToolCall]:
        return [call for call in self.open_calls if call.id not in self.results]

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        if (pause := self.pause) is None:
            return ()
        calls = {call.id: call for call in self.open_calls}
        since = datetime.fromisoformat(pause.since) if pause.since else self.messages[-1].timestamp  # 0.9 kept none
        return tuple(
            PendingCall(key, self.session_id, calls[call_id], reason=pause.reasons.get(call_id, ""), since=since)
            for key, call_id in pause.pending.items()
            if call_id in calls
        )

    def since(self, position: int) -> tuple[Message, ...]:
        return self.messages[max(position - self.forgotten, 0) :]

    def interrupted_results(self) -> tuple[Message, ...]:
        """Results for the calls that an abort or a crash left open. Calls that wait for approval stay open."""
        calls = () if self.pause else self.unfinished_calls
        return tuple(error_result(call, MAY_HAVE_RUN if call.id in self.started else NOT_RUN) for call in calls)

    def first_response(self, request_id: str | None) -> Response | None:
        """The response again, if this request has had one."""
        request = self.requests.get(request_id or "")
        if request is None or request.answer is None:
            return None
        first, end = (max(position - self.forgotten, 0) for position in (request.answer.first, request.end))
        response = response_of(request.answer, self.messages[first:end], request.pending)
        response.replayed = True
        return response

    def apply(self, step: Step) -> None:
        if step.rewind_to is not None:
            self._rewind(step.rewind_to)
        if step.begin is not None:
            self._begin(step.begin)
        if step.messages:
            self._open_batch(calls_of(step.messages[-1]))
            self.messages, self.staged = self.messages + step.messages, ()
        if step.started is not None:
            self.started, self.pause = self.started | {step.started}, None
        if step.results:
            self._add_results(step.results)
        self.pause = step.pause or self.pause
        if step.answer is not None:
            self._answer(step.answer)
        if step.forget_to is not None and step.forget_to > self.forgotten:
            self.messages, self.forgotten = self.since(step.forget_to), step.forget_to
        self.summary = step.summary or self.summary
        self.window = step.window or self.window
        self.mends = self.mends if step.mends is None else step.mends
        self.usage += step.usage
        self.cost = add_costs(self.cost, step.cost)
        self.step_count += 1

    def _open_batch(self, calls: tuple[AgentToolCall, ...]) -> None:
        self.open_calls, self.started, self.results, self.pause = calls, frozenset(), {}, None

    def _add_results(self, results: tuple[Message, ...]) -> None:
        self.pause = None
        self.results = self.results | {each.tool_call_id: each for each in results if each.role == "tool"}
        if len(self.results) >= len(self.open_calls):
            self.messages += tuple(self.results[call.id] for call in self.open_calls)
            self._open_batch(())

    def _begin(self, begin: Begin) -> None:
        if not begin.resumed:
            self.unanswered, self.output_type = (), None
        self.output_type = begin.output_type or self.output_type
        if begin.request_id is not None and begin.request_id not in self.unanswered:
            self.unanswered += (begin.request_id,)
            self.requests = self.requests | {begin.request_id: Request(begin.fingerprint)}
            if self.max_requests is not None and len(self.requests) > self.max_requests:
                del self.requests[next(iter(self.requests))]

    def _answer(self, answer: Answer) -> None:
        for request_id in self.unanswered:
            if request := self.requests.get(request_id):
                answered = Request(request.fingerprint, answer, self.length, self.pending)
                self.requests = self.requests | {request_id: answered}
        self.unanswered = ()

    def _rewind(self, position: int) -> None:
        self.messages = self.messages[: max(position - self.forgotten, 0)]
        self.forgotten = min(self.forgotten, position)
        self._open_batch(())
        self.unanswered = ()
        self.requests = {key: evolve(each, end=min(each.end, position)) for key, each in self.requests.items()}
        if self.summary is not None and self.summary.upto > position:
            self.summary = None
        if self.window is not None:
            self.window = self.window.uncut()


class Conversation:
    """An agent's conversation: its present state, and the way in which steps reach a store."""

    def __init__(self, state: ConversationState) -> None:
        self.state = state
        self.journal: Journal | None = None
        # Steps by their number, until the journal has stored them. One that could not be stored goes before the next.
        self.unsaved: dict[int, Step] = {}
        # Why the agent was stopped. It is kept here, and not in the scheduler, so that a forked child inherits it.
        self.stopped: str | None = None
        self.output_type: Any = None  # the type itself that `state.output_type` names, if it was given to this agent

    def commit(self, step: Step) -> None:
        """Apply a step, and save it if there is a store. Memory comes first, so that it stays valid if saving fails."""
        state = copy(self.state)
        state.apply(step)
        if self.journal is not None:
            self.unsaved[self.state.step_count] = step  # it counts only once the next line has run
        self.state = state
        if self.journal is not None:
            self.journal.save()

    def amend(self, **changes: object) -> None:
        """Change fields of the state in memory alone."""
        self.state = evolve(self.state, **changes)  # type: ignore[arg-type]

    def close_interrupted_calls(self) -> None:
        if results := self.state.interrupted_results():
            self.commit(Step(results=results))
