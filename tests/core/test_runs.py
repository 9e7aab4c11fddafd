import json
import subprocess
import sys

import attrs
import pytest

from tests.support.agents import WAIT, Gate, add, assert_acceptable, echo, results, roles, texts, using
from yiemagent import (
    AbortedError,
    AgentContext,
    AgentError,
    AgentTool,
    AgentToolResult,
    AssistantMessage,
    ConflictError,
    Event,
    LimitError,
    Limits,
    LLMError,
    LLMModel,
    LLMUsage,
    ModelCost,
    Retry,
    RetryEvent,
    RunContext,
    UserMessage,
    YiemAgent,
    ask_agent,
    format_msg_for_llm,
    prepare_context,
    prompt_agent,
    resume_agent,
    rewind_agent,
    take_response,
    tool,
)
from yiemagent.sessions import MemoryStore, Sessions
from yiemagent.testing import ScriptedModel, tool_call
from yiemagent.web import sse

PRICED = LLMModel("m", cost=ModelCost(input=1_000_000, output=2_000_000))
AT_ONCE = Retry(max_delay=0)


def test_a_response_is_a_plain_assistant_dict_with_the_runs_facts():
    reply = {
        "message": {"content": "3", "reasoning_content": "easy"},
        "usage": {"prompt_tokens": 7, "completion_tokens": 1},
    }
    agent = YiemAgent(ScriptedModel(using(tool_call("add", a=1, b=2), 5, 2), reply), tools=[add], model=PRICED)
    response = ask_agent(agent, "1+2?")
    assert json.loads(json.dumps(response)) == {"role": "assistant", "content": [{"type": "text", "text": "3"}]}
    assert (response.text, response.stop_reason, response.usage, response.cost) == (
        "3",
        "end_turn",
        LLMUsage(12, 3),
        18,
    )
    assert (response.pending, response.replayed, response.output) == ((), False, None)
    assert response.messages == agent.messages
    assert roles(agent) == ["user", "assistant", "tool", "assistant"]


def test_the_request_is_openais():
    call = {"type": "tool_call", "id": "c1", "name": "add", "arguments": {"a": 1, "b": 2}}
    model = ScriptedModel({"content": [call]}, "3")
    ask_agent(YiemAgent(model, system_prompt="Be brief.", tools=[add]), "1+2?")
    request = model.requests[1]
    sent = request["messages"][2]["tool_calls"][0]["function"]
    assert json.loads(sent["arguments"]) == {"a": 1, "b": 2}
    assert request == {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "content": [{"type": "text", "text": "1+2?"}]},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "type": "function", "function": sent}]},
            {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "3"}]},
        ],
        "tools": [
            {
                "type": "function",
                "function": {"name": "add", "description": "Add two numbers.", "parameters": add.input_schema},
            }
        ],
    }


def test_an_empty_system_prompt_and_no_tools_are_left_out():
    model = ScriptedModel("hi")
    ask_agent(YiemAgent(model, system_prompt=""), "a")
    assert model.requests == [{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}]


def test_a_failure_before_the_first_reply_leaves_history_as_it_was():
    agent = YiemAgent(ScriptedModel("one", TimeoutError("read timed out")))
    ask_agent(agent, "a")
    before = agent.messages
    with pytest.raises(LLMError, match="read timed out") as caught:
        ask_agent(agent, "b")
    assert isinstance(caught.value.__cause__, TimeoutError)
    assert agent.messages == before
    assert "read timed out" in agent.state.error_message


def test_finished_batches_outlast_a_failure_and_resume_goes_on_from_them():
    model = ScriptedModel(using(tool_call("add", a=1, b=2), 5, 2), LLMError("down"), using("3", 1, 1))
    agent = YiemAgent(model, tools=[add], model=PRICED)
    with pytest.raises(LLMError) as caught:
        ask_agent(agent, "1+2?")
    assert (caught.value.usage, caught.value.cost) == (LLMUsage(5, 2), 9)
    assert roles(agent) == ["user", "assistant", "tool"]
    assert resume_agent(agent).text == "3"
    assert (agent.usage, agent.cost, agent.state.error_message) == (LLMUsage(6, 3), 12, None)
    with pytest.raises(ConflictError, match="nothing to resume"):
        resume_agent(agent)


