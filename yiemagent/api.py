"""The functions that drive an agent.

Those that send a message share four options: `deps` is the caller's own object, which callbacks find in `run.deps`;
`output_type` asks for a typed `response.output`; `request_id` makes a repeat safe; `options` go into each request.
"""

import contextvars
from collections import deque
from collections.abc import Generator, Mapping
from copy import copy
from typing import Any, Generic, overload

from ._base.cancel import check_timeout
from ._base.fork import this_process
from ._run.inputs import RunInput
from ._run.state import FORKED
from ._run.steps import Step
from ._scheduler.queues import Job, Lane
from ._scheduler.scheduler import ActiveRun, Scheduler
from .agent import STOPPED, YiemAgent
from .errors import AbortedError, AgentError, ConflictError
from .events import Event
from .history import to_user_message
from .messages import UserMessage
from .results import Output, Response

Prompt = str | Mapping[str, Any] | UserMessage

_parents_streams: list[object] = []  # kept, as closing one would close the parent's connection


class Ticket(Generic[Output]):
    """Stands for one accepted message. Give it to `take_response`."""

    __slots__ = ("__weakref__", "_dispatcher", "_job")

    def __init__(self, dispatcher: Scheduler, job: Job) -> None:
        self._dispatcher = dispatcher
        self._job = job

    @property
    def done(self) -> bool:
        """Whether `take_response` would return at once."""
        return self._job.outcome is not None or self._dispatcher.process != this_process()


def _dispatcher(agent: YiemAgent) -> Scheduler:
    if not isinstance(agent, YiemAgent):
        raise TypeError(f"expected a YiemAgent, not {type(agent).__name__}")
    return agent._dispatchers.get()


def _result(outcome: Response | AgentError | None) -> Response:
    if isinstance(outcome, Response):
        return outcome
    raise outcome or AbortedError(FORKED)


def _send(agent: YiemAgent, order: RunInput, timeout: float | None, lane: Lane) -> Ticket:
    dispatcher, job = _dispatcher(agent), Job(order)
    if (thread_scope := dispatcher.settings.thread_scope) is not None:
        job.scope = thread_scope()
    job.context = contextvars.copy_context()
    dispatcher.send(job, lane, check_timeout(timeout))
    return Ticket(dispatcher, job)


