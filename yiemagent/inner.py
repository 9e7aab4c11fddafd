"""An agent as another agent's tool.

The inner agent's steps are saved inside those of the outer one, under the id of the call. The tool is repeatable:
whenever it is called again, after a crash, a wait or a failure, it builds the agent anew and goes on from those steps.

Its failure is the outer run's. As a mere result it would lose those steps, and the outer model, which cannot tell what
was done, would hand the task over again: a refund that was paid would then be paid twice.
"""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from ._base.callbacks import with_run
from ._llm.replies.draft import PAUSED
from ._run.conversation import Conversation, ConversationState
from ._run.inner_work import details_of
from ._run.inputs import RunInput
from ._run.state import Outcome, RunState, as_agent_error
from ._run.steps import InnerStep, Step
from ._run.turn import run_to_end
from .agent import YiemAgent
from .errors import AbortedError, AgentError, ToolError
from .history import to_user_message
from .loop import Run
from .messages import AssistantMessage, calls_of
from .results import AgentToolResult, Response
from .run import RunContext, on_abort, raise_if_aborted
from .tools.definition import AgentTool
from .tools.waits import InnerFailure, InnerWait, RunsAnAgent

MAX_DEPTH = 8
_SCHEMA = {
    "type": "object",
    "properties": {"task": {"type": "string", "pattern": r"\S", "description": "What to do, with all that is needed."}},
    "required": ["task"],
}
_IN_USE = "This agent serves a call of agent_tool, and takes no other message."


def agent_tool(factory: Callable[..., YiemAgent], *, name: str, description: str) -> AgentTool:
    """Make a tool that hands a `task` to another agent, and returns that agent's answer.

    `factory()` builds a new `YiemAgent` each time, and gets the `RunContext` if it declares `run`. That agent has the
    outer run's `deps`, ends when that is aborted, and counts towards its usage and limits. Its approvals and waits are
    among the outer run's `pending`, with this tool's name in their `via`. Its steps are saved with the outer run's, so
    after a crash it goes on, and repeats nothing. If it fails, the outer run fails with its error, and `resume_agent`
    or `sessions.retry` goes on inside it. But if another call of that reply waits, the run waits too, and the failed
    agent goes on when that call has its answer.

    Its `max_turns` holds for the whole task. Agents may be nested eight deep.

    If people decided or answered any of its calls, the result's `details` are `{"decisions": [...]}`. Each item has the
    call's `tool_name` and `via`, and the fields of its `Decision` as JSON.
    """
    return AgentTool(name, description, _SCHEMA, _InnerAgent(factory), repeatable=True)


class _InnerAgent(RunsAnAgent):
    def __init__(self, factory: Callable[..., YiemAgent]) -> None:
        self._factory = with_run(factory, "the factory of agent_tool", arguments=0)

    def _new_agent(self, run: RunContext) -> YiemAgent:
        agent = self._factory(run=run)
        if not isinstance(agent, YiemAgent):
            raise TypeError(f"the factory of agent_tool must return a YiemAgent, not {type(agent).__name__}")
        return agent

    def tools(self, run: RunContext) -> Mapping[str, AgentTool]:
        return self._new_agent(run)._settings.tools(run)

    def __call__(self, args: dict[str, Any], run: RunContext) -> AgentToolResult | InnerWait | InnerFailure:
        outer: RunState | None = run._state
        if outer is None or run.tool_call_id is None:
            raise ToolError("This tool works only inside an agent's run, as it may have to wait.")
        if _depth(outer) >= MAX_DEPTH:
            raise ToolError(f"Agents are nested {MAX_DEPTH} deep already. Do the task without this tool.")
        history = outer.conversation.state
        earlier = history.inner.get(run.tool_call_id)
        if earlier is None or not earlier.messages:
            earlier = None
            given = RunInput(to_user_message(args["task"]), parent=run)
        elif _has_answered(earlier):  # the worker died before it had saved the result
            return _result(earlier.messages[-1].text, earlier, run)
        else:
            keys = [each.key for each in earlier.waiting_calls()]
            answers = {key: history.answers[key] for key in keys if key in history.answers}
            if earlier.pause is not None and not answers:  # or before it had saved that it waits
                return InnerWait()
            given = RunInput(None, decisions=answers, parent=run)
        try:
            agent = self._new_agent(run)
        except Exception as error:
            if earlier is None:
                raise
            return _failure(as_agent_error(error), run)
        inner = _InnerRun(agent, earlier, given, outer, run)
        outcome = inner.run()
        raise_if_aborted(run.signal)
        if isinstance(outcome, AgentError):
            inner.keep_call_open()
            return _failure(outcome, run)
        return InnerWait() if outcome.pending else _result(outcome.text, agent._conversation.state, run)


