"""The state of one run: what it has saved and spent, and its one outcome.

Theory of operation

A run is open until someone calls `end`, and ended from then on. While it is open, its own thread changes the
conversation through `commit`. Usually that thread also ends it, with the value that `Run.drive` returns.

But Python cannot kill a thread, and the run's thread may be stuck in user code, or be a stream that nobody reads. So
any thread may call `end`: a timer after an abort, or a caller of `stop_agent`. The first call decides the outcome,
gives each open tool call a result, and sends the closing events. If the run's own thread wakes up later, `commit`
raises and its events are dropped, so it cannot disturb the run that has taken its place.

The state's lock makes `commit` and `end` exclude each other, and the host is called under it. Events are sent outside
it, under the sinks' lock. A sink may end the run, so the order is the sinks' lock first, and then this one. The
scheduler's lock is never held while either is taken.
"""

import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from attrs import evolve, frozen

from .._base.fork import this_process
from .._base.logs import log
from .._llm.formats.options import _NOT_FOR_THE_BODY, with_extra_body
from ..errors import AbortedError, AgentError, LimitError, describe
from ..messages import AssistantMessage, Message, UserMessage, sealed
from ..models import NO_USAGE, LLMUsage, add_costs
from ..results import Response
from ..run import AbortSignal, RunContext
from ..tools._arguments import is_json
from ..tools._execution import Execution
from .conversation import Account, Charge, Conversation, Kept, response_of
from .emitter import Emitter
from .host import Host
from .inputs import RunInput, name_of_type
from .settings import Settings
from .steps import Answer, Begin, Pause, SentWith, Step
from .waiting import AnsweredElsewhereError
from .window import WindowFacts

FORKED = "This run belongs to the parent process, and the fork left it there. Send the message again."

# A step with one of these parts shows that the run has done something, so it also records that the run began.
_PROGRESS = frozenset(("messages", "decided", "started", "waits", "inner", "results", "answer"))


@frozen
class Conclusion:
    """What a run has arrived at, before it is saved."""

    text: str
    stop_reason: str
    message: Message | None = None  # the answer, for the history
    output: Any = None
    pause: Pause | None = None


Outcome: TypeAlias = Response | AgentError
Ending: TypeAlias = Conclusion | Outcome


class Accounted(NamedTuple):
    """A run in a stored conversation."""

    run: "RunState"
    account: Account


