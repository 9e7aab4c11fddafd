"""The topic pages that need no server run, and what the manual warns of is true."""

import pytest

from tests.support.docs import run_page
from yiemagent import AgentBusyError, LLMModel, ModelCost, TextDeltaEvent, YiemAgent, ask_agent, stream_agent
from yiemagent.sessions import MemoryStore, Sessions


@pytest.mark.parametrize("name", ["approvals.md", "structured-output.md", "model-compatibility.md"])
def test_a_page_passes_its_own_assertions(name):
    assert "YiemAgent" in run_page(name)


def test_a_replayed_response_repeats_its_cost_and_run_id_and_the_agent_counts_it_once():
    reply = {"choices": [{"message": {"content": "Hi."}}], "usage": {"prompt_tokens": 10**6, "completion_tokens": 0}}
    agent = YiemAgent(lambda request: reply, model=LLMModel("m", cost=ModelCost(input=2, output=2)))
    first, again = (ask_agent(agent, "Hi", request_id="a") for _ in range(2))
    assert again.replayed and again.run_id == first.run_id
    assert first.cost == again.cost == agent.cost == 2


def test_a_repeat_of_a_request_under_way_is_busy_and_leaves_the_first_alone():
    sessions = Sessions(lambda: YiemAgent(lambda request: "Hi."), MemoryStore())
    first = sessions.stream("chat", "Hi", request_id="a")
    with pytest.raises(AgentBusyError, match="held by another request"):
        sessions.stream("chat", "Hi", request_id="a", wait=0)
    assert list(first)[-1].response.text == "Hi."
    assert list(sessions.stream("chat", "Hi", request_id="a"))[-1].response.replayed


def test_a_stream_that_is_stopped_in_its_first_reply_saves_nothing():
    agent = YiemAgent(lambda request: iter(["A ", "Chablis."]))
    events = stream_agent(agent, "What goes with oysters?")
    next(event for event in events if isinstance(event, TextDeltaEvent))
    events.close()
    assert agent.messages == ()
