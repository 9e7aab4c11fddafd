"""The functions that drive an agent.

Those that send a message share four options: `deps` is the caller's own object, which callbacks find in `run.deps`;
`output_type` asks for a typed `response.output`; `request_id` makes a repeat safe; `options` go into each request.
"""

import contextvars
from collections.abc import Generator, Mapping
from typing import Any, Generic, Protocol, TypedDict, Unpack, overload

from attrs import frozen

from ._base.cancel import CancelScope, check_timeout
from ._run.inputs import RunInput
from ._run.state import Outcome
from ._run.steps import Step
from ._scheduler.queues import Job, Lane
from ._scheduler.scheduler import Scheduler
from .agent import STOPPED, YiemAgent, scheduler_of
from .approvals import DecisionLike
from .errors import AbortedError, AgentError, ApprovalPendingError, ConflictError
from .events import Event
from .history import to_user_message
from .messages import UserMessage
from .results import Output, Response, TypeForm
from .run import RunContext

Prompt = str | Mapping[str, Any] | UserMessage


# Each function with an `output_type` has two overloads, because a checker takes a union or a `Literal` for a type only
# where the parameter cannot also be None. These are the other options, so that the overloads need not repeat them.
class _Options(TypedDict, total=False):
    timeout: float | None
    deps: Any
    request_id: str | None
    options: Mapping[str, Any] | None


class _DirectOptions(_Options, total=False):
    parent: RunContext | None


class TicketSource(Protocol):
    """Where a ticket's outcome will be: in an agent of this process, or in a store."""

    @property
    def request_id(self) -> str | None: ...
    def is_done(self) -> bool: ...
    def take(self, timeout: float | None) -> Outcome: ...


@frozen
class _Queued:
    scheduler: Scheduler
    job: Job

    @property
    def request_id(self) -> str | None:
        return self.job.given.request_id

    def is_done(self) -> bool:
        return self.job.outcome is not None or not self.scheduler.process.is_current

    def take(self, timeout: float | None) -> Outcome:
        return self.scheduler.take(self.job, timeout)


@frozen(repr=False)
class Ticket(Generic[Output]):
    """Stands for one accepted message. Give it to `take_response`."""

    _source: TicketSource

    @property
    def done(self) -> bool:
        """Whether `take_response` would return at once."""
        return self._source.is_done()

    @property
    def request_id(self) -> str | None:
        """The one that was given. A stored run always has one, with which any process can get this ticket again."""
        return self._source.request_id


def source_of(ticket: Ticket) -> TicketSource:
    return ticket._source


def _response_or_raise(outcome: Outcome) -> Response:
    if isinstance(outcome, AgentError):
        raise outcome
    return outcome


def _queue(agent: YiemAgent, given: RunInput, timeout: float | None, lane: Lane) -> Ticket:
    scheduler, job = scheduler_of(agent), Job(given)
    if (thread_scope := scheduler.settings.thread_scope) is not None:
        job.scope = thread_scope()
    job.context = contextvars.copy_context()
    scheduler.submit(job, lane, CancelScope(check_timeout(timeout)))
    return Ticket(_Queued(scheduler, job))


