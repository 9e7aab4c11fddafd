"""The run that an agent is busy with, and the ways in which a thread drives it."""

import threading
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from copy import copy
from typing import Any

from .._base.logs import log
from .._base.threads import Event
from .._run.state import FORKED, Ending, Outcome, RunState, as_agent_error
from .._run.turn import run_to_end
from ..errors import AbortedError, AgentError
from ..loop import Run
from ..messages import Message
from ..run import AbortSignal, abort_reason, on_abort
from .queues import Job

# Runs that a forked child inherited. They are kept, because closing one would close the parent's connection.
_inherited: list["ActiveRun"] = []


class ActiveRun:
    """A job that has left its queue to run. Its methods are called outside the scheduler's lock."""

    def __init__(self, job: Job, state: RunState, take_prompts: Callable[[], list[Message]]) -> None:
        self.job = job
        self.jobs = [job]  # with the prompts that joined it, all of which get its outcome
        self.state = state
        self._loop = Run(state, take_prompts).drive()
        if job.given.parent is not None:
            self._loop = _aborting_with(job.given.parent.signal, state.signal, self._loop)
        self.is_on_agent_thread = job.context is not None
        self.needs_thread = self.is_on_agent_thread
        self.thread: threading.Thread | None = None  # the one that drives it
        self.is_suspended = False  # a stream, between two events
        self.outcome: Outcome | None = None  # set once the run has ended and its last event is sent
        self.error_message: str | None = None
        self.released = Event()  # ends its timers

    def runs_on_this_thread(self) -> bool:
        thread = threading.current_thread()
        return thread is self.thread or any(thread is each.thread for each in tuple(self.state.executions))

    def end(self, ending: Ending, *, patience: float | None = None) -> Outcome:
        outcome = self.state.end(ending, patience=patience)
        self.error_message = str(outcome) if isinstance(outcome, AgentError) else None
        return outcome

    def run(self) -> Outcome:
        if self.state.stored is None:
            return self.end(run_to_end(self._loop))
        # A stored run's sender is elsewhere, so to it this worker's thread is one of the library's.
        self.job.scope = (self.state.settings.thread_scope or nullcontext)()
        return self._run_in_thread_scope()

    def run_to_next_yield(self) -> bool:
        """`run` for a stream: go on to the loop's next `yield`. False once the run has ended, here or elsewhere."""
        if self.state.outcome is None:
            try:
                next(self._loop)
            except StopIteration as end:
                self.end(end.value)
        return self.state.outcome is None

    def run_for_sender(self) -> Outcome:
        """`run` for the agent's thread, with the sender's context variables. It raises nothing."""
        return (self.job.context or Context()).copy().run(self._run_in_thread_scope)

    def _run_in_thread_scope(self) -> Outcome:
        """The answer is saved only after the sender's `thread_scope` was left, as that may be a failing commit.

        Sinks may need such a scope too, so they hear of the run's end inside a second one.
        """
        ending = None
        scope_for_sinks: AbstractContextManager[Any] = nullcontext()
        try:
            with self.job.scope or nullcontext():
                ending = run_to_end(self._loop)
                scope_for_sinks = self._scope_for_sinks()
        except BaseException as error:
            log.warning("A run on the agent's thread was interrupted", exc_info=True)
            ending = ending if isinstance(ending, AgentError) else as_agent_error(error)
        ending = ending or self.reason_to_stop()  # the scope swallowed what the run raised
        try:
            with scope_for_sinks:
                self.end(ending)
        except BaseException:
            log.warning("An error came while a run's last events were sent", exc_info=True)
        return self.end(ending)

    def _scope_for_sinks(self) -> AbstractContextManager[Any]:
        """It is made inside the sender's scope, so that it can carry over the same language or user."""
        settings = self.state.settings
        try:
            if settings.thread_scope is not None and settings.sinks:
                return settings.thread_scope()
        except Exception:
            log.exception("thread_scope raised, so the run's last events are sent outside one")
        return nullcontext()

    def close(self) -> Outcome:
        """The thread that drove the run is leaving it. If the run has not ended by now, it was cut short."""
        if not self.state.process.is_current:
            _inherited.append(self)
            return AbortedError(FORKED)
        if self.state.outcome is None:
            self.state.signal.abort(self.reason_to_stop())
        self._loop.close()
        return self.end(self.state.outcome or self.reason_to_stop())

    def reason_to_stop(self) -> AgentError:
        cause = "its stream was closed" if self.job.streaming else "it was interrupted"
        return abort_reason(self.state.signal) or AbortedError(f"The run was aborted, as {cause}.")


def _aborting_with(
    parent: AbortSignal, child: AbortSignal, work: Generator[None, None, Ending]
) -> Generator[None, None, Ending]:
    # The reason is copied, because each run writes its own id and usage on the error that it ends in.
    with on_abort(parent, lambda: child.abort(copy(abort_reason(parent)))):
        return (yield from work)