def test_cached_tokens_have_their_own_prices_and_unknown_prices_give_no_cost():
    reply = AssistantMessage("hi", usage=LLMUsage(1_000_000, 0, 500_000, 250_000))
    priced = LLMModel("m", cost=ModelCost(4, 0, cache_read=1))
    assert ask_agent(YiemAgent(ScriptedModel(reply), model=priced), "a").cost == 1 + 0.5 + 1
    assert ask_agent(YiemAgent(ScriptedModel(reply)), "a").cost is None


def ending(text):
    return AgentToolResult(text, terminate=True)


@pytest.mark.parametrize(("said", "answer"), [(["a", "b"], "a\nb"), ([""], "Tool execution completed.")])
def test_a_batch_whose_results_all_terminate_is_the_answer(said, answer):
    agent = YiemAgent(ScriptedModel([tool_call("ending", text=text) for text in said]), tools=[ending])
    response = ask_agent(agent, "go")
    assert (response.text, response.stop_reason) == (answer, "terminated")
    assert (agent.messages[-1].role, agent.messages[-1].text) == ("assistant", answer)


def test_one_result_without_terminate_keeps_the_run_going():
    model = ScriptedModel([tool_call("ending", text="a"), tool_call("add", a=1, b=1)], "on")
    assert ask_agent(YiemAgent(model, tools=[ending, add]), "go").text == "on"


@pytest.mark.parametrize(
    ("limits", "turns"), [({}, 50), ({"max_turns": 3}, 3), ({"max_tokens": 25}, 3), ({"max_cost": 20}, 2)]
)
def test_a_limit_ends_an_endless_run_and_counts_for_each_run(limits, turns):
    agent = YiemAgent(
        lambda _: using(tool_call("add", a=1, b=1), 8, 2), tools=[add], model=PRICED, limits=Limits(**limits)
    )
    for _ in range(2):
        with pytest.raises(LimitError, match=next(iter(limits), "max_turns")) as caught:
            ask_agent(agent, "go")
        assert caught.value.usage == LLMUsage(8 * turns, 2 * turns)
    assert len(results(agent)) == 2 * turns


def test_max_cost_without_prices_is_refused():
    with pytest.raises(ValueError, match="prices"):
        YiemAgent(echo, limits=Limits(max_cost=1))


def test_retryable_errors_are_tried_again_up_to_the_attempts():
    events, flaky = [], lambda: LLMError("busy", status=503, retryable=True)
    agent = YiemAgent(ScriptedModel(*[flaky() for _ in range(7)], "ok"), retry=AT_ONCE, event_sink=events.append)
    with pytest.raises(LLMError) as caught:
        ask_agent(agent, "a")
    assert caught.value.status == 503
    assert ask_agent(agent, "a").text == "ok"
    assert [event.attempt for event in events if isinstance(event, RetryEvent)] == [1, 2, 3] * 2


def first_delay(error, retry):
    def sink(event, run):
        if isinstance(event, RetryEvent):
            delays.append(event.delay)
            run.signal.abort()

    delays = []
    with pytest.raises(AbortedError):
        ask_agent(YiemAgent(ScriptedModel(error), retry=retry, event_sink=sink), "a")
    return delays[0]


def test_backoff_has_jitter_honours_retry_after_and_is_cut_by_an_abort():
    delays = {first_delay(LLMError("x", retryable=True), Retry()) for _ in range(5)}
    assert len(delays) == 5 and all(0.25 <= delay <= 0.5 for delay in delays)
    assert 500 <= first_delay(LLMError("x", retryable=True, retry_after=500), Retry(max_delay=900)) <= 550
    assert first_delay(LLMError("x", retryable=True, retry_after=500), Retry()) == 60


def test_options_are_in_each_request_and_tool_choice_in_the_first_alone():
    model = ScriptedModel(tool_call("add", a=1, b=1), "2", "next")
    agent = YiemAgent(model, tools=[add])
    ask_agent(agent, "a", options={"seed": 1, "tool_choice": "required"})
    ask_agent(agent, "b")
    assert [(r.get("seed"), r.get("tool_choice")) for r in model.requests] == [(1, "required"), (1, None), (None, None)]
    with pytest.raises(ValueError, match="messages"):
        ask_agent(agent, "c", options={"messages": []})


