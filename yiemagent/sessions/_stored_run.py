"""One worker's try at a conversation's next stored run, from taking the lease to letting it go.

Theory of operation

`_runs.py` has a run's states. `StoredRun.work` goes through them in this order:

1. `_work` acquires the lease, and `_take_up` picks the next row and claims it. The claim is stored before the history
   is parsed or the application's code is called, so that a death in either is counted.
2. `_run` builds the agent. `_begin` adds the question under its request id (`_questions.py`), and the loop's call of
   `begin` stores it. From then on the records alone say how far the run has come. So to the loop each try is a repeat
   of an unanswered request, which goes on from the last step.
3. `_drive` runs the ordinary loop on this thread, with this object as its `Host`. Each `save` is one write of the new
   step and the events so far, and brings back whether the run is aborted and whether prompts wait.
4. `finish` stores the last steps, the last events and the ended row in one write, which also releases the lease.

If the end is the worker's fault and not the message's, `finish` keeps the row open for another worker instead.

The keeper's thread watches for an abort and for the deadline, and sets the run's signal. If the run's thread is stuck
in the factory, a tool or a model, a timer ends the run in its place, and that thread is *left behind*. `_beginning`
makes the two agree on one `RunState`. The lock order is `_beginning`, the state's lock, the writer's, the lease's.
"""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial

from attrs import evolve

from .. import events
from .._base.logs import log
from .._base.threads import Event, call_later, guarded
from .._run.conversation import ConversationState
from .._run.inputs import RunInput
from .._run.scopes import run_in_scope
from .._run.state import Ending, Outcome, RunState, aborted_conclusion, as_agent_error
from .._run.steps import Step
from ..agent import YiemAgent
from ..errors import (
    AbortedError,
    AgentError,
    AgentStoppedError,
    AgentTimeoutError,
    BudgetError,
    ConflictError,
    LimitError,
    LLMError,
    OutputError,
)
from ..loop import Run
from ..messages import Message
from ..results import Response
from ..run import AbortSignal
from . import _runs as runs
from ._catching_up import catch_up
from ._event_log import EventLog
from ._ids import Ids
from ._lease import ABORTED, Lease
from ._questions import Questions, mark_as_refused
from ._refused_write import fail_from_last_saved_step
from ._resuming import Resume
from ._room import rooms
from ._run_writer import RunWriter
from ._setup import Setup
from ._texts import CodecError, UnreadableError
from .store import Acquired, RunRow, Status, StoreError, WriteRefusedError

LONGEST_SILENCE = 30 * 60  # seconds without a saved step, for a run that was given no timeout
_ABORT_GRACE = 0.5  # seconds that the run's thread gets to return from user code, once its signal is set
_LAST_EVENTS_GRACE = 5  # seconds that it gets to give the sinks the last events
_SINK_PATIENCE = 0.2
_LOST = "The lease on this conversation lapsed, and another worker has the run now."
_GIVEN_UP = (
    f"The run was given up, because {runs.MAX_DEATHS} workers in a row died on it without progress. "
    "Look in their logs for the cause, such as a tool that runs out of memory."
)
_BUSY = "This agent serves a stored run. Send to its conversation with sessions.prompt or sessions.follow_up."


class _HandedOverError(AbortedError):
    """This worker is being closed. The run is not over."""