def prompt_agent(
    agent: YiemAgent,
    message: Prompt,
    *,
    timeout: float | None = 30,
    deps: Any = None,
    output_type: type[Output] | None = None,
    request_id: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Ticket[Output]:
    """Queue a message for the agent's thread; it may join the active run. `timeout` bounds the wait for a slot."""
    return _send(agent, RunInput(to_user_message(message), deps, output_type, request_id, options), timeout, "input")


def follow_up(
    agent: YiemAgent,
    message: Prompt,
    *,
    timeout: float | None = 30,
    deps: Any = None,
    output_type: type[Output] | None = None,
    request_id: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Ticket[Output]:
    """Queue a message for a run of its own, once the active run and all prompts are done."""
    return _send(
        agent, RunInput(to_user_message(message), deps, output_type, request_id, options), timeout, "follow-up"
    )


def take_response(agent_or_ticket: YiemAgent | Ticket[Output], timeout: float | None = None) -> Response[Output]:
    """A ticket's response, as often as asked; or an agent's oldest one that nobody has waited for.

    Raises the run's error, if it failed. After an `AgentTimeoutError` from this wait, the run goes on.
    """
    timeout = check_timeout(timeout)
    if not isinstance(agent_or_ticket, Ticket):
        return _result(_dispatcher(agent_or_ticket).take(None, timeout))
    dispatcher, job = agent_or_ticket._dispatcher, agent_or_ticket._job
    return _result(dispatcher.take(job, timeout) if dispatcher.process == this_process() else job.outcome)


def _run_here(agent: YiemAgent, order: RunInput, timeout: float | None) -> Response:
    dispatcher = _dispatcher(agent)
    turn = dispatcher.take_turn(Job(order), check_timeout(timeout))
    try:
        deque(dispatcher.steps(turn), maxlen=0)
    finally:
        dispatcher.release(turn)
    return _result(turn.job.outcome)


def ask_agent(
    agent: YiemAgent,
    message: Prompt,
    *,
    timeout: float | None = None,
    deps: Any = None,
    output_type: type[Output] | None = None,
    request_id: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Response[Output]:
    """Wait for the agent's turn, then run on this thread. `timeout` is one deadline for the wait and the run."""
    return _run_here(agent, RunInput(to_user_message(message), deps, output_type, request_id, options), timeout)


def resume_agent(
    agent: YiemAgent,
    decisions: Mapping[str, bool | str] | None = None,
    *,
    timeout: float | None = None,
    deps: Any = None,
    output_type: type[Output] | None = None,
    request_id: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Response[Output]:
    """As `ask_agent`, with no new message: go on after approvals, or after a run that failed part way.

    `decisions` has each pending call's id, with True to allow it, or False or a reason to deny it.
    """
    return _run_here(agent, RunInput(None, deps, output_type, request_id, options, decisions), timeout)


def stream_agent(
    agent: YiemAgent,
    message: Prompt,
    *,
    timeout: float | None = None,
    deps: Any = None,
    output_type: type | None = None,
    request_id: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Generator[Event, None, None]:
    """`ask_agent` as a generator of events. Nothing starts before the first `next`, and closing it aborts the run."""
    _dispatcher(agent)
    return stream_order(
        agent, RunInput(to_user_message(message), deps, output_type, request_id, options), check_timeout(timeout)
    )


def stream_order(agent: YiemAgent, order: RunInput, timeout: float | None) -> Generator[Event, None, None]:
    dispatcher = _dispatcher(agent)
    turn = dispatcher.take_turn(Job(order, streaming=True), timeout)
    steps = dispatcher.steps(turn)
    try:
        for _ in steps:
            yield from _events_so_far(dispatcher, turn)
            if turn.ledger.outcome is not None:  # it was ended while this generator was suspended
                break
    finally:
        if dispatcher.process != this_process():
            _parents_streams.append(steps)
        else:
            _close(dispatcher, turn, steps)
    yield from copy(turn.ledger.events) or ()
    _result(turn.job.outcome)


def _events_so_far(dispatcher: Scheduler, turn: ActiveRun) -> Generator[Event, None, None]:
    events = turn.ledger.events
    while events and dispatcher.suspend(turn):
        yield events.popleft()
        turn.ledger.check_process()
        dispatcher.unsuspend(turn)


def _close(dispatcher: Scheduler, turn: ActiveRun, steps: Generator[None, None, None]) -> None:
    try:
        if turn.ledger.outcome is None:
            turn.ledger.signal.abort(AbortedError("The run was aborted, as its stream was closed."))
        steps.close()
    finally:
        dispatcher.release(turn)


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
    dispatcher = _dispatcher(agent)
    conversation = dispatcher.conversation

    def rewind() -> UserMessage | None:
        starts = [(at, each) for at, each in enumerate(conversation.messages) if isinstance(each, UserMessage)]
        dropped = starts[-(exchanges or 0) :]
        if exchanges and not dropped:
            raise ConflictError("There is nothing to rewind: the history has no user message.")
        if conversation.length:
            conversation.commit(Step(rewind_to=conversation.forgotten + dropped[0][0] if exchanges else 0))
        return dropped[0][1] if dropped else None

    return dispatcher.while_idle(rewind)


def abort_agent(agent: YiemAgent) -> None:
    """Abort the active run, if there is one: its caller gets `AbortedError`. Queued messages go on."""
    dispatcher = _dispatcher(agent)
    if dispatcher.active is None:
        dispatcher.check_running()
    dispatcher.abort(AbortedError("The run was aborted by abort_agent."))


def stop_agent(agent: YiemAgent, *, drain: bool = False, timeout: float | None = 5) -> None:
    """Abort the active run and fail queued messages, or with `drain` answer them first. Returns by `timeout`."""
    _dispatcher(agent).stop(STOPPED, drain=drain, timeout=check_timeout(timeout))
