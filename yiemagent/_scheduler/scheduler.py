"""Who runs next on an agent: its thread, and the outcome of every message.

All of an agent's waiting state is here, under one lock. Threads are started, and user code is called, outside it.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from .._base.cancel import deadline_after, time_left
from .._base.fork import halt_if_forked, this_process
from .._base.logs import log
from .._run.conversation import Conversation
from .._run.settings import Settings
from .._run.state import RunState, Sink
from ..errors import AbortedError, AgentBusyError, AgentError, AgentStoppedError, AgentTimeoutError, RunStoppedError
from ..loop import Run, as_agent_error
from ..messages import Message
from ..results import Response
from .queues import Job, Lane, Queues

T = TypeVar("T")

# After an abort, a run on the agent's thread gets this long to return from user code before it is abandoned.
_ABORT_GRACE = 0.5
_SINK_PATIENCE = 0.2


class ActiveRun:
    """The job whose turn it is, and those that joined it."""

    def __init__(self, job: Job, ledger: RunState) -> None:
        self.job = job
        self.jobs = [job]
        self.ledger = ledger
        self.thread: threading.Thread | None = None
        self.suspended = False  # a stream, between two events
        self.timers: list[threading.Timer] = []


class Scheduler:
    """One for each agent in each process: a forked child starts with empty queues and no run."""

    def __init__(self, settings: Settings, conversation: Conversation) -> None:
        self.settings = settings
        self.conversation = conversation
        self.process = this_process()
        self.sink = Sink(settings.observers)
        self.active: ActiveRun | None = None
        self.last_error: str | None = None
        self._changed = threading.Condition()
        self._queues = Queues()
        self._asks_without_slot = 0
        self._thread: threading.Thread | None = None
        self._warned = False

    # Sending

    def send(self, job: Job, lane: Lane, timeout: float | None) -> None:
        """Accept a job, waiting up to `timeout` for a slot."""
        deadline, placed = deadline_after(timeout), False
        while not placed:
            with self._changed:
                self.check_running()
                job.order.check_message(self.conversation)
                if self.active is None:
                    job.order.check_decisions(self.conversation)
                if job.claimed:
                    self._refuse_deadlock()
                placed = self._place(job, lane)
                turn = self._advance() if placed else self._wait_for_room(job, lane, deadline)
            self._start(turn)

    def _place(self, job: Job, lane: Lane) -> bool:
        if job.claimed and job.order.may_pass_a_pause(self.conversation):
            self._queues.put_ahead(job)
        elif self._has_room(job, lane):
            self._queues.put(job, lane)
        else:
            return False
        return True

    def _has_room(self, job: Job, lane: Lane) -> bool:
        return self._queues.has_room(job, lane, self.active.jobs if self.active else [])

    def _wait_for_room(self, job: Job, lane: Lane, deadline: float | None) -> ActiveRun | None:
        self._asks_without_slot += job.claimed  # an ask waits behind the queue even before it has a slot
        try:
            if (turn := self._advance()) is None and not self._has_room(job, lane):
                self._refuse_deadlock()
                if not self._wait(deadline):
                    raise AgentBusyError(self._queues.why_no_room(lane))
            return turn
        finally:
            self._asks_without_slot -= job.claimed

    def check_running(self) -> None:
        if self.conversation.stopped is not None:
            raise AgentStoppedError(self.conversation.stopped)

    def _inside_run(self) -> bool:
        if self.active is None:
            return False
        thread = threading.current_thread()
        return thread is self.active.thread or any(thread is each.thread for each in self.active.ledger.executions)

    def _refuse_deadlock(self) -> None:
        if self._inside_run():
            raise AgentBusyError(
                "This thread is inside the agent's own run (in a tool, a hook or an open stream), so waiting on the "
                "agent would deadlock. Finish or close the stream, use follow_up without waiting, or use another agent."
            )

    def _wait(self, deadline: float | None) -> bool:
        """Wait for any change. False if the deadline has passed."""
        if (left := time_left(deadline)) == 0:
            return False
        self._changed.wait(left)
        return True

    # Choosing and running

    def _advance(self) -> ActiveRun | None:
        """Give the next job its turn, if the agent is free. Returns it if it needs the agent's thread."""
        if self.active is not None or not (waiting := self._queues.waiting()):
            return None
        if self.conversation.pause is not None:
            waiting = [job for job in waiting if job.order.may_pass_a_pause(self.conversation)]
            if not waiting:
                if self.conversation.stopped is not None:
                    self._fail_waiting()
                return None
        if self._queues.full("output") and not self._someone_waits():
            if not self._warned:
                self._warned = True
                log.warning("The agent's output queue is full, so queued messages wait. Call take_response.")
            return None
        self._unlist(job := waiting[0])
        ledger = RunState(self.settings, self.conversation, self.sink, job.order.deps, streaming=job.streaming)
        self.active = ActiveRun(job, ledger)
        self._changed.notify_all()
        return None if job.context is None else self.active

    def _someone_waits(self) -> bool:
        draining = self.conversation.stopped is not None
        return draining or self._asks_without_slot > 0 or any(job.claimed for job in self._queues.waiting())

    def _unlist(self, job: Job) -> bool:
        self._changed.notify_all()
        return self._queues.remove(job)

    def _start(self, turn: ActiveRun | None) -> None:
        while turn is not None:
            thread = threading.Thread(target=self._serve, args=([turn],), name="yiemagent-agent", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:  # the process is out of threads, or is exiting
                turn.ledger.fail(as_agent_error(error))
                turn = self._hand_on(turn)
            else:
                self._thread, turn = thread, None

    def _serve(self, first: list[ActiveRun]) -> None:
        turn: ActiveRun | None = first.pop()  # a thread keeps its arguments, and they would keep the run's deps
        while turn is not None:
            turn.thread = threading.current_thread()
            context = turn.job.context or contextvars.Context()
            context.copy().run(self._run_in_scope, turn)
            halt_if_forked(self.process)
            turn = self._hand_on(turn)

    def _run_in_scope(self, turn: ActiveRun) -> None:
        try:
            with ExitStack() as stack:
                if turn.job.scope is not None:
                    stack.enter_context(turn.job.scope)
                deque(self.steps(turn), maxlen=0)
        except BaseException as error:
            log.warning("A run on the agent's thread was interrupted", exc_info=True)
            turn.ledger.fail(as_agent_error(error))

    def steps(self, turn: ActiveRun) -> Generator[None, None, None]:
        return Run(turn.job.order, turn.ledger, lambda: self._join(turn)).steps()

    def _join(self, turn: ActiveRun) -> tuple[Message, ...]:
        messages = []
        with self._changed:
            for job in self._queues.jobs("input"):
                if turn.ledger.signal.aborted or not job.can_join(turn.job):
                    break
                self._unlist(job)
                turn.jobs.append(job)
                messages.append(job.order.message)
        return tuple(filter(None, messages))

    def _hand_on(self, turn: ActiveRun) -> ActiveRun | None:
        with self._changed:
            if self.active is not turn:
                return None
            if (outcome := turn.ledger.outcome) is None:
                outcome = AbortedError("The run was interrupted.")
            self.active = None
            self.last_error = str(outcome) if isinstance(outcome, AgentError) else None
            for timer in turn.timers:
                timer.cancel()
            for job in turn.jobs:
                self._settle(job, outcome)
            return self._advance()

    def release(self, turn: ActiveRun) -> None:
        """The run has ended: give out its outcome, and let the next one begin."""
        if self.process == this_process():
            self._start(self._hand_on(turn))

    def _settle(self, job: Job, outcome: Response | AgentError) -> None:
        job.outcome, job.context, job.scope = outcome, None, None
        if not job.claimed:
            self._queues.put(job, "output")
        self._changed.notify_all()

    # Waiting

    def take_turn(self, job: Job, timeout: float | None) -> ActiveRun:
        """Wait until `job` may run on this thread. The caller must `release` what this returns."""
        deadline = deadline_after(timeout)
        job.claimed = True
        try:
            self.send(job, "input", timeout)
            with self._changed:
                while (turn := self.active) is None or turn.job is not job:
                    if isinstance(job.outcome, AgentError):
                        raise job.outcome
                    if not self._wait(deadline):
                        raise AgentTimeoutError(f"The agent was busy for all of {timeout} s, so nothing was sent.")
                turn.thread = threading.current_thread()
            if deadline is not None:
                late = AgentTimeoutError(f"The run timed out after {timeout} s. Give it a longer timeout.")
                self._later(turn, time_left(deadline) or 0, partial(self._abort, turn, late))
            return turn
        except BaseException:
            self._withdraw(job)
            if (turn := self.active) is not None and turn.job is job:
                self.release(turn)
            raise

    def take(self, job: Job | None, timeout: float | None) -> Response | AgentError:
        """The outcome of `job`, or with None the oldest one that nobody has waited for."""
        deadline = deadline_after(timeout)
        try:
            if job is not None:
                self._claim(job)
            with self._changed:
                while (found := job or next(iter(self._queues.jobs("output")), None)) is None or found.outcome is None:
                    if self.conversation.stopped is not None and self.active is None and not self._queues.waiting():
                        raise AgentStoppedError(self.conversation.stopped)
                    self._refuse_deadlock()
                    if not self._wait(deadline):
                        raise AgentTimeoutError(f"No response came in {timeout} s. {self._why_no_response()}")
                self._unlist(found)
                turn = self._advance()
        except KeyboardInterrupt:
            if job is not None:
                self._withdraw(job)
            elif (active := self.active) is not None:
                self._abort(active, AbortedError("The run was aborted, as the wait for it was interrupted."))
            raise
        self._start(turn)
        return found.outcome

    def _why_no_response(self) -> str:
        if self.active is not None:
            return "The run goes on: wait again, or abort it."
        if self._queues.waiting():
            return "Queued messages wait for a pending decision: give it with resume_agent."
        return "No message is waiting for one: send one, or use the ticket if you have waited on it before."

    def _claim(self, job: Job) -> None:
        with self._changed:
            job.claimed = True
            if job.outcome is not None:
                self._unlist(job)
            self._changed.notify_all()
            turn = self._advance()
        self._start(turn)

    def while_idle(self, change: Callable[[], T]) -> T:
        with self._changed:
            self.check_running()
            if self.active is not None:
                raise AgentBusyError("A run is active. Wait for its response or abort it, then try again.")
            result = change()
            turn = self._advance()
        self._start(turn)
        return result

    # Ending early

    def _withdraw(self, job: Job) -> None:
        reason = AbortedError("The run was aborted, as the wait for it was interrupted.")
        with self._changed:
            turn = self.active
            if job.outcome is None and self._unlist(job):
                self._settle(job, reason)
        if turn is not None and job in turn.jobs:
            self._abort(turn, reason)

    def abort(self, reason: AgentError) -> None:
        if (turn := self.active) is not None:
            self._abort(turn, reason)

    def _abort(self, turn: ActiveRun, reason: AgentError, *, in_a_hurry: bool = False) -> None:
        """Ending a suspended stream calls its sink and its store. `in_a_hurry` leaves that to another thread."""

        def give_up() -> None:
            turn.ledger.fail(turn.ledger.signal._reason or reason, patience=_SINK_PATIENCE)
            self.release(turn)

        turn.ledger.signal.abort(reason)
        with self._changed:
            suspended, on_agents_thread = turn.suspended, turn.job.context is not None
        if suspended:
            self._later(turn, 0.001 if in_a_hurry else 0, give_up)
        elif on_agents_thread:
            self._later(turn, _ABORT_GRACE, give_up)

    def _later(self, turn: ActiveRun, delay: float, action: Callable[[], None]) -> None:
        if delay <= 0:
            return action()
        timer = threading.Timer(delay, action)
        timer.name, timer.daemon = "yiemagent-timer", True
        with self._changed:
            if self.active is not turn:
                return
            turn.timers.append(timer)
        timer.start()

    def suspend(self, turn: ActiveRun) -> bool:
        """A stream is about to yield. False if it was aborted: it must then run to its end first."""
        with self._changed:
            turn.suspended = not turn.ledger.signal.aborted
            return turn.suspended

    def unsuspend(self, turn: ActiveRun) -> None:
        with self._changed:
            turn.suspended, turn.thread = False, threading.current_thread()

    def _fail_waiting(self) -> None:
        for job in self._queues.waiting():
            self._unlist(job)
            self._settle(job, AgentStoppedError(f"{self.conversation.stopped} This message was not sent."))

    def stop(self, why: str, *, drain: bool, timeout: float | None) -> None:
        deadline = deadline_after(timeout)
        with self._changed:
            self.conversation.stopped = self.conversation.stopped or why
            self._changed.notify_all()
            inside, turn = self._inside_run(), self._advance() if drain else None
        self._start(turn)
        if drain and (inside or self._wait_until_idle(deadline)):
            return
        with self._changed:
            self._fail_waiting()
        if (active := self.active) is not None:
            self._abort(active, RunStoppedError(f"{why} Its run was aborted."), in_a_hurry=not inside)
        if not inside:
            self._wait_until_idle(deadline)

    def _wait_until_idle(self, deadline: float | None) -> bool:
        with self._changed:
            while self.active is not None:
                if not self._wait(deadline):
                    return False
        if (thread := self._thread) is not None and thread is not threading.current_thread():
            thread.join(0.05)  # it has nothing left to do but return, unless it was abandoned
        return True
