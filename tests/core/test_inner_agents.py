"""An agent that is asked from inside another's tool, with `parent=run`."""

import json
from decimal import Decimal

import attrs
import pytest

from tests.support.agents import WAIT, Gate, add, assert_balanced, results, using
from yiemagent import (
    AbortedError,
    AgentTimeoutError,
    AgentToolResult,
    Event,
    LimitError,
    Limits,
    LLMModel,
    LLMUsage,
    ModelCost,
    RunContext,
    RunEndEvent,
    TextDeltaEvent,
    ToolExecUpdateEvent,
    YiemAgent,
    abort_agent,
    ask_agent,
    prompt_agent,
    stream_agent,
    take_response,
    tool,
)
from yiemagent.sessions import MemoryStore, Sessions
from yiemagent.testing import ScriptedModel, tool_call
from yiemagent.web import sse

PRICED = LLMModel("m", cost=ModelCost(input=1e6))  # a token costs 1


def parent_of(make_child, *, asks=None, **options):
    def research(run: RunContext) -> str:
        return ask_agent(make_child(run), "Look.", parent=run, **asks or {}).text

    return YiemAgent(ScriptedModel(using(tool_call("research"), 1, 0), "Done."), tools=[research], **options)


@pytest.mark.parametrize("ending", [AbortedError, AgentTimeoutError])
def test_a_child_runs_no_tool_after_its_parent_has_ended(ending):
    ran = []

    def model(request, run):
        if ending is AbortedError:
            abort_agent(parent)
        run.signal.wait(WAIT)
        return tool_call("act")

    parent = parent_of(lambda run: YiemAgent(model, tools=[tool(lambda: ran.append(1), name="act")]))
    with pytest.raises(ending) as caught:
        ask_agent(parent, "go", timeout=0.2 if ending is AgentTimeoutError else None)
    assert ran == [] and caught.value.usage == LLMUsage(1)


def test_a_parents_abort_ends_the_wait_for_a_busy_child():
    gate = Gate()
    child = YiemAgent(gate.model)
    first = prompt_agent(child, "first")
    with pytest.raises(AgentTimeoutError):
        ask_agent(parent_of(lambda run: child), "go", timeout=0.1)
    gate.open()
    assert take_response(first, WAIT).text == "re: first" and len(child.messages) == 2


@pytest.mark.parametrize(("asks", "seen"), [({}, "ann"), ({"deps": "bo"}, "bo")])
def test_a_child_has_its_parents_deps_unless_given_others(asks, seen):
    parent = parent_of(lambda run: YiemAgent(lambda request, run: run.deps), asks=asks)
    ask_agent(parent, "go", deps="ann")
    assert results(parent)[0].text == seen


def test_a_childs_usage_and_cost_are_its_parents_too_and_are_stored():
    child = YiemAgent(ScriptedModel(using("Found.", 10, 0)), model=PRICED)
    sessions = Sessions(lambda: parent_of(lambda run: child, model=PRICED), MemoryStore())
    with sessions.open("a") as parent:
        response = ask_agent(parent, "go")
    with sessions.open("a") as parent:
        assert (response.usage, response.cost) == (parent.usage, parent.cost) == (LLMUsage(11), 11)
    assert (child.usage, child.cost) == (LLMUsage(10), 10)


@pytest.mark.parametrize("limit", [{"max_tokens": 25}, {"max_cost": 25}])
def test_a_child_stops_at_its_parents_limit(limit):
    model = ScriptedModel(*[using(tool_call("add", a=1, b=1), 10, 0)] * 10)
    parent = parent_of(lambda run: YiemAgent(model, tools=[add], model=PRICED), model=PRICED, limits=Limits(**limit))
    with pytest.raises(LimitError) as caught:
        ask_agent(parent, "go")
    assert (len(model.requests), caught.value.cost) == (3, 31)


def test_a_child_that_needs_approval_is_an_error_in_the_tool():
    child = YiemAgent(ScriptedModel(tool_call("add", a=1, b=1)), tools=[tool(add, needs_approval=True)])
    ask_agent(parent := parent_of(lambda run: child), "go")
    assert results(parent)[0].is_error and results(parent)[0].text.startswith("ApprovalPendingError: ")
    assert [each.tool_call.name for each in child.pending] == ["add"]


def test_a_tool_can_price_its_own_work_and_a_hook_does_not_lose_that():
    search = tool(lambda: AgentToolResult("found", cost=Decimal("0.25")), name="search")
    agent = YiemAgent(ScriptedModel(tool_call("search"), "ok"), tools=[search], after_tool_call=lambda _: "masked")
    assert ask_agent(agent, "go").cost == 0.25
    for wrong in (-1, float("inf"), float("nan"), "1"):
        with pytest.raises(ValueError, match="cost"):
            AgentToolResult(cost=wrong)


@attrs.frozen
class NoteEvent(Event):
    text: str


def forwarding(run):
    def model(request, run):
        run.emit(NoteEvent("hello"))
        return using("Found.", 4242, 0)

    return YiemAgent(model, event_sink=run.emit)


def test_a_childs_forwarded_events_are_the_tools_progress():
    events = list(Sessions(lambda: parent_of(forwarding), MemoryStore()).stream("a", "go"))
    assert_balanced(events)
    assert [each.response.text for each in events if isinstance(each, RunEndEvent)] == ["Done."]
    assert [each.text for each in events if isinstance(each, TextDeltaEvent | NoteEvent)] == ["hello", "Done."]
    inner = [each.partial_result for each in events if isinstance(each, ToolExecUpdateEvent)]
    assert inner[-1].response.text == "Found."


def test_a_browser_sees_no_more_of_a_child_than_of_its_parent():
    body = b"".join(sse(stream_agent(parent_of(forwarding), "go"), tool_details=True)).decode()
    frames = [json.loads(line[5:]) for line in body.splitlines() if line.startswith("data:")]
    assert [each["type"] for each in frames].count("run_end") == 1
    assert "Found." in body and "input_tokens" not in body


def test_parent_must_be_a_run():
    with pytest.raises(TypeError, match="parent must be the `run`"):
        ask_agent(YiemAgent(str), "go", parent=YiemAgent(str))
