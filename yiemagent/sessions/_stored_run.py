"""One worker's attempt at a stored run, under a lease that it has just taken.

Theory of operation

A job in the store is waiting, running or done. A worker marks the next one as running, builds an agent for it, and runs
the ordinary loop on its own thread. It differs from `ask_agent` in four ways, which are the hooks of `StoredRun` here:

- The message is saved before the model is asked, under its request id. From then on the records alone say how far the
  run has come. So a worker that finds a job already running just repeats that request, and the loop goes on from the
  last saved step, as it does for any repeat. That is a *takeover*.
- Between turns, it takes further prompts from the store, and leaves off if its `Sessions` is being closed.
- It looks for an abort before each tool call, and an abort ends it with the text so far as its answer.
- At the end the job is marked as done, in one write with the last event. If the end was the worker's fault and not the
  message's (a lost lease, a store that is away, an interrupt), the job stays running, for another worker.

Every write is refused unless this worker still holds the lease, so a job is done only once. A timer may end a run whose
thread is stuck. `_finishing` keeps that thread, should it come back, from giving up the lease before the end is stored.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from attrs import evolve, frozen

from .. import events
from .._base.logs import log
from .._base.threads import Event, guarded
from .._run.conversation import ConversationState
from .._run.inputs import RunInput
from .._run.state import Conclusion, Ending, Outcome, RunState, as_agent_error
from .._run.steps import Begin
from ..agent import YiemAgent, scheduler_of
from ..errors import AbortedError, AgentError, AgentStoppedError
from ..messages import AssistantMessage, Message, sealed
from ..results import Response
from ..run import raise_if_aborted
from ..tools._lifecycle import MAY_HAVE_RUN, NOT_RUN
from ._backend import Backend
from ._event_codec import dump
from ._event_log import EventLog
from ._jobs import body_of, can_join, in_order, note_of, with_note
from ._lease import ABORTED, Lease
from ._records import UnreadableError
from .extended import StoredJob
from .store import StoreError

_MAX_TAKEOVERS = 3


@frozen
class Setup:
    """What a `Sessions` was built with."""

    backend: Backend
    factory: Callable[..., YiemAgent]
    load_deps: Callable[[Any], Any] | None
    lease_seconds: float
    closing: Event

    def deps_from(self, stored: Any, agent: YiemAgent | None = None) -> Any:
        """On a worker, give the run's `agent`: loading may use an ORM, and so belongs in its `thread_scope`."""
        if stored is None or self.load_deps is None:
            return stored
        thread_scope = scheduler_of(agent).settings.thread_scope if agent is not None else None
        with (thread_scope or nullcontext)():
            return self.load_deps(stored)


class _HandedOverError(AbortedError):
    """This worker is being closed. The run is not over."""


def run_next_job(setup: Setup, lease: Lease) -> None:
    store = setup.backend.require("A stored run")
    status = store.poll([lease.session_id])[lease.session_id]
    if status.has_work and (jobs := in_order(store.read_jobs(lease.session_id))):
        running = [job for job in jobs if job.state == "running"] or jobs[:1]
        run_id = note_of(running[0]).run_id or os.urandom(8).hex()
        event_log = EventLog(setup.backend, lease, status, run_id)
        guarded(StoredRun(setup, lease, running, event_log, run_id).run, event_log.stop)