def _failure(error: AgentError, run: RunContext) -> InnerFailure:
    error.add_note(f"It came from the agent of the tool {run.tool_name}.")
    return InnerFailure(error=error)


def _result(text: str, history: ConversationState, run: RunContext) -> AgentToolResult:
    return AgentToolResult(text, details_of(history, run.tool_name or ""))


def _depth(state: RunState) -> int:
    return 0 if state.parent is None else 1 + _depth(state.parent)


def _has_answered(history: ConversationState) -> bool:
    last = history.messages[-1] if history.messages else None
    return isinstance(last, AssistantMessage) and not calls_of(last) and last.stop_reason != PAUSED


class _InnerRun:
    """One run of the inner agent, and its `Host`. It runs on the tool's thread."""

    watchers = None

    def __init__(
        self, agent: YiemAgent, earlier: ConversationState | None, given: RunInput, outer: RunState, run: RunContext
    ) -> None:
        self._outer = outer
        self._run = run
        self._has_saved = earlier is not None
        self._conversation = _taken_over(agent._conversation, earlier, outer.conversation.state)
        self._state = RunState(agent._settings, self._conversation, given, self)
        self._state.resume_keeps_turns = True  # its limits hold for the whole task
        if earlier is not None:
            self._state.turns = sum(each.role == "assistant" for each in earlier.since(earlier.run_first))

    def run(self) -> Outcome:
        state, signal = self._state, self._run.signal
        loop = Run(state).drive()
        try:
            # The reason is copied, because each run writes its own id and usage on the error that it ends in.
            with on_abort(signal, lambda: state.signal.abort(copy(signal._reason))):
                return state.end(run_to_end(loop))
        finally:
            state.end(AbortedError("The run was aborted, as it was interrupted."))

    def keep_call_open(self) -> None:
        """A call outlasts a failure if its agent has a step, which this one may not have got to."""
        if not self._has_saved:
            self._conversation.unsaved = {0: Step()}
            self.save()

    def begin(self) -> None:
        pass

    def add_questions(self) -> None:
        pass

    def add_messages(self) -> None:
        pass

    def save(self) -> None:
        unsaved, call_id = self._conversation.unsaved or {}, self._run.tool_call_id or ""
        with self._outer._lock:
            history = self._outer.conversation.state
            # After a timeout the call has its result, and its id may even be that of a later call.
            is_open = any(each.id == call_id for each in history.unfinished_calls)
            if not is_open or history.call_key(call_id) != self._run.call_key:
                raise AbortedError("The call that this agent serves has ended.")
            for index in sorted(unsaved):
                self._outer.add_step(inner=InnerStep(call_id, unsaved.pop(index)))
            self._has_saved = True
            try:
                self._outer.host.save()
            except AgentError as error:  # this is no failure of the tool's, to tell the model of
                self._outer.signal.abort(error)
                raise

    def finish(self, outcome: Outcome) -> None:
        # A failure's last steps close its open calls, which the run that goes on is to find open.
        if isinstance(outcome, Response):
            self.save()


def _taken_over(
    conversation: Conversation, earlier: ConversationState | None, outer: ConversationState
) -> Conversation:
    if not conversation.is_unused:
        raise ValueError(
            "the factory of agent_tool must build a new YiemAgent on each call, and this one has been used"
        )
    opening = conversation.state.messages
    conversation.stopped, conversation.unsaved = _IN_USE, {}
    conversation.state = (earlier or ConversationState()).copy(session_id=outer.session_id, stored_id=outer.stored_id)
    if opening and earlier is None:
        conversation.add(Step(messages=opening))
    return conversation
