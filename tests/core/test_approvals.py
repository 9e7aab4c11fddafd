import pytest

from tests.support.agents import WAIT, Gate, assert_acceptable, assert_balanced, echo, library_threads, results, using
from yiemagent import (
    AbortedError,
    AgentContext,
    AgentStoppedError,
    ApprovalPendingError,
    BeforeToolCallResult,
    ConflictError,
    LLMError,
    LLMUsage,
    YiemAgent,
    ask_agent,
    follow_up,
    prompt_agent,
    resume_agent,
    rewind_agent,
    stop_agent,
    take_response,
    tool,
)
from yiemagent.testing import ScriptedModel, tool_call


class Shop:
    def __init__(self, *replies, **options):
        self.ran = []
        look = tool(lambda: self.ran.append("look"), name="look")
        buy = tool(lambda item: self.ran.append(item) or "bought", name="buy", needs_approval=True)
        self.model = ScriptedModel(*replies)
        self.agent = YiemAgent(self.model, tools=[look, buy, *options.pop("tools", ())], **options)


BATCH = [tool_call("look"), tool_call("buy", item="red"), tool_call("buy", item="white")]


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize(("denial", "reason"), [(False, "the call was denied"), ("Too dear.", "Too dear.")])
def test_no_call_of_a_batch_runs_until_each_pending_one_is_decided(parallel, denial, reason):
    events = []
    shop = Shop(BATCH, "done", parallel_tool_execute=parallel, event_sink=events.append)
    response = ask_agent(shop.agent, "go")
    red, white = response.pending
    assert (response.stop_reason, shop.ran, red.tool_call.arguments) == ("needs_approval", [], {"item": "red"})
    assert shop.agent.pending == response.pending and not library_threads()
    assert resume_agent(shop.agent, {red.id: True, white.id: denial}).text == "done"
    assert sorted(shop.ran) == ["look", "red"]
    assert results(shop.agent)[2].text == f"Tool execution was blocked: {reason}"
    assert_acceptable(shop.model.requests[-1])
    assert_balanced(events)


def test_decisions_must_cover_exactly_the_pending_ids_which_are_never_reused():
    shop = Shop(BATCH, BATCH, "done")
    red, white = ask_agent(shop.agent, "go").pending
    for wrong in (None, {red.id: True}, {red.id: True, white.id: True, "x": True}, {red.id: 1, white.id: True}):
        with pytest.raises((ConflictError, TypeError)):
            resume_agent(shop.agent, wrong)
    assert (shop.ran, shop.agent.pending) == ([], (red, white))
    decisions = {red.id: True, white.id: True}
    assert resume_agent(shop.agent, decisions).stop_reason == "needs_approval"
    with pytest.raises(ConflictError, match="already decided"):
        resume_agent(shop.agent, decisions)
    assert shop.ran == ["look", "red", "white"]


def test_hooks_run_again_with_the_resumers_deps_and_may_still_block():
    def hook(call, run):
        return BeforeToolCallResult(block=run.deps == "late", reason="closed", needs_approval=True)

    shop = Shop(tool_call("look"), "done", before_tool_call=hook)
    (pending,) = ask_agent(shop.agent, "go").pending
    resume_agent(shop.agent, {pending.id: True}, deps="late")
    assert (shop.ran, results(shop.agent)[0].text) == ([], "Tool execution was blocked: closed")


def test_a_call_that_comes_to_need_approval_pauses_again_and_earlier_decisions_hold():
    shop = Shop(BATCH, "done", before_tool_call=lambda _, run: BeforeToolCallResult(needs_approval=run.deps))
    red, white = ask_agent(shop.agent, "go", deps=False).pending
    (look,) = resume_agent(shop.agent, {red.id: True, white.id: False}, deps=True).pending
    assert (look.tool_call.name, shop.ran) == ("look", [])
    resume_agent(shop.agent, {look.id: True}, deps=True)
    assert shop.ran == ["look", "red"]


