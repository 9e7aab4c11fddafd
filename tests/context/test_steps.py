import pytest

from tests.support.agents import add, texts, using
from yiemagent import (
    AgentState,
    AssistantMessage,
    ErrorEvent,
    LLMError,
    LLMModel,
    Retry,
    RetryEvent,
    RunContext,
    TextDeltaEvent,
    UserMessage,
    YiemAgent,
    ask_agent,
    prepare_context,
    rewind_agent,
)
from yiemagent.context import add_to_system_prompt, chain, forget_old, summarize
from yiemagent.sessions import MemoryStore, Sessions
from yiemagent.testing import ScriptedModel, tool_call


def talk(agent, numbers):
    for number in numbers:
        ask_agent(agent, f"<{number}> " + "word " * 30)


def recorded():
    return ScriptedModel(*["ok"] * 200)


def writer():
    """Its notes are all the numbers that it was shown."""

    def write(request):
        return using(" ".join(word for word in texts(request, "user")[0].split() if word.startswith("<")), 10, 1)

    return ScriptedModel(*[write] * 200)


def numbers_in(request):
    return [int(word[1:-1]) for text in texts(request, "user") for word in text.split() if word.startswith("<")]


def test_the_system_prompt_gets_text_from_the_runs_context_and_steps_compose():
    model = recorded()
    steps = chain(add_to_system_prompt(lambda run: run.deps), prepare_context, add_to_system_prompt(lambda _: "Last."))
    agent = YiemAgent(model, system_prompt="First.", prepare_context=steps)
    ask_agent(agent, "a", deps="Likes red.")
    ask_agent(agent, "b")
    assert [texts(each, "system") for each in model.requests] == [
        ["First.\n\nLikes red.\n\nLast."],
        ["First.\n\nLast."],
    ]


def test_a_step_can_be_tried_with_no_agent():
    steps = chain(summarize(), forget_old(1), add_to_system_prompt(lambda run: run.deps))
    context = steps(AgentState("A.", messages=[UserMessage("a")] * 3), RunContext(deps="B."))
    assert (context.system_prompt, len(context.messages)) == ("A.\n\nB.", 3)


def test_a_summary_stands_for_old_exchanges_and_each_is_summed_up_once():
    model, notes = recorded(), writer()
    agent = YiemAgent(model, prepare_context=summarize(notes, max_tokens=500))
    talk(agent, range(40))
    assert numbers_in(model.requests[-1]) == list(range(40))
    assert len(model.requests[-1]["messages"]) < 25 and len(agent.messages) == 80
    assert sum(texts(each, "user")[0].count("word") for each in notes.requests) <= 40 * 30
    assert 4 <= len(notes.requests) <= 8 and agent.usage.input_tokens == 10 * len(notes.requests)


def test_the_agents_own_model_writes_it_by_default_at_half_the_window_and_no_delta_shows_it():
    events, model = [], ScriptedModel(*[lambda request: "ok" if "tools" in request else "NOTES"] * 50)
    small = LLMModel("m", context_window=1000)
    talk(YiemAgent(model, tools=[add], model=small, prepare_context=summarize(), event_sink=events.append), range(15))
    assert "NOTES" in texts(model.requests[-1], "user")[0]
    assert {event.text for event in events if isinstance(event, TextDeltaEvent)} == {"ok"}


def test_a_long_history_is_summed_up_in_pieces():
    model, notes = recorded(), writer()
    history = [each for n in range(40) for each in (UserMessage(f"<{n}> " + "word " * 30), AssistantMessage("ok"))]
    talk(YiemAgent(model, messages=history, prepare_context=summarize(notes, max_tokens=500)), [40])
    assert numbers_in(model.requests[0]) == list(range(41))
    assert max(len(texts(each, "user")[0]) for each in notes.requests) < 500 * 4


def test_if_summarising_fails_old_exchanges_are_pruned_and_it_is_tried_once_a_run():
    model, events = ScriptedModel(*["ok"] * 10, tool_call("add", a=1, b=1), "ok"), []
    broken = ScriptedModel()
    agent = YiemAgent(model, tools=[add], prepare_context=summarize(broken, max_tokens=500), event_sink=events.append)
    talk(agent, range(11))
    assert numbers_in(model.requests[-1]) == [6, 7, 8, 9, 10]  # five exchanges of 48 tokens fit in half of 500
    assert len(broken.requests) == sum(isinstance(event, ErrorEvent) for event in events) >= 1
    assert len(broken.requests) == len({event.run_id for event in events if isinstance(event, ErrorEvent)})


def test_a_rewind_into_the_summary_drops_it():
    model = recorded()
    agent = YiemAgent(model, prepare_context=summarize(writer(), max_tokens=500))
    talk(agent, range(20))
    rewind_agent(agent, 18)
    talk(agent, range(100, 120))
    assert numbers_in(model.requests[-1]) == [0, 1, *range(100, 120)]


def test_the_summary_is_saved_and_memory_is_bounded_while_the_store_keeps_all():
    model, notes = recorded(), writer()
    steps = chain(summarize(notes, max_tokens=500), forget_old(40))
    sessions = Sessions(lambda: YiemAgent(model, prepare_context=steps), MemoryStore())
    for number in range(60):
        with sessions.open("s") as agent:
            talk(agent, [number])
            assert len(agent.messages) <= 41
    assert numbers_in(model.requests[-1]) == list(range(60)) and len(notes.requests) <= 12
    assert len(sessions.history("s")) == 120
    with sessions.open("s") as agent:
        assert rewind_agent(agent).text.startswith("<59>")
        assert len(sessions.history("s")) == 118
        rewind_agent(agent, None)
        talk(agent, [99])
    assert numbers_in(model.requests[-1]) == [99] and len(sessions.history("s")) == 2


def test_forgetting_never_cuts_into_the_current_exchange():
    model = ScriptedModel("ok", *[tool_call("add", a=1, b=1) for _ in range(5)], "done")
    agent = YiemAgent(model, tools=[add], prepare_context=forget_old(4))
    talk(agent, [0])
    assert ask_agent(agent, "long").messages == agent.messages
    assert len(agent.messages) == 12


@pytest.mark.parametrize(
    "build", [lambda: forget_old(0), lambda: summarize("m"), lambda: add_to_system_prompt("text"), lambda: chain(None)]
)
def test_a_senseless_step_is_refused_when_it_is_built(build):
    with pytest.raises((TypeError, ValueError)):
        build()


def test_a_summary_is_tried_again_like_any_model_call_and_its_text_is_not_shown():
    writer, events = ScriptedModel(LLMError("overloaded", retryable=True), *["NOTES"] * 20), []
    model = recorded()
    step = summarize(writer, max_tokens=200)
    talk(YiemAgent(model, prepare_context=step, retry=Retry(max_delay=0), event_sink=events.append), range(6))
    assert "NOTES" in texts(model.requests[-1], "user")[0]
    assert [type(event) for event in events if isinstance(event, ErrorEvent | RetryEvent)] == [RetryEvent]
    assert {event.text for event in events if isinstance(event, TextDeltaEvent)} == {"ok"}