def test_callbacks_that_declare_run_get_it_and_deps_are_never_sent():
    seen, deps = {}, {"token": "s3cret"}

    def spy(name, result):
        def callback(argument, run):
            seen[name] = (run.deps is deps, run.run_id, run.session_id)
            return result(argument)

        return callback

    model = ScriptedModel(tool_call("t"), "done")
    results_of = {
        "llm_call": model,
        "prepare_context": prepare_context,
        "format_msg_for_llm": format_msg_for_llm,
        **dict.fromkeys(["before_tool_call", "after_tool_call", "event_sink"], lambda _: None),
    }
    own = AgentTool("t", "", {}, spy("execute", str), prepare_arguments=spy("prepare", dict))
    agent = YiemAgent(**{name: spy(name, each) for name, each in results_of.items()}, tools=[own], session_id="s")
    response = ask_agent(agent, "a", deps=deps)
    assert seen == dict.fromkeys([*results_of, "execute", "prepare"], (True, response.run_id, "s"))
    assert "s3cret" not in json.dumps(model.requests)


def test_nothing_that_a_callback_does_to_its_argument_alters_history():
    def spoil(value):
        if isinstance(value, dict | list):
            for part in list(value.values() if isinstance(value, dict) else value):
                spoil(part)
            value.clear()
        elif isinstance(value, tuple):
            for part in value:
                spoil(part)
        elif attrs.has(type(value)):
            for field in attrs.fields(type(value)):
                if not field.name.startswith("_"):
                    spoil(getattr(value, field.name))

    def then_spoil(function):
        return lambda argument: (function(argument), spoil(argument))[0]

    def take(items: list[int]):
        return AgentToolResult(str(items), details={"kept": [1]})

    model = ScriptedModel(tool_call("take", items=[1, 2]), "done")
    agent = YiemAgent(
        then_spoil(model),
        tools=[take],
        prepare_context=then_spoil(prepare_context),
        format_msg_for_llm=then_spoil(format_msg_for_llm),
        before_tool_call=spoil,
        event_sink=spoil,
    )
    ask_agent(agent, UserMessage("a", metadata={"from": ["web"]}))
    spoil(agent.messages)
    user, call, result, _ = agent.messages
    assert (user.metadata, call.tool_calls[0].arguments) == ({"from": ["web"]}, {"items": [1, 2]})
    assert (result.text, result.details) == ("[1, 2]", {"kept": [1]})
    assert model.requests[0]["tools"] == model.requests[1]["tools"]
    assert "web" not in json.dumps(model.requests)


def test_prepare_context_decides_what_is_sent_and_which_tools_may_run():
    model = ScriptedModel(tool_call("add", a=1, b=1), "done")
    agent = YiemAgent(model, tools=[add], prepare_context=lambda state: AgentContext("Other.", state.messages[-1:], []))
    ask_agent(agent, "a")
    assert results(agent)[0].text.startswith("Tool add not found")
    assert texts(model.requests[0], "system") == ["Other."]
    assert_acceptable(model.requests[1])


@pytest.mark.parametrize("name", ["prepare_context", "format_msg_for_llm"])
@pytest.mark.parametrize(
    ("callback", "words"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: None, "must return")]
)
def test_a_broken_context_callback_fails_the_run_clearly(name, callback, words):
    agent = YiemAgent(echo, **{name: callback})
    with pytest.raises(AgentError, match=words):
        ask_agent(agent, "a")
    assert agent.messages == ()


def test_rewind_drops_exchanges_and_returns_the_first_message_dropped():
    agent = YiemAgent(ScriptedModel("1", tool_call("add", a=1, b=1), "2", "3", "4"), tools=[add])
    for text in "abcd":
        ask_agent(agent, text)
    assert rewind_agent(agent).text == "d"
    assert rewind_agent(agent, 2).text == "b"
    assert [message.text for message in agent.messages] == ["a", "1"]
    assert rewind_agent(agent, None).text == "a"
    assert (agent.messages, rewind_agent(agent, None)) == ((), None)
    with pytest.raises(ConflictError, match="nothing to rewind"):
        rewind_agent(agent)
    with pytest.raises(ValueError, match="exchanges"):
        rewind_agent(agent, 0)