def test_meanwhile_queued_messages_wait_and_a_new_one_is_refused():
    gate = Gate()
    shop = Shop(lambda _, run: gate.wait(run) and BATCH[1], "done", *[echo] * 16)
    first, queued = prompt_agent(shop.agent, "go"), [prompt_agent(shop.agent, str(n)) for n in range(16)]
    gate.open()
    (pending,) = take_response(first, WAIT).pending
    for send in (prompt_agent, follow_up, ask_agent):
        with pytest.raises(ApprovalPendingError, match="buy"):
            send(shop.agent, "new")
    assert not queued[0].done
    assert resume_agent(shop.agent, {pending.id: True}).text == "done"
    assert take_response(queued[-1], WAIT).text == "re: 15"


def test_a_drain_fails_what_waits_behind_an_approval():
    gate = Gate()
    shop = Shop(lambda _, run: gate.wait(run) and BATCH[1])
    prompt_agent(shop.agent, "go")
    behind = follow_up(shop.agent, "later")
    gate.open()
    stop_agent(shop.agent, drain=True, timeout=None)
    with pytest.raises(AgentStoppedError):
        take_response(behind, 0)


def test_a_resume_that_is_aborted_before_any_call_leaves_them_pending():
    shop = Shop(BATCH[1], "done", before_tool_call=lambda _, run: run.deps and run.signal.abort())
    (pending,) = ask_agent(shop.agent, "go").pending
    with pytest.raises(AbortedError):
        resume_agent(shop.agent, {pending.id: True}, deps=True)
    assert (shop.agent.pending, shop.ran) == ((pending,), [])


def test_rewind_cancels_pending_calls():
    shop = Shop(BATCH, echo)
    ask_agent(shop.agent, "go")
    rewind_agent(shop.agent)
    assert (ask_agent(shop.agent, "new").text, shop.agent.pending, shop.ran) == ("re: new", (), [])


def test_a_repeated_request_gets_the_first_response_also_while_it_is_pending():
    shop = Shop(BATCH[1], using("done", 2, 1))
    first, again = (ask_agent(shop.agent, "go", request_id="a") for _ in range(2))
    assert (first.replayed, again.replayed, again.pending, again.run_id) == (False, True, first.pending, first.run_id)
    first, again = (resume_agent(shop.agent, {first.pending[0].id: True}, request_id="b") for _ in range(2))
    assert (again, again.replayed, again.usage, again.messages) == (first, True, LLMUsage(2, 1), first.messages)
    assert (shop.ran, shop.agent.usage) == (["red"], LLMUsage(2, 1))
    with pytest.raises(ConflictError, match="request_id"):
        prompt_agent(shop.agent, "something else", request_id="a")


def test_a_bare_agent_remembers_recent_request_ids():
    agent = YiemAgent(echo, prepare_context=lambda state: AgentContext("", state.messages[-1:]))
    for number in range(1025):
        ask_agent(agent, "x", request_id=str(number))
    assert [ask_agent(agent, "x", request_id=key).replayed for key in ("1", "0")] == [True, False]


@pytest.mark.parametrize("move_on", [lambda agent: ask_agent(agent, "hello?"), rewind_agent])
def test_a_request_that_failed_part_way_is_not_sent_again_once_the_conversation_has_moved_on(move_on):
    shop = Shop(BATCH[0], LLMError("down"), "hello", BATCH[0])
    with pytest.raises(LLMError):
        ask_agent(shop.agent, "look", request_id="r")
    move_on(shop.agent)
    with pytest.raises(ConflictError, match="moved on"):
        ask_agent(shop.agent, "look", request_id="r")
    assert shop.ran == ["look"]


def test_a_repeat_after_a_rewind_has_the_answer_and_none_of_the_later_messages():
    agent = YiemAgent(echo)
    ask_agent(agent, "a", request_id="r")
    rewind_agent(agent)
    ask_agent(agent, "b")
    again = ask_agent(agent, "a", request_id="r")
    assert (again.text, again.messages) == ("re: a", ())


def test_a_wrong_decision_starts_no_run_and_a_wait_behind_an_approval_names_it():
    events, gate = [], Gate()
    shop = Shop(lambda _, run: gate.wait(run) and BATCH[1], event_sink=events.append)
    first, behind = prompt_agent(shop.agent, "go"), follow_up(shop.agent, "later")
    gate.open()
    take_response(first, WAIT)
    events.clear()
    with pytest.raises(ConflictError):
        resume_agent(shop.agent, {"wrong": True})
    assert (events, shop.agent.state.error_message) == ([], None)
    with pytest.raises(TimeoutError, match="resume_agent"):
        take_response(behind, 0)