class RunState:
    def __init__(
        self,
        settings: Settings,
        conversation: Conversation,
        given: RunInput,
        host: Host,
        *,
        streaming: bool = False,
        run_id: str | None = None,
        signal: AbortSignal | None = None,
    ) -> None:
        self.host = host
        self.given = given
        self.parent = given.parent._state if given.parent else None  # the run whose tool asked for this one
        self.settings = settings
        self.conversation = conversation
        self.signal = signal or AbortSignal()
        self.events = Emitter(settings.sinks, is_streamed=streaming, watchers=host.watchers)
        deps, self.options, self.timeout = _inherited(given, conversation)  # the host may set another timeout
        self.context = self.events.run = RunContext(
            deps=deps,
            signal=self.signal,
            run_id=run_id or os.urandom(8).hex(),
            session_id=conversation.state.stored_id or conversation.state.session_id,
            event_sink=self.events.emit,
            _state=self,
        )
        self.outcome: Outcome | None = None
        self.usage = NO_USAGE
        self.cost: float | None = None
        self.turns = 0  # how many times the model has been asked
        self.resume_keeps_turns = False  # whether a resume goes on counting, and does not begin anew
        self.first = conversation.state.length  # the position of the run's first message
        self.executions: list[Execution] = []  # the calls that are running on other threads
        # Scratch space for context steps, which are shared among runs and so can keep nothing themselves.
        self.memo: dict[object, Any] = {}
        # These need no record of their own, and are saved with the next step.
        self.begin: Begin | None = None
        self.window: WindowFacts | None = None
        self.mends: tuple[str, ...] | None = None
        self._unsaved_usage = NO_USAGE
        self._unsaved_cost: float | None = None
        self._unsaved_by_model: dict[str, Charge] = {}  # what its account has yet to hear of
        self.process = this_process()
        self._lock = threading.RLock()

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history, with the messages that the model has yet to answer."""
        return self.conversation.state.with_staged

    def messages_to_send(self) -> tuple[Message, ...]:
        """`messages` without the refused questions, but for those that this run was asked to go on with."""
        history = self.conversation.state
        if not history.refused_in_all:
            return self.messages
        asked_again = history.refused_last if self.given.goes_on(history) else 0
        at = len(history.messages) - asked_again
        return (*_without_refused(history.messages[:at]), *self.messages[at:])

    def open(self) -> None:
        with self._lock:
            self._check_open()
            # In a forked child, the parent's run may have left these behind.
            self.conversation.amend(staged=())
            self.close_earlier_calls()
            self.host.begin()

    def close_earlier_calls(self) -> None:
        """Give a result to the calls that an earlier run left open, and that this one is not going to run."""
        is_new = self.given.message is not None and not self.conversation.state.request(self.given.request_id)
        self.conversation.close_interrupted_calls("an abort" if is_new else "a crash")

    def check_process(self) -> None:
        """A forked child can inherit a run in progress: a suspended stream, or under gevent any run."""
        if not self.process.is_current:
            raise AbortedError(FORKED)

    def _check_open(self) -> None:
        if self.outcome is not None:
            raise AbortedError("The run has already ended.")

    def take_up_input(self) -> bool:
        """Note what the caller sent, for the first step. True if the model has already had a turn at this request."""
        given = self.given
        is_repeat = given.request_id in self.conversation.state.unanswered  # its first run failed part way
        output_type = None if given.output is None else name_of_type(given.output_type)
        goes_on = given.goes_on(self.conversation.state)
        position = None if goes_on else self.conversation.state.length
        self.begin = Begin(given.request_id, given.fingerprint, goes_on, output_type, self._sent_with(), position)
        if given.output is not None:
            self.conversation.output_type = given.output_type
        history = self.conversation.state
        return is_repeat and any(each.role == "assistant" for each in history.since(history.run_first))

    def _sent_with(self) -> SentWith | None:
        options, not_stored = self.options, []
        if self.context.deps is not None:
            not_stored.append("deps")
        if not is_json(options) or not _NOT_FOR_THE_BODY.isdisjoint(with_extra_body(options)):  # a user's own key
            options = {}
            not_stored.append("options")
        if not (options or not_stored) and self.timeout is None:
            return None
        return SentWith(options, self.timeout, tuple(not_stored))

    @property
    def has_max_cost(self) -> bool:
        """Whether what this run spends counts towards a `max_cost`: its own, or that of a run above it."""
        return self.settings.limits.max_cost is not None or (self.parent is not None and self.parent.has_max_cost)

    def check_limits(self) -> None:
        """Before each turn. What a child spends is its parent's too, so it also stops at its parent's limits."""
        turns = self.turns
        if self.given.is_for_deadline:  # or a model that sleeps again and again would never be stopped
            turns = max(turns, self.conversation.state.turns_with_nobody_there())
        reached: list[tuple[str, float, float | None]] = [("max_turns", turns, self.settings.limits.max_turns)]
        run: RunState | None = self
        while run is not None:
            limits = run.settings.limits
            reached.append(("max_tokens", run.usage.input_tokens + run.usage.output_tokens, limits.max_tokens))
            reached.append(("max_cost", run.cost or 0, limits.max_cost))
            run = run.parent
        for name, used, limit in reached:
            if limit is not None and used >= limit:
                is_final = name == "max_turns" and self.resume_keeps_turns
                advice = "" if is_final else ", or go on with resume_agent"
                raise LimitError(f"The run reached {name}={limit} with no answer. Raise it in Limits{advice}.")

    def stage(self, *messages: Message) -> None:
        """Add users' messages to what the model is sent. They are saved together with its next reply."""
        with self._lock:
            self._check_open()
            self._stamp(messages)
            self.conversation.amend(staged=self.conversation.state.staged + messages, staged_in=self.process)

    def _stamp(self, messages: tuple[Message, ...]) -> None:
        """In place, as they are the library's own copies, and a new copy would have to be serialised anew."""
        for message in messages:
            object.__setattr__(message, "run_id", self.context.run_id)

    def spend(self, usage: LLMUsage, cost: float | None = None, model: str = "") -> None:
        """It is in the totals of this run and of all above it, and goes to the account of one of them."""
        payer = self._payer()
        run: RunState | None = self
        while run is not None:
            with run._lock:
                run.usage += usage
                run.cost = add_costs(run.cost, cost)
                run._unsaved_usage += usage
                run._unsaved_cost = add_costs(run._unsaved_cost, cost)
                if run is payer and (cost or usage != NO_USAGE):
                    run._unsaved_by_model[model] = run._unsaved_by_model.get(model, Charge()).plus(usage, cost)
            run = run.parent

    def _accounted(self) -> list[Accounted]:
        """Those among this run and the runs above it that are stored and still open, the outermost first."""
        above = [] if self.parent is None else self.parent._accounted()
        if self.conversation.account is None or self.outcome is not None:
            return above
        return [*above, Accounted(self, self.conversation.account)]

    def _payer(self) -> "RunState | None":
        """Whoever asked first pays, but an owner rather than nobody."""
        accounted = self._accounted()
        owned = [each for each in accounted if each.account.has_owner]
        return (owned or accounted)[0].run if accounted else None

    def request_keeper(self) -> Accounted | None:
        """The nearest run only, so that a request is erased with the conversation that it holds."""
        accounted = self._accounted()
        return accounted[-1] if accounted and accounted[-1].account.keeps_requests else None

    def check_budgets(self, has_prices: Callable[[], bool]) -> bool:
        """Before each model call. Returns whether any applies."""
        has_budget = False
        for run, account in self._accounted():
            with run._lock:
                if run._unsaved_by_model:  # for other workers to see, and for a crash
                    run.commit()
            has_budget |= account.check_budget(run, has_prices)
        return has_budget

    def commit(self, **parts: Any) -> None:
        """Save a `Step` with these parts. Staged messages and usage that is not saved yet go into the same record."""
        self.check_process()
        with self._lock:
            self.add_step(**parts)
            self.host.save()

    def add_step(self, **parts: Any) -> None:
        """As `commit`, but it is stored only with the host's next write."""
        with self._lock:
            self._check_open()
            self._stamp((*parts.get("messages", ()), *parts.get("results", ())))
            if "messages" in parts:
                parts["messages"] = self.conversation.state.staged + parts["messages"]
                self.events.shown.pieces.clear()
            if self.begin is not None and not _PROGRESS.isdisjoint(parts):
                parts["begin"], self.begin = self.begin, None
                self.conversation.kept = evolve(self.conversation.kept, deps=self.context.deps, options=self.options)
            if self.window is not None and self.window != self.conversation.state.window:
                parts["window"] = self.window
            if self.mends is not None and self.mends != self.conversation.state.mends:
                parts["mends"] = self.mends
            step = Step(usage=self._unsaved_usage, cost=self._unsaved_cost, **parts)
            self._unsaved_usage, self._unsaved_cost = NO_USAGE, None
            if self._unsaved_by_model and self.conversation.account is not None:
                self.conversation.account.add_spend(self.conversation.state.step_count, self._unsaved_by_model)
                self._unsaved_by_model = {}
            self.conversation.add(step)

    def record_start(self, call_id: str, **parts: Any) -> bool:
        """A call may run only if this returns True, so that a crash can never lead to its running twice."""
        if self.signal.aborted:
            return False
        may_run = False
        with self._lock:
            started_before = self.conversation.state.started
            try:
                self.commit(started=call_id, **parts)
                may_run = not self.signal.aborted  # the store's answer may have brought an abort
            finally:
                if not may_run and self.outcome is None:  # we know that it will not run, and its result should say so
                    self.conversation.amend(started=started_before)
        return may_run

    def end(self, ending: Ending, *, patience: float | None = None) -> Outcome:
        """End the run with `ending`, unless it has already ended. `patience` bounds the wait for a stuck sink."""
        if not self.process.is_current:
            return AbortedError(FORKED)
        with self._lock:
            if self.outcome is None:
                self.outcome = self._finish(ending)
        self.events.close(self.outcome, self.conversation.state.since(self.first), patience)
        return self.outcome

    def _finish(self, ending: Ending) -> Outcome:
        """Add the last steps, and have the host store them."""
        outcome: Outcome
        try:
            outcome = self._add_answer(ending) if isinstance(ending, Conclusion) else ending
        except Exception as error:
            outcome = as_agent_error(error)
        if isinstance(outcome, AgentError):
            self._fail(outcome)
        try:
            self.host.finish(outcome)
        except Exception as error:
            if isinstance(outcome, Response):
                return self._as_this_runs(as_agent_error(error))
            log.warning("Could not save the end of a failed run: %s", error)
        return outcome

    def _add_answer(self, conclusion: Conclusion) -> Response:
        if conclusion.pause is None and self.conversation.state.open_calls:
            self._call_off_batch()
        stop_reason = conclusion.stop_reason
        if conclusion.pause is not None:
            pending = self.conversation.state.after([Step(pause=conclusion.pause)]).pending
            stop_reason = "needs_approval" if any(each.kind == "approval" for each in pending) else "waiting"
        answer = Answer(self.context.run_id, conclusion.text, stop_reason, self.usage, self.cost, self.first)
        messages = {"messages": (conclusion.message,)} if conclusion.message else {}
        self.add_step(answer=answer, pause=conclusion.pause, **messages)
        if conclusion.pause is None:
            self.conversation.kept = Kept()
        state = self.conversation.state
        response = response_of(answer, state.since(self.first), state.pending)
        response.output = conclusion.output
        return response

    def _call_off_batch(self) -> None:
        """An answer has come before the last calls have their results, as after an abort. Decisions are still kept."""
        if self.conversation.state.pause is not None:
            self.add_step(decided=self.conversation.state.decided_with(self.given.decisions))
        self.add_step(results=self.conversation.state.interrupted_results("an abort"))

    def _keep_expiries(self) -> None:
        """Nobody would send them again, so calls that have expired must not go on waiting because this run failed."""
        history = self.conversation.state
        waiting = {each.key for each in history.waiting_calls()}
        expired = {key: answer for key, answer in self.given.decisions.items() if key in waiting}
        if history.pause is None or not expired:
            return
        if waiting - expired.keys():
            self.add_step(pause=evolve(history.pause, answers=history.answers | expired))
        else:
            self.add_step(decided=history.decided_with(expired))

    def _fail(self, error: AgentError) -> None:
        self.signal.abort(error)  # tools on other threads must hear of it
        # Somebody asked for an abort, so no call of the batch is to run later. An interrupt or a stop is no such wish.
        is_called_off = type(error) is AbortedError and error.__cause__ is None
        text = self.events.shown.text
        if self.given.is_for_deadline and not isinstance(error, AnsweredElsewhereError):
            self._keep_expiries()
        if results := self.conversation.state.interrupted_results("an abort" if is_called_off else "a failure"):
            self.add_step(results=results)
        elif isinstance(error, AbortedError) and text.strip():
            self._add_answer(aborted_conclusion(text))
        elif self._unsaved_usage != NO_USAGE or self._unsaved_cost:
            self.add_step()
        self.conversation.amend(staged=())
        self._as_this_runs(error)

    def _as_this_runs(self, error: AgentError) -> AgentError:
        error.run_id, error.usage, error.cost = self.context.run_id, self.usage, self.cost
        return error


