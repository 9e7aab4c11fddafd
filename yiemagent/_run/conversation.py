"""A conversation, and the steps that change it. A store keeps the steps, and loading applies them again."""

from typing import Any, Protocol

from attrs import define

from ..limits import REMEMBERED_REQUESTS
from ..messages import AgentToolCall, Message, ToolResultMessage, calls_of, sealed
from ..models import NO_USAGE, add_costs
from ..results import PendingCall, Response
from ..run import AbortSignal
from ..tools._lifecycle import MAY_HAVE_RUN, NOT_RUN
from .steps import Answer, Begin, Pause, Step, Summary
from .window import WindowFacts


class Journal(Protocol):
    """Where a stored conversation's steps go."""

    def write(self, step: Step) -> None:
        """Returns once the step is safe. If it raises, the run fails and starts no further tool."""

    def watch(self, signal: AbortSignal) -> None:
        """A run begins, and this is its signal."""


@define
class Request:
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


class Conversation:
    """One writer at a time: the active run. Readers need no lock, as what they read is replaced and never changed."""

    def __init__(self, messages: tuple[Message, ...] = (), session_id: str | None = None) -> None:
        self.messages = messages
        self.session_id = session_id
        self.forgotten = 0
        self.usage = NO_USAGE
        self.cost: float | None = None
        self.summary: Summary | None = None
        self.window: WindowFacts | None = None
        # The last reply's calls, until each has its result. The results then enter `messages` together, in order.
        self.open_calls: tuple[AgentToolCall, ...] = ()
        self._started: set[str] = set()
        self._results: dict[str, Message] = {}
        self.pause: Pause | None = None
        self.requests: dict[str, Request] = {}
        # Requests of the last exchange whose runs failed part way: a repeat goes on from there.
        self.unanswered: tuple[str, ...] = ()
        self.most_requests: int | None = REMEMBERED_REQUESTS
        self.journal: Journal | None = None
        # Why the agent was stopped. It is kept here so that a forked child inherits it.
        self.stopped: str | None = None

    @property
    def length(self) -> int:
        return self.forgotten + len(self.messages)

    @property
    def unfinished_calls(self) -> list[AgentToolCall]:
        return [call for call in self.open_calls if call.id not in self._results]

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        pause, calls = self.pause, {call.id: call for call in self.open_calls}
        waiting = pause.pending.items() if pause else ()
        return tuple(PendingCall(key, self.session_id, calls[call_id]) for key, call_id in waiting if call_id in calls)

    def interrupted_results(self) -> tuple[Message, ...]:
        """Results for the calls that an abort or a crash left open. Calls that wait for approval stay open."""
        calls = () if self.pause else self.unfinished_calls
        return tuple(error_result(call, MAY_HAVE_RUN if call.id in self._started else NOT_RUN) for call in calls)

    def close_interrupted_calls(self) -> None:
        if self.open_calls and (results := self.interrupted_results()):
            self.commit(Step(results=results))

    def commit(self, step: Step) -> None:
        """Memory first, so that it stays valid when saving fails."""
        self.apply(step)
        if self.journal is not None:
            self.journal.write(step)

    def apply(self, step: Step) -> None:
        if step.rewind_to is not None:
            self._rewind(step.rewind_to)
        if step.begin is not None:
            self._begin(step.begin)
        if step.messages:
            self._open_batch(calls_of(step.messages[-1]))
            self.messages += step.messages
        if step.started is not None:
            self._started.add(step.started)
            self.pause = None
        if step.results:
            self._add_results(step.results)
        if step.pause is not None:
            self.pause = step.pause
        if step.answer is not None:
            for request_id in self.unanswered:
                if request := self.requests.get(request_id):
                    request.answer, request.end, request.pending = step.answer, self.length, self.pending
            self.unanswered = ()
        if step.forget_to is not None and step.forget_to > self.forgotten:
            self.messages, self.forgotten = self.since(step.forget_to), step.forget_to
        self.summary = step.summary or self.summary
        self.window = step.window or self.window
        if step.usage is not NO_USAGE:
            self.usage += step.usage
        self.cost = add_costs(self.cost, step.cost)

    def since(self, position: int) -> tuple[Message, ...]:
        return self.messages[max(position - self.forgotten, 0) :]

    def first_response(self, request_id: str | None) -> Response | None:
        """The response again, if this request has had one."""
        request = self.requests.get(request_id or "")
        if request is None or request.answer is None:
            return None
        first, end = (max(position - self.forgotten, 0) for position in (request.answer.first, request.end))
        response = response_of(request.answer, self.messages[first:end], request.pending)
        response.replayed = True
        return response

    def never_started(self, call_id: str) -> None:
        self._started.discard(call_id)

    def _open_batch(self, calls: tuple[AgentToolCall, ...]) -> None:
        self.open_calls, self._started, self._results, self.pause = calls, set(), {}, None

    def _add_results(self, results: tuple[Any, ...]) -> None:
        self.pause = None
        for result in results:
            self._results[result.tool_call_id] = result
        if len(self._results) >= len(self.open_calls):
            self.messages += tuple([self._results[call.id] for call in self.open_calls])
            self._open_batch(())

    def _begin(self, begin: Begin) -> None:
        if not begin.resumed:
            self.unanswered = ()
        if begin.request_id is not None and begin.request_id not in self.unanswered:
            self.unanswered += (begin.request_id,)
            self.requests[begin.request_id] = Request(begin.fingerprint)
            if self.most_requests is not None and len(self.requests) > self.most_requests:
                del self.requests[next(iter(self.requests))]

    def _rewind(self, position: int) -> None:
        self.messages = self.messages[: max(position - self.forgotten, 0)]
        self.forgotten = min(self.forgotten, position)
        self._open_batch(())
        self.unanswered = ()
        for request in self.requests.values():
            request.end = min(request.end, position)
        if self.summary is not None and self.summary.upto > position:
            self.summary = None
        if self.window is not None:
            self.window = self.window.uncut()