class StoredRun:
    def __init__(self, setup: Setup, lease: Lease, jobs: list[StoredJob], event_log: EventLog, run_id: str) -> None:
        self.run_id = run_id
        self._setup = setup
        self._store = setup.backend.require("A stored run")
        self._lease = lease
        self._jobs = jobs  # the one that began the run, and those that have joined it
        self._log = event_log
        self._is_takeover = jobs[0].state == "running"
        self._is_aborted = jobs[0].is_aborted
        self._is_typed = self._is_finished = False
        self._state: RunState | None = None
        self._end_failure: StoreError | None = None
        self._finishing = threading.RLock()

    def run(self) -> None:
        """Raises only if the job is left unfinished, for another worker."""
        try:
            self._run_and_finish()
        except AgentError:
            was_deleted = self._lease.is_closed and self._job_as_stored() is None
            if not was_deleted:
                raise

    def _job_as_stored(self) -> StoredJob | None:
        return next(iter(self._store.read_jobs(self._lease.session_id, name=self._jobs[0].name)), None)

    def _run_and_finish(self) -> None:
        if self._is_takeover:
            self._log.read_back()
        try:
            outcome = self._run()
        except Exception as error:
            if self._is_workers_fault(error):
                raise
            outcome = as_agent_error(error)
        self.finish(outcome)
        if self._end_failure and self._is_takeover:  # `work` takes over from itself at once, but must not for ever
            raise self._end_failure
        if not self._is_finished and isinstance(outcome, AgentError) and not self._setup.closing.is_set():
            raise outcome.__cause__ if _is_interrupt(outcome) and outcome.__cause__ else outcome

    def _run(self) -> Outcome:
        job, note = self._jobs[0], note_of(self._jobs[0])
        history = self._lease.load()
        self._lease.loader.recall(history, note.request_id)
        body = body_of(job)
        RunInput(body.message, None, None, note.request_id, None, body.decisions).check_request_id(history)
        if response := history.first_response(note.request_id):  # only the mark that it is done was missing
            response.replayed, self._is_typed = False, True
            self._log.take_over(response.messages, self._log.turn_text if self._log.turn else response.text)
            return response
        self._claim(history)
        # Only now is the application's code called: if it kills the worker, the takeover has been counted.
        agent = self._setup.factory(**note.kw)
        deps = self._setup.deps_from(body.deps, agent)
        self._lease.attach(agent, history)
        self._is_typed = scheduler_of(agent).settings.output is not None or history.output_type is not None
        self._lease.before_save = self._log.flush
        self._log.start()
        given = RunInput(body.message, deps, None, note.request_id, body.options, body.decisions, stored=self)
        return scheduler_of(agent).ask(given, body.timeout)

    def _claim(self, history: ConversationState) -> None:
        """Mark the job as running, and count the workers that have died on it since it last moved on."""
        note = note_of(self._jobs[0])
        # A reply does not count: a model that repeats a call which kills each worker would always be making progress.
        results = [*self._saved_messages(history), *history.results.values()]
        progress = sum(each.role == "tool" and each.text not in (MAY_HAVE_RUN, NOT_RUN) for each in results)
        takeovers = note.takeovers + self._is_takeover if progress == note.progress else 0
        if takeovers >= _MAX_TAKEOVERS + self._is_aborted:  # one more worker may try to record an abort
            raise AgentError(
                f"The run was given up, because {_MAX_TAKEOVERS} workers in a row died on it, or lost the store, "
                "without progress. Look in their logs for the cause, such as a tool that runs out of memory."
            )
        self._jobs[0] = with_note(self._jobs[0], "running", run_id=self.run_id, takeovers=takeovers, progress=progress)
        self._write(self._jobs[:1])

    def _write(self, jobs: Sequence[StoredJob]) -> None:
        if not self._log.flush(jobs):
            raise AgentStoppedError("The lease on this conversation lapsed, and another worker has the run now.")

    def _saved_messages(self, history: ConversationState) -> tuple[Message, ...]:
        has_begun = note_of(self._jobs[0]).request_id in history.unanswered
        return history.since(history.run_first) if has_begun else ()

    def _replies(self, history: ConversationState) -> list[Message]:
        return [each for each in self._saved_messages(history) if each.role == "assistant"]

    def _unsaved_text(self, history: ConversationState) -> str | None:
        """The text of a turn whose reply was not saved. None if there is no such turn."""
        is_unsaved = self._log.turn is not None and self._log.turn.turn > len(self._replies(history))
        return self._log.turn_text if is_unsaved else None

    # What the run's state calls

    def begin(self, state: RunState) -> None:
        self._state = state
        for job in self._jobs:
            self._save_message(state, job)
        history = state.conversation.state
        if note_of(self._jobs[0]).request_id in history.unanswered:
            state.first, state.usage, state.cost = history.run_first, history.run_usage, history.run_cost
        replies = self._replies(history)
        state.turns = len(replies)
        if self._is_takeover:
            unsaved = self._unsaved_text(history)
            saved = replies[-1].text if replies and unsaved is None else ""
            self._log.take_over(self._saved_messages(history), unsaved if unsaved and self._is_aborted else saved)
        if self._is_aborted:
            self._abort(state)

    def _abort(self, state: RunState) -> None:
        self._is_aborted = True
        state.signal.abort(AbortedError(ABORTED))

    def _save_message(self, state: RunState, job: StoredJob) -> None:
        note = note_of(job)
        if state.conversation.state.request(note.request_id) is None and (message := body_of(job).message):
            state.begin = Begin(note.request_id, note.fingerprint, resumed=job is not self._jobs[0])
            state.commit(messages=(message,))

    def between_turns(self, state: RunState) -> None:
        if self._setup.closing.is_set():
            raise _HandedOverError("This worker is closing, so another will go on with the run.")
        jobs = self._store.read_jobs(self._lease.session_id)
        if any(job.is_aborted for job in jobs if job.state == "running"):  # a message sent since then must not join
            self._abort(state)
            raise_if_aborted(state.signal)
        for job in jobs:
            if job.lane == "input" and job.state == "waiting":
                self._lease.recall(request_id := note_of(job).request_id)
                if not can_join(job, self._jobs[0]) or state.conversation.state.request(request_id):
                    break  # and those behind it keep their place
                self._jobs.append(with_note(job, "running"))
                self._write(self._jobs[-1:])
                self._save_message(state, job)

    def before_call(self, state: RunState) -> None:
        """The keeper looks only now and then, and a user who has pressed Stop expects no further tool to begin."""
        if (job := self._job_as_stored()) and job.is_aborted:
            self._abort(state)

    def on_event(self, event: events.Event) -> None:
        outcome = self._state.outcome if self._state else None
        is_last = isinstance(event, events.RunEndEvent | events.ErrorEvent) and outcome is not None
        if not is_last and not (isinstance(outcome, AgentError) and self._is_workers_fault(outcome)):
            self._log.add(event)

    def conclude(self, state: RunState, ending: Ending) -> Ending:
        is_aborted = self._is_aborted or self._lease.was_aborted
        if not (is_aborted and isinstance(ending, AbortedError)) or self._is_workers_fault(ending):
            return ending
        text = self._unsaved_text(state.conversation.state) or ""
        if state.conversation.state.request(state.given.request_id) is None:
            state.take_up_input()  # a decision that was aborted before any of its calls began
        if results := state.conversation.state.interrupted_results(even_if_paused=True):
            state.commit(results=results)
        return Conclusion(text, "aborted", sealed(AssistantMessage(text, stop_reason="aborted")))

    def finish(self, outcome: Outcome) -> None:
        """Mark the jobs as done. Whichever thread ends the run calls this, and the worker's own does so again."""
        with self._finishing:
            if self._is_finished or (isinstance(outcome, AgentError) and self._is_workers_fault(outcome)):
                return
            is_stored = self._store_end(outcome)
        if is_stored and isinstance(outcome, AgentError):
            log.error("Stored run %s of conversation %r failed", self.run_id, self._lease.session_id, exc_info=outcome)

    def _store_end(self, outcome: Outcome) -> bool:
        if self._state is None:  # no loop ran, so nothing else has ended what an earlier worker began
            self._log.take_over((), self._log.turn_text if isinstance(outcome, Response) else "")
        if isinstance(outcome, Response):
            done = [evolve(with_note(job, "done", is_typed=self._is_typed), body="") for job in self._jobs]
            last: list[events.Event] = [events.RunEndEvent(outcome)]
        else:
            outcome.run_id = self.run_id
            done = [with_note(job, "done", error=dump(outcome)) for job in self._jobs]
            last = [events.ErrorEvent(outcome), events.RunEndEvent(error=outcome)]
        self._log.stop()
        self._is_finished = True
        try:
            return self._log.flush(done, last)
        except StoreError as error:
            log.warning("Could not store the end of a run, so another worker will finish it: %s", error)
            self._end_failure = error
            return False

    def _is_workers_fault(self, error: Exception) -> bool:
        if isinstance(error, StoreError):
            return not isinstance(error, UnreadableError)
        if self._state is not None and self._state.conversation.state.first_response(self._state.given.request_id):
            return True  # the error came while the answer was being saved, so the next worker is to deliver that
        return isinstance(error, _HandedOverError) or _is_interrupt(error) or self._lease.is_closed


def _is_interrupt(error: Exception) -> bool:
    return error.__cause__ is not None and not isinstance(error.__cause__, Exception)