def _without_refused(messages: tuple[Message, ...]) -> Iterator[Message]:
    """The answer to a refused question, which no model gave, goes with it."""
    is_refused = False
    for message in messages:
        follows_refused = is_refused
        is_refused = isinstance(message, UserMessage) and message.refused
        if not is_refused and not (follows_refused and message.role == "assistant"):
            yield message


def aborted_conclusion(text: str) -> Conclusion:
    """The text that a reader had been shown when the run was stopped, as its answer."""
    return Conclusion(text, "aborted", sealed(AssistantMessage(text, stop_reason="aborted")))


def _inherited(given: RunInput, conversation: Conversation) -> tuple[Any, dict[str, Any], float | None]:
    """A run's deps, options and timeout. What it was not given comes from the exchange that it goes on with."""
    deps, options, timeout = given.deps, given.options, None
    sent_with = conversation.state.sent_with
    if sent_with is not None and given.goes_on(conversation.state):
        timeout = sent_with.timeout
        if deps is None:
            deps = conversation.kept.deps
        if not options:
            earlier = conversation.kept.options or sent_with.options
            options = {name: value for name, value in earlier.items() if name != "tool_choice"}  # for a first turn only
    if deps is None and given.parent is not None:
        deps = given.parent.deps
    return deps, options, timeout


def as_agent_error(error: BaseException) -> AgentError:
    """The error that a run ends in, when `error` was raised inside it."""
    if isinstance(error, AgentError):
        return error
    if isinstance(error, Exception):
        wrapped = AgentError(f"The run failed: {describe(error)}")
    else:
        wrapped = AbortedError(f"The run was interrupted by {describe(error)}.")
    wrapped.__cause__ = error
    return wrapped
