"""One run, from a message to its outcome. There is no thread or queue here: every entry point drives `Run.steps`.

The generators yield nothing. A `yield` marks a point at which a stream may hand the events so far to its caller.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from itertools import count
from typing import Any

from attrs import evolve

from ._base.sealed import seal
from ._llm.attempt import Attempt
from ._llm.calling import call_model
from ._llm.formats.request import format_request
from ._run.batch import Batch
from ._run.conversation import error_result
from ._run.inputs import RunInput
from ._run.state import RunState
from ._run.steps import Begin, Pause
from ._run.window import Window
from .errors import AbortedError, AgentError, LimitError, LLMError, OutputError, describe
from .events import ReasoningDeltaEvent, RetryEvent, RunStartEvent, TextDeltaEvent, TurnEndEvent, TurnStartEvent
from .history import paired, to_message
from .limits import MAX_BATCH_CALLS, MAX_OUTPUT_ATTEMPTS, backoff
from .messages import AssistantMessage, Message, TextContent, UserMessage, calls_of, sealed
from .models import NO_USAGE, add_costs, cost_of
from .results import AgentToolResult, Response
from .run import raise_if_aborted
from .tools._lifecycle import CallSite, refusal
from .tools._validation import InvalidArguments
from .tools.outcomes import AgentToolCallBatch, ImmediateOutcome
from .tools.state import AgentContext, AgentState

_RECEIVED = "Answer received. If another call beside it failed, deal with that and answer again."


def prepare_context(state: AgentState | AgentContext) -> AgentContext:
    """The default: the system prompt, the whole history and every tool. The loop then fits that to the window."""
    return AgentContext(state.system_prompt, state.messages, state.tools)


def format_msg_for_llm(context: AgentContext) -> dict[str, Any]:
    """The default: an OpenAI chat request, made of fresh dicts that are yours to change."""
    return format_request(context.system_prompt, context.messages, context.tools)


class Run:
    """`join` returns the prompts that have come since, and that this run should answer too."""

    def __init__(self, order: RunInput, ledger: RunState, join: Callable[[], tuple[Message, ...]]) -> None:
        settings = self._settings = ledger.settings
        self._order = order
        self._ledger = ledger
        self._join = join
        self._conversation = ledger.conversation
        self._options = order.options
        reply_tokens = order.options.get("max_tokens") or order.options.get("max_completion_tokens")
        self._window = Window(self._conversation.window, settings.model, reply_tokens)
        self._memo: dict[object, Any] = {}
        self._answer_tool: str | None = None
        self._bad_answers = 0
        # An invalid answer in text and our complaint: the model sees them, and history does not.
        self._correction: tuple[Message, ...] = ()

    def steps(self) -> Generator[None, None, None]:
        """Leaves the outcome in the ledger. It raises only what is no `Exception`, such as `KeyboardInterrupt`."""
        ledger = self._ledger
        try:
            ledger.open()
            ledger.emit(RunStartEvent(**ledger.ids))
            yield
            if (yield from self._begin()):
                yield from self._take_turns()
        except BaseException as error:
            ledger.signal.abort(reason := as_agent_error(error))  # tools on other threads must hear of it
            ledger.fail(ledger.signal._reason or reason)
            if not isinstance(error, Exception):
                raise

    def _begin(self) -> Generator[None, None, bool]:
        """Take up the order. True if the model is to be asked."""
        order, ledger, conversation = self._order, self._ledger, self._conversation
        raise_if_aborted(ledger.signal)
        order.check_message(conversation)
        order.check_decisions(conversation)
        if (response := conversation.first_response(order.request_id)) is not None:
            self._replay(response)
            return False
        repeated = order.request_id in conversation.unanswered
        ledger.begin = Begin(order.request_id, order.fingerprint, resumed=repeated or order.message is None)
        if repeated:
            self._drop_tool_choice()
        elif order.message is not None:
            ledger.staged = (order.message,)
        if pause := conversation.pause:
            decided = pause.decided | {pause.pending[key]: decision for key, decision in order.decisions.items()}
            message: Any = conversation.messages[-1]
            return (yield from self._run_batch(message, self._prepare_context(), decided))
        return True

    def _take_turns(self) -> Iterator[None]:
        for number in count(1):
            self._check_limits(number)
            if number > 1 and not self._correction:
                self._ledger.staged += self._join()
            context = self._prepare_context()
            message = yield from self._ask_model(context, number)
            self._drop_tool_choice()
            if calls := calls_of(message):
                if len(calls) > MAX_BATCH_CALLS:
                    raise LimitError(f"The model asked for {len(calls)} calls at once; the limit is {MAX_BATCH_CALLS}.")
                self._ledger.commit(messages=(message,))
                goes_on = yield from self._run_batch(message, context, {})
            else:
                goes_on = self._take_answer(message)
            if not goes_on:
                return

    def _drop_tool_choice(self) -> None:
        if "tool_choice" in self._options:
            self._options = {name: value for name, value in self._options.items() if name != "tool_choice"}

    def _check_limits(self, turn: int) -> None:
        raise_if_aborted(self._ledger.signal)
        limits, usage = self._settings.limits, self._ledger.usage
        for name, used, limit in (
            ("max_turns", turn - 1, limits.max_turns),
            ("max_tokens", usage.input_tokens + usage.output_tokens, limits.max_tokens),
            ("max_cost", self._ledger.cost or 0, limits.max_cost),
        ):
            if limit is not None and used >= limit:
                raise LimitError(
                    f"The run reached {name}={limit} with no answer. Raise it in Limits, or go on with resume_agent."
                )

    def _prepare_context(self) -> AgentContext:
        settings, ledger = self._settings, self._ledger
        tools = settings.tools(ledger.context)
        messages = ledger.messages
        if settings.prepare_context is None:
            context = AgentContext(settings.system_prompt, messages, tools)
        else:
            state = AgentState(settings.system_prompt, settings.model, tools, messages, active_run=True)
            context = _acceptable(settings.prepare_context(state, run=ledger.context), messages)
        if self._order.output is not None:
            context, self._answer_tool = self._order.output.offer(context)
        return context

    def _ask_model(self, context: AgentContext, number: int) -> Generator[None, None, AssistantMessage]:
        """One turn: as many attempts as retries and a shrinking window allow."""
        ledger, retry = self._ledger, self._settings.retry
        model = self._settings.model.id if self._settings.model else ""
        ledger.emit(TurnStartEvent(number, len(self._conversation.messages) + len(ledger.staged), model, **ledger.ids))
        usage, cost, stop_reason, failures = NO_USAGE, None, "error", 0
        try:
            yield
            for attempt in count(1):
                turn = self._new_turn(context)
                try:
                    message = yield from self._attempt(turn)
                    break
                except LLMError as failure:
                    error = failure
                finally:
                    ledger.spend(turn.usage, price := cost_of(turn.usage, turn.model))
                    usage, cost = usage + turn.usage, add_costs(cost, price)
                raise_if_aborted(ledger.signal)
                if not turn.shown and self._window.shrink(context, error, turn.usage):
                    delay = 0.0
                elif error.retryable and not turn.shown and (failures := failures + 1) < retry.attempts:
                    delay = backoff(failures, retry.max_delay, error.retry_after)
                else:
                    raise error
                ledger.emit(RetryEvent(attempt, delay, error, **ledger.ids))
                yield
                ledger.signal.wait(delay)
            raise_if_aborted(ledger.signal)
            self._window.replied(turn.usage.input_tokens)
            ledger.window = self._window.facts_to_keep()
            model, stop_reason = message.model or model, message.stop_reason
            return sealed(message)
        finally:
            ledger.emit(TurnEndEvent(number, model, usage, cost, stop_reason, **ledger.ids))

    def _new_turn(self, context: AgentContext) -> Attempt:
        settings, ledger = self._settings, self._ledger
        raise_if_aborted(ledger.signal)
        ledger.check_process()
        messages, request = self._window.fit(context) + self._correction, None
        if settings.format_msg_for_llm is not None:
            request = settings.format_msg_for_llm(evolve(context, messages=messages), run=ledger.context)
            if not isinstance(request, dict):
                raise TypeError(f"format_msg_for_llm must return a dict, not {type(request).__name__}")
        return Attempt(
            system_prompt=context.system_prompt,
            messages=messages,
            tools=context.tools,
            run=ledger.context,
            request=request,
            options=self._options,
            model=settings.model,
            stream=ledger.events is not None,
            read_leaked_calls=settings.read_leaked_calls,
            memo=self._memo,
        )

    def _attempt(self, turn: Attempt) -> Generator[None, None, AssistantMessage]:
        ledger = self._ledger
        with closing(call_model(self._settings.llm_call, turn)) as deltas:
            while True:
                try:
                    delta = next(deltas)
                except StopIteration as end:
                    message: AssistantMessage = end.value
                    return message
                raise_if_aborted(ledger.signal)
                if isinstance(delta, TextContent):
                    turn.shown = ledger.observed
                    ledger.emit(TextDeltaEvent(delta.text, **ledger.ids))
                else:
                    ledger.emit(ReasoningDeltaEvent(delta.text, **ledger.ids))
                yield

    def _take_answer(self, message: AssistantMessage) -> bool:
        """End the run with a reply that has no calls. True if it is no valid `output_type`, and the run goes on."""
        output = None
        if self._order.output is not None:
            try:
                output = self._order.output.read_text(message.text)
            except InvalidArguments as problem:
                self._count_bad_answer(problem, message.text, message.stop_reason)
                self._correction += (message, UserMessage(f"{problem}. Answer by calling {self._answer_tool}."))
                return True
        self._ledger.succeed(message.text, message.stop_reason, message, output=output)
        return False

    def _run_batch(
        self, message: AssistantMessage, context: AgentContext, decided: Mapping[str, bool | str]
    ) -> Generator[None, None, bool]:
        """Run a reply's calls. True if the run goes on."""
        settings, self._correction = self._settings, ()
        answered, answer, complaint = self._read_answer_calls(message)
        site = CallSite(message, context, settings.before_tool_call, settings.after_tool_call)
        batch = yield from Batch(site, self._ledger, decided, answered).run()
        if isinstance(batch, Pause):
            self._ledger.succeed(message.text, "needs_approval", pause=batch)
        elif answer is not None and not any(result.is_error for result in batch.messages):
            self._answer_with(answer[0], "end_turn", answer[1])
        elif batch.terminate:
            self._terminate(batch)
        else:
            if complaint is not None:
                self._count_bad_answer(*complaint, message.stop_reason)
            return True
        return False

    def _read_answer_calls(
        self, message: AssistantMessage
    ) -> tuple[dict[str, ImmediateOutcome], tuple[str, Any] | None, tuple[InvalidArguments, str] | None]:
        """Calls to the `output_type`'s tool: their results, the valid answer, and the fault of an invalid one."""
        answered, answer, complaint = {}, None, None
        for call in calls_of(message):
            if self._order.output is not None and call.name == self._answer_tool:
                try:
                    answer = self._order.output.read_call(call)
                    answered[call.id] = ImmediateOutcome(AgentToolResult(_RECEIVED), False)
                except InvalidArguments as problem:
                    complaint = problem, call.error or seal(call, "arguments")
                    answered[call.id] = refusal(str(problem))
        return answered, answer, complaint

    def _count_bad_answer(self, problem: InvalidArguments, raw: str, stop_reason: str) -> None:
        self._bad_answers += 1
        if stop_reason == "refusal" or self._bad_answers >= MAX_OUTPUT_ATTEMPTS:
            advice = {"refusal": "It refused.", "length": "It was cut off: raise max_tokens."}.get(stop_reason)
            raise OutputError(
                f"The model gave no valid output_type in {self._bad_answers} attempts. {problem}. "
                f"{advice or 'Simplify the type, or use a stronger model.'} Its last reply: {raw[:500]}",
                raw=raw,
            )

    def _terminate(self, batch: AgentToolCallBatch) -> None:
        text = "\n".join(result.text for result in batch.messages if result.text.strip())
        self._answer_with(text or "Tool execution completed.", "terminated")

    def _answer_with(self, text: str, stop_reason: str, output: Any = None) -> None:
        """End the run with text that came through a tool."""
        self._ledger.emit(TextDeltaEvent(text, **self._ledger.ids))
        self._ledger.succeed(text, stop_reason, sealed(AssistantMessage(text, stop_reason=stop_reason)), output=output)

    def _replay(self, response: Response) -> None:
        if self._order.output is not None and response.stop_reason not in ("terminated", "needs_approval"):
            try:
                response.output = self._order.output.read_text(response.text)
            except InvalidArguments as problem:
                raise OutputError(f"The first answer is no valid output_type. {problem}.", raw=response.text) from None
        if response.text:
            self._ledger.emit(TextDeltaEvent(response.text, **self._ledger.ids))
        self._ledger.replay(response)


def _acceptable(context: object, history: tuple[Message, ...]) -> AgentContext:
    """What `prepare_context` returned, mended where its pruning parted a call from its result."""
    if not isinstance(context, AgentContext):
        raise TypeError(f"prepare_context must return an AgentContext, not {type(context).__name__}")
    if context.messages is history:
        return context
    own = set(map(id, history))
    messages = [each if id(each) in own else to_message(each) for each in context.messages]
    mended = paired(messages, lambda call: error_result(call, "[This result was left out.]"), drop_strays=True)
    return evolve(context, messages=mended)


def as_agent_error(error: BaseException) -> AgentError:
    if isinstance(error, AgentError):
        return error
    if isinstance(error, Exception):
        wrapped = AgentError(f"The run failed: {describe(error)}")
    else:
        wrapped = AbortedError(f"The run was interrupted by {describe(error)}.")
    wrapped.__cause__ = error
    return wrapped