def test_state_is_a_snapshot_and_tools_are_read_only_and_ordered():
    gate = Gate()
    agent = YiemAgent(ScriptedModel(tool_call("wait"), "done"), tools=[gate.tool(), add], model="m")
    ticket = prompt_agent(agent, "a")
    gate.reached()
    state = agent.state
    gate.open()
    take_response(ticket, WAIT)
    assert (state.active_run, state.model, list(state.tools)) == (True, LLMModel("m"), ["wait", "add"])
    assert state.pending_tool_calls == (state.messages[-1].tool_calls[0].id,)
    assert (agent.state.active_run, agent.state.pending_tool_calls) == (False, ())
    with pytest.raises(TypeError):
        agent.tools["x"] = add


def test_events_come_in_order_and_are_frozen_and_json_ready():
    def slow(run: RunContext):
        run.progress({"done": 0.5})
        return "x"

    events = []
    model = ScriptedModel(using(tool_call("slow"), 3, 1), "done")
    response = ask_agent(YiemAgent(model, tools=[slow], event_sink=events.append, session_id="s", model=PRICED), "a")
    dicts = json.loads(json.dumps([event.to_dict() for event in events]))
    assert " ".join(each["type"] for each in dicts) == (
        "run_start turn_start turn_end tool_exec_start tool_exec_update tool_exec_end "
        "turn_start text_delta turn_end run_end"
    )
    assert {(each["run_id"], each["session_id"]) for each in dicts} == {(response.run_id, "s")}
    assert (events[1].message_count, events[6].message_count) == (1, 3)
    assert (events[2].model, events[2].usage, events[2].cost) == ("m", LLMUsage(3, 1), 5)
    assert (events[4].partial_result, events[5].result.text, events[5].is_error) == ({"done": 0.5}, "x", False)
    assert events[-1].response is response
    with pytest.raises(AttributeError):
        events[0].run_id = "other"


def test_user_code_can_emit_its_own_events_to_several_sinks():
    @attrs.frozen
    class CartChangedEvent(Event):
        items: int

    first, second = [], []
    agent = YiemAgent(
        lambda request, run: run.emit(CartChangedEvent(2)) or "ok", event_sink=[first.append, second.append]
    )
    response = ask_agent(agent, "a")
    assert first == second
    assert first[2].to_dict() == {"type": "cart_changed", "run_id": response.run_id, "session_id": None, "items": 2}


def test_a_batch_past_the_limit_is_refused_before_anything_runs():
    agent = YiemAgent(ScriptedModel([tool_call("add", a=1, b=1) for _ in range(1025)]), tools=[add])
    with pytest.raises(LimitError, match="1024"):
        ask_agent(agent, "a")
    assert agent.messages == ()


async def coroutine(request): ...


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"llm_call": "gpt"}, "llm_call"),
        ({"llm_call": coroutine}, "async"),
        ({"before_tool_call": coroutine}, "before_tool_call is an async"),
        ({"event_sink": 3}, "event_sink"),
        ({"tools": add}, "list of tools"),
        ({"limits": 5}, "limits"),
        ({"messages": "hi"}, "messages"),
    ],
)
def test_a_bad_setting_is_refused_by_name(arguments, words):
    with pytest.raises(TypeError, match=words):
        YiemAgent(**{"llm_call": echo} | arguments)


@pytest.mark.parametrize(("depth", "is_kept"), [(400, True), (900, False), (5000, False)])
def test_deep_details_never_fail_a_stored_run(depth, is_kept):
    details = []
    for _ in range(depth):
        details = [details]
    deep = tool(lambda: AgentToolResult("ran", details=details), name="deep")
    sessions = Sessions(lambda: YiemAgent(ScriptedModel(tool_call("deep"), "ok"), tools=[deep]), MemoryStore())
    assert b"run_end" in b"".join(sse(sessions.stream("a", "go"), tool_details=True))
    result = sessions.history("a")[2]
    assert (result.text, result.details) == ("ran", details if is_kept else "<list>")


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="they start no thread after the main one ends")
def test_a_parallel_batch_runs_after_the_main_thread_has_returned():
    program = """
import threading
from yiemagent import YiemAgent, ask_agent
from yiemagent.sessions import MemoryStore, Sessions
from yiemagent.web import sse
from yiemagent.testing import ScriptedModel, tool_call

together = threading.Barrier(2)

def meet() -> str:
    together.wait(20)
    return "met"

def work():
    threading.main_thread().join()
    model = ScriptedModel([tool_call("meet"), tool_call("meet")], "done")
    print(*[each.text for each in ask_agent(YiemAgent(model, tools=[meet], parallel_tool_execute=True), "go").messages])

threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "go  met met done\n"