@overload
def prompt_agent(
    agent: YiemAgent, message: Prompt, *, output_type: TypeForm[Output], **rest: Unpack[_Options]
) -> Ticket[Output]: ...
@overload
def prompt_agent(agent: YiemAgent, message: Prompt, *, output_type: Any = None, **rest: Unpack[_Options]) -> Ticket: ...
def prompt_agent(
    agent: YiemAgent,
    message: Prompt,
    *,
    timeout: float | None = 30,
    deps: Any = None,
    output_type: TypeForm[Output] | None = None,
    request_id: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Ticket[Output]:
    """Queue a message for the agent's thread; it may join the active run. `timeout` bounds the wait for a slot."""
    given = RunInput(to_user_message(message), deps, output_type, request_id, options)
    return _queue(agent, given, timeout, "input")


@overload
def follow_up(
    agent: YiemAgent, message: Prompt, *, output_type: TypeForm[Output], **rest: Unpack[_Options]
) -> Ticket[Output]: ...
@overload
def follow_up(agent: YiemAgent, message: Prompt, *, output_type: Any = None, **rest: Unpack[_Options]) -> Ticket: ...
def follow_up(
    agent: YiemAgent,
    message: Prompt,
    *,
    timeout: float | None = 30,
    deps: Any = None,
    output_type: TypeForm[Output] | None = None,
    request_id: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Ticket[Output]:
    """Queue a message for a run of its own, once the active run and all prompts are done."""
    given = RunInput(to_user_message(message), deps, output_type, request_id, options)
    return _queue(agent, given, timeout, "follow-up")


def take_response(agent_or_ticket: YiemAgent | Ticket[Output], timeout: float | None = None) -> Response[Output]:
    """A ticket's response, as often as asked; or an agent's oldest one that nobody has waited for.

    Raises the run's error, if it failed. After an `AgentTimeoutError` from this wait, the run goes on.
    """
    timeout = check_timeout(timeout)
    if isinstance(agent_or_ticket, Ticket):
        return _response_or_raise(source_of(agent_or_ticket).take(timeout))
    return _response_or_raise(scheduler_of(agent_or_ticket).take(None, timeout))


def _run_here(agent: YiemAgent, given: RunInput, timeout: float | None) -> Response:
    return _for_caller(scheduler_of(agent).ask(given, check_timeout(timeout)), given)


def _for_caller(outcome: Outcome, given: RunInput) -> Response:
    response = _response_or_raise(outcome)
    if given.parent is not None and response.pending:  # the tool would take the response for an empty answer
        names = ", ".join(each.tool_call.name for each in response.pending)
        raise ApprovalPendingError(f"The inner agent did not finish, as it needs approval for: {names}.")
    return response


@overload
def ask_agent(
    agent: YiemAgent, message: Prompt, *, output_type: TypeForm[Output], **rest: Unpack[_DirectOptions]
) -> Response[Output]: ...
@overload
def ask_agent(
    agent: YiemAgent, message: Prompt, *, output_type: Any = None, **rest: Unpack[_DirectOptions]
) -> Response: ...
def ask_agent(
    agent: YiemAgent,
    message: Prompt,
    *,
    timeout: float | None = None,
    deps: Any = None,
    output_type: TypeForm[Output] | None = None,
    request_id: str | None = None,
    options: Mapping[str, Any] | None = None,
    parent: RunContext | None = None,
) -> Response[Output]:
    """Wait until the agent is free, then run on this thread. `timeout` is one deadline for the wait and the run.

    In a tool, give `parent=run`. This run then ends when that one is aborted, has its `deps` unless given others, and
    counts towards its usage, cost and limits. If it needs approval, it raises `ApprovalPendingError`.
    """
    given = RunInput(to_user_message(message), deps, output_type, request_id, options, parent=parent)
    return _run_here(agent, given, timeout)


@overload
def resume_agent(
    agent: YiemAgent,
    decisions: Mapping[str, DecisionLike] | None = None,
    *,
    output_type: TypeForm[Output],
    **rest: Unpack[_DirectOptions],
) -> Response[Output]: ...
@overload
def resume_agent(
    agent: YiemAgent,
    decisions: Mapping[str, DecisionLike] | None = None,
    *,
    output_type: Any = None,
    **rest: Unpack[_DirectOptions],
) -> Response: ...
def resume_agent(
    agent: YiemAgent,
    decisions: Mapping[str, DecisionLike] | None = None,
    *,
    timeout: float | None = None,
    deps: Any = None,
    output_type: TypeForm[Output] | None = None,
    request_id: str | None = None,
    options: Mapping[str, Any] | None = None,
    parent: RunContext | None = None,
) -> Response[Output]:
    """As `ask_agent`, with no new message: go on after approvals, or after a run that failed part way.

    `decisions` has each pending call's id, with True or `Approve(...)` to allow it, and False, a reason or
    `Deny(...)` to deny it.
    """
    given = RunInput(None, deps, output_type, request_id, options, decisions, parent=parent)
    return _run_here(agent, given, timeout)


def stream_agent(
    agent: YiemAgent,
    message: Prompt,
    *,
    timeout: float | None = None,
    deps: Any = None,
    output_type: Any = None,
    request_id: str | None = None,
    options: Mapping[str, Any] | None = None,
    parent: RunContext | None = None,
) -> Generator[Event, None, None]:
    """`ask_agent` as a generator of events. Nothing starts before the first `next`, and closing it aborts the run."""
    scheduler_of(agent)  # so that a wrong argument is refused now, and not at the first `next`
    given = RunInput(to_user_message(message), deps, output_type, request_id, options, parent=parent)
    return stream_run(agent, given, check_timeout(timeout))


def stream_run(agent: YiemAgent, given: RunInput, timeout: float | None) -> Generator[Event, None, None]:
    _for_caller((yield from scheduler_of(agent).stream(given, timeout)), given)


@overload
def rewind_agent(agent: YiemAgent, exchanges: int = 1) -> UserMessage: ...
@overload
def rewind_agent(agent: YiemAgent, exchanges: None) -> UserMessage | None: ...
def rewind_agent(agent: YiemAgent, exchanges: int | None = 1) -> UserMessage | None:
    """Drop the last exchanges (None: the whole history), and return the first user message dropped.

    Pending approvals go with their exchange. Raises `AgentBusyError` during a run. An empty history raises
    `ConflictError`, unless all was to be dropped: that returns None.
    """
    if exchanges is not None and (type(exchanges) is not int or exchanges < 1):
        raise ValueError(f"exchanges must be 1 or more, or None for all, not {exchanges!r}")
    scheduler = scheduler_of(agent)

    def rewind() -> UserMessage | None:
        state = scheduler.conversation.state
        questions = [(at, each) for at, each in enumerate(state.messages) if isinstance(each, UserMessage)]
        dropped = questions if exchanges is None else questions[-exchanges:]
        if exchanges and not dropped:
            raise ConflictError("There is nothing to rewind: the history has no user message.")
        if state.length:
            scheduler.conversation.commit(Step(rewind_to=state.forgotten + dropped[0][0] if exchanges else 0))
        return dropped[0][1] if dropped else None

    return scheduler.while_idle(rewind)


def abort_agent(agent: YiemAgent) -> None:
    """Abort the active run, if there is one: its caller gets `AbortedError`. Queued messages go on."""
    scheduler = scheduler_of(agent)
    if scheduler.active is None:
        scheduler.check_running()
    scheduler.abort(AbortedError("The run was aborted by abort_agent."))


def stop_agent(agent: YiemAgent, *, drain: bool = False, timeout: float | None = 5) -> None:
    """Abort the active run and fail queued messages, or with `drain` answer them first. Returns by `timeout`."""
    scheduler_of(agent).stop(STOPPED, drain=drain, timeout=check_timeout(timeout))