class StoredRun:
    """`on_left_behind` is called, on a timer's thread, if the run was ended while its own thread is stuck."""

    # These are set once there is a row to run.
    _note: runs.Note
    _body: runs.Body
    _history: ConversationState  # as this worker found it
    _sent: Resume  # the deps and keywords of the run, which an answer inherits from the run that paused

    def __init__(self, setup: Setup, stored_id: str, on_left_behind: Callable[[], None]) -> None:
        self.has_left_work = False  # whether a worker should come again
        self.was_alone = self.was_turned_away = False  # for a run on its last try
        self._setup = setup
        self._id = stored_id
        self._on_left_behind = on_left_behind
        self._lease = Lease(setup, Ids(stored_id, stored_id), self)
        self._texts = self._lease.texts
        self._room = rooms.get()
        self._signal = AbortSignal()
        self._log = EventLog(self._texts)
        self._writer = RunWriter(self._lease, self._log, self._fail_for_refusal)
        self._lease.account.patiently = self._writer.patiently
        self._rows: list[RunRow] = []  # the one that began the run, and those that have joined it
        self._questions = Questions(self._lease, self._writer, self._rows, partial(self._save, durable=False))
        self._state: RunState | None = None
        self._beginning = threading.RLock()
        self._is_aborted = self._is_typed = self._has_ended = self._has_timer = False
        self._has_agent = True
        self._has_passed_over_work = False
        self._claimed_at = self._saved_at = time.monotonic()
        self._timeout: float | None = None
        self._is_running = False  # from before the factory is called, until the run has its outcome
        self._left_for: BaseException | None = None  # why the run is left unfinished
        self._refusal: StoreError | None = None  # the one that the run was failed for
        self._is_over = Event()

    def work(self) -> bool:
        """False if another holds the conversation. Raises only if the run is left unfinished, for another worker."""
        try:
            return guarded(self._work, self._leave)
        except AgentStoppedError:
            if self._is_still_open():
                raise
            return True  # it was deleted

    def _work(self) -> bool:
        acquired = self._lease.try_to_acquire()
        if acquired is None:
            return False
        try:
            if self._take_up(acquired):
                self._run(acquired)
            elif runs.left_by_open(acquired.runs):
                self._lease.load(acquired)  # which ends them
        except StoreError as error:
            if error is not self._refusal:
                self._left_for = error
                raise
        if self._left_for is not None and not isinstance(self._left_for, _HandedOverError):
            raise self._left_for
        return True

    def _is_still_open(self) -> bool:
        found = self._setup.store.read_runs(self._id, name=self._rows[0].name) if self._rows else []
        return any(row.is_open or row.takeovers > self._rows[0].takeovers for row in found)

    # Getting to the loop

    def _take_up(self, acquired: Acquired) -> bool:
        """Claim the next run. False if there is none that this worker can have now."""
        rows = runs.next_run(acquired.runs) if acquired.status.has_work else []
        if not rows:
            return False
        leader = runs.claimed(rows[0])
        if leader.sessions_name not in ("", self._setup.name) or not self._enter_room(leader):
            self._has_passed_over_work = True
            return False
        self._log.begin(leader.run_id, acquired.status)
        self._move([leader, *(runs.joined(row, leader) for row in rows[1:])])
        self._writer.write(durable=False)
        if not self._lease.status.running_rows:  # it was cancelled just before the claim
            self._rows.clear()
            return False
        if rows[0].state != "queued":
            with suppress(UnreadableError):  # the records are what counts
                self._log.read_back(self._setup.store, self._id, acquired.status)
        return True

    def _enter_room(self, row: RunRow) -> bool:
        if runs.is_last_try(row):
            self.was_alone = self._room.enter_alone(self, row.sent, self._signal)
            self.was_turned_away = not self.was_alone
            return self.was_alone
        self._room.enter(self, self._signal)
        return True

    def _move(self, rows: list[RunRow]) -> None:
        self._rows[:] = rows
        self._lease.move(*rows)

    def _run(self, acquired: Acquired) -> None:
        try:
            if self._rows[0].deaths >= runs.DEATHS_TO_SKIP_LOADING:
                raise UnreadableError(_GIVEN_UP)
            earlier_response = self._read(acquired)
        except CodecError:
            raise
        except (UnreadableError, ConflictError) as error:
            self._log.take_over((), "")
            return self.finish(error)
        if earlier_response is not None:  # it came through `open`, or only the row's last move was missing
            self._is_typed = True
            shown = self._log.shown
            self._log.take_over(earlier_response.messages, shown.text if shown.turn else earlier_response.text)
            return self.finish(earlier_response)
        if self._rows[0].deaths >= runs.MAX_DEATHS:
            self._end(self._signal._reason or AgentError(_GIVEN_UP))
            return None
        self._claimed_at = self._saved_at = time.monotonic()
        self._timeout, self._is_running = self._body.timeout, True
        agent = None
        try:
            self._sent.check_given_again(self._sent.kw)
            agent = self._setup.new_agent(self._sent.kw)
            self._begin(agent, self._setup.deps_from(self._sent.deps, agent))
        except Exception as error:
            self._has_agent = False
            self._end(as_agent_error(error), agent)  # its sinks are to hear of this
        else:
            self._drive()
        return None

    def _read(self, acquired: Acquired) -> Response | None:
        """Read what was sent, and the history. Returns the response if the request has had one."""
        leader = self._rows[0]
        self._note = runs.note_of(self._texts, leader)
        body = runs.body_of(self._texts, leader)
        if body is None:
            raise UnreadableError(f"The message of run {leader.run_id} is missing from the store.")
        self._body = self._questions.first_body = body
        self._history = self._lease.load(acquired)
        self._questions.requeue_those_that_never_joined(self._history)
        paused = self._lease.read_resume(self._history) if body.message is None else Resume()
        deps = paused.deps if body.deps is None else body.deps
        self._sent = Resume(deps, paused.kw | self._note.kw, self._lease.sessions_name, paused.kw_not_stored)
        if body.cancels:
            self._abort()
        self._lease.loader.recall(self._history, self._note.request_id)
        self._input(deps=None).check_request_id(self._history)
        return self._history.first_response(self._note.request_id)

    def _input(self, deps: object) -> RunInput:
        body = self._body
        is_for_deadline = any(each.expired for each in body.decisions.values())
        request_id = self._note.request_id
        return RunInput(
            body.message,
            deps,
            None,
            request_id,
            body.options,
            body.decisions,
            is_for_deadline=is_for_deadline,
            first_fingerprint=self._note.fingerprint,
        )

    def _begin(self, agent: YiemAgent, deps: object) -> RunState:
        """Make the run's state, with the question and whatever earlier workers have done. It writes nothing."""
        with self._beginning:
            if self._state is not None:  # a timer has ended the run, while this thread was in the factory
                return self._state
            withdrawal = self._questions.withdrawal(self._history, self._note.request_id)
            conversation = self._lease.attach(agent, self._history, withdrawal)
            conversation.stopped = _BUSY
            run_id = self._rows[0].run_id
            state = RunState(agent._settings, conversation, self._input(deps), self, run_id=run_id, signal=self._signal)
            self._state = state
            if self._body.timeout is not None:
                state.timeout = self._body.timeout
            self._timeout = state.timeout
            self._is_typed = agent._settings.output is not None or self._history.output_type is not None
            state.close_earlier_calls()  # ahead of the loop's own call, as their results must come before the question
            self._questions.add_first(state, self._note)
            catch_up(state, self._note.request_id, self._log, is_aborted=self._is_aborted)
            state.take_up_input()
            return state

    def _drive(self) -> None:
        state = self._state
        if state is None or state.outcome is not None:
            return
        try:
            # The sender is elsewhere, so to it this worker's thread is one of the library's.
            scope = (state.settings.thread_scope or nullcontext)()
        except Exception as error:
            self._end(as_agent_error(error))
        else:
            run_in_scope(Run(state).drive(), scope, state.settings, self._end)

    # As the run's host

    @property
    def watchers(self) -> Callable[[events.Event], None]:
        return self._log.add

    def begin(self) -> None:
        # Not by `save`, to which the result "may have run" would be progress. The question is safe in the run's body.
        self._save(durable=False)

    def add_questions(self) -> None:
        if self._state is not None:
            self._questions.check_all(self._state)

    def add_messages(self) -> None:
        if self._setup.closing.is_set():
            raise _HandedOverError("This worker is closing, so another will go on with the run.")
        if not runs.is_last_try(self._rows[0]) and not self._room.may_stay(self):
            self._step_out()
        if self._lease.status.has_prompts:
            self._let_prompts_join()

    def _step_out(self) -> None:
        """For a run that must be alone. If it kills the process meanwhile, that is no death of this one's."""
        self._move(list(map(runs.handed_over, self._rows)))
        self._save(durable=False)
        self._room.leave(self)
        self._room.enter(self, self._signal)
        self._move(list(map(runs.claimed, self._rows)))
        self._save(durable=False)

    def _let_prompts_join(self) -> None:
        state = self._state
        rows = self._writer.patiently(partial(self._setup.store.read_runs, self._id))
        if state is None or any(row.abort_asked for row in rows if row.state == "running"):
            return self._abort()  # and a message that was sent since then must not join
        options = self._body.options or state.options
        sender = runs.sender_of(self._sent.deps, options, self._sent.kw, self._setup.name)
        return self._questions.let_join(state, rows, sender)

    def save(self) -> None:
        unsaved = self._state.conversation.unsaved if self._state else None
        if self._rows[0].deaths and any(map(_has_result, (unsaved or {}).values())):
            self._save(rows=list(map(runs.progressed, self._rows)))
        else:
            self._save()

    def _save(self, *, rows: list[RunRow] | None = None, durable: bool = True) -> None:
        with self._writer.one_write():
            self._questions.replace_checked_bodies()
            self._lease.accept_steps()
            if rows is not None:
                self._move(rows)
            self._writer.write(durable=durable)
        self._saved_at = time.monotonic()

    def finish(self, outcome: Outcome) -> None:
        if self._has_ended:
            return
        self._is_running = False
        if isinstance(outcome, AgentError) and self._is_workers_fault(outcome):
            self._left_for = outcome.__cause__ if _is_interrupt(outcome) else outcome
            return
        try:
            with self._writer.one_write():
                self._add_end(outcome)
                self._store_end()
        except BaseException as error:
            if error is not self._refusal:
                self._left_for = error
            raise
        if isinstance(outcome, AgentError):
            self._log_failure(outcome)
        if self._state is not None and self._state.settings.sinks:  # they have yet to hear of the end, and may hang
            with suppress(RuntimeError):  # the process is out of threads, or is exiting
                call_later(_LAST_EVENTS_GRACE, self._give_up, unless=self._is_over)

    def _store_end(self) -> None:
        try:
            self._let_go()
        except AgentStoppedError:
            # A write that had landed, although we got no answer, has released the lease. So its repeat is refused.
            ours = self._rows[0]
            stored = self._setup.store.read_runs(self._id, name=ours.name)
            if not any(row.has_ended and row.takeovers == ours.takeovers for row in stored):
                raise

    def _add_end(self, outcome: Outcome) -> None:
        saved: tuple[Message, ...] = ()
        self._questions.replace_checked_bodies()
        if self._state is not None:
            conversation = self._state.conversation
            if isinstance(outcome, AgentError) and (_is_refusal(outcome) or not self._has_agent):
                mark_as_refused(self._state)
            saved = conversation.state.since(self._state.first)
            if isinstance(outcome, Response) and outcome.pending:
                self._lease.keep_for_resume(evolve(self._sent, kw_not_stored=[]))
        if isinstance(outcome, AgentError):
            outcome.run_id = self._rows[0].run_id
        else:
            self._lease.drop_parts(*map(runs.body_name, self._rows))
        typed_with = self._sent.kw if self._is_typed else None
        rows = [runs.ended(self._texts, row, outcome, typed_with=typed_with) for row in self._rows]
        self._log.end(outcome, saved)
        self._lease.accept_steps()
        self._move(rows)
        self._has_ended = True

    def _log_failure(self, error: AgentError) -> None:
        if isinstance(error, BudgetError):  # nothing is broken, and it comes again with each message
            log.warning("Stored run %s of conversation %r was stopped. %s", self._rows[0].run_id, self._id, error)
            return
        log.error("Stored run %s of conversation %r failed", self._rows[0].run_id, self._id, exc_info=error)

    def _is_workers_fault(self, error: AgentError) -> bool:
        has_lost_the_store = self._writer.has_given_up or not self._lease.may_hold
        return has_lost_the_store or isinstance(error, _HandedOverError) or _is_interrupt(error)

    # Ending

    def _end(self, ending: Ending, agent: YiemAgent | None = None, *, patience: float | None = None) -> Outcome:
        """Any thread may call this, and the first decides. A run needs an agent even to fail."""
        with self._beginning:
            state, is_usable = self._state, True
            if state is None:
                is_usable = agent is not None and agent._conversation.is_unused
                state = self._begin(agent if agent and is_usable else _agent_that_never_runs(), deps=None)
        # An abort holds also if the agent could not be built, as there is then nothing left that the run was to do.
        is_our_abort = self._is_aborted and (ending is self._signal._reason or not self._has_agent)
        if is_our_abort:
            ending = aborted_conclusion(state.events.shown.text)
            self._questions.set_aside_unchecked(state, has_own_agent=is_usable)
        return state.end(ending, patience=patience)

    def _give_up(self) -> None:
        self._has_agent = self._state is not None
        try:
            self._end(self._signal._reason or AbortedError(ABORTED), patience=_SINK_PATIENCE)
            self._leave()
        except AgentError as error:
            log.warning("A stored run of %r was left unfinished: %s", self._id, error)
        finally:
            self._on_left_behind()

    def _fail_for_refusal(self, error: StoreError) -> None:
        """If the database takes the run's end from its last saved step, it is the new step that it refuses.

        An error that is no refusal may pass, so it fails only a run that is aborted or out of time.
        """
        is_to_end = self._is_aborted or self._timeout_error() is not None
        if not self._rows or not (is_to_end or isinstance(error, WriteRefusedError)):
            return
        error.run_id = self._rows[0].run_id
        try:
            fail_from_last_saved_step(self._setup, self._lease, self._rows[0], error, probe=not is_to_end)
        except StoreError:
            return
        self._has_ended, self._refusal = True, error
        self.has_left_work = self._lease.status.has_work
        self._log_failure(error)
        raise error

    def _let_go(self) -> None:
        self._writer.let_go(ends_run=self._has_ended, after_lingering=partial(self._room.leave, self))
        # Work that this worker could not take up, or not store, would only come straight back to it.
        may_go_on = not self._has_passed_over_work and not isinstance(self._left_for, StoreError)
        self.has_left_work = may_go_on and self._lease.status.has_work

    def _leave(self) -> None:
        """Whatever has happened, this worker holds nothing afterwards."""
        try:
            with self._beginning:
                if self._state is not None and self._state.outcome is None:
                    interrupted = as_agent_error(KeyboardInterrupt())
                    self._state.end(interrupted)
                self._is_running = False
            # An interrupt counts as a death, since it may be the message's doing, as a call of `sys.exit` is.
            is_in_good_order = isinstance(self._left_for, StoreError | _HandedOverError)
            if is_in_good_order and not self._has_ended:
                self._move(list(map(runs.handed_over, self._rows)))
            self._let_go()
        finally:
            # Until the store knows that a last try is over, a death of this process would still be blamed on it.
            # So it stays in the room until its lease stops lingering (`_let_go`). Others wait no longer than usual.
            if not (self._lease.is_lingering and self._room.is_alone(self)):
                self._room.leave(self)
            self._is_over.set()

    # For the lease

    def on_status(self, status: Status) -> None:
        if self._rows and status.aborted_run == self._rows[0].run_id:
            self._abort()

    def _abort(self) -> None:
        if not self._signal.aborted:
            self._is_aborted = True
            self._signal.abort(AbortedError(ABORTED))

    def on_lost(self) -> None:
        self._signal.abort(AgentStoppedError(_LOST))
        self._give_up_soon()

    def on_tick(self) -> None:
        if not self._is_running:
            return
        self._writer.flush_if_due()
        if error := self._timeout_error():
            self._signal.abort(error)
        if self._signal.aborted:
            self._give_up_soon()

    def _timeout_error(self) -> AgentTimeoutError | None:
        """None while the run has time left."""
        now, timeout = time.monotonic(), self._timeout
        if timeout is not None and now - self._claimed_at >= timeout:
            return AgentTimeoutError(f"The run timed out after {timeout} s. Give it a longer timeout.")
        if timeout is None and now - self._saved_at >= LONGEST_SILENCE:
            silence = f"The run timed out, as it saved no step for {LONGEST_SILENCE / 60:g} minutes."
            return AgentTimeoutError(f"{silence} If a step may take that long, give the run a timeout.")
        return None

    def _give_up_soon(self) -> None:
        if self._is_running and not self._has_timer:
            call_later(_ABORT_GRACE, self._give_up, unless=self._is_over)
            self._has_timer = True


def _agent_that_never_runs() -> YiemAgent:
    return YiemAgent(lambda request: "")


def _has_result(step: Step) -> bool:
    return bool(step.results or step.waits) or (step.inner is not None and _has_result(step.inner.step))


def _is_interrupt(error: Exception) -> bool:
    return error.__cause__ is not None and not isinstance(error.__cause__, Exception)


def _is_refusal(error: AgentError) -> bool:
    """Whether the provider or the application's code would not have the question. The rest may pass."""
    if isinstance(error, LLMError):
        return not error.retryable
    return not isinstance(error, AgentTimeoutError | AbortedError | LimitError | OutputError | StoreError)
