import json
from dataclasses import dataclass
from datetime import date
from typing import Literal, TypedDict

import attrs
import pytest

from tests.support.agents import WAIT, add, assert_acceptable, echo, results, roles, texts, using
from yiemagent import LLMUsage, OutputError, YiemAgent, ask_agent, prompt_agent, take_response, tool
from yiemagent.testing import ScriptedModel, tool_call


@attrs.frozen
class Review:
    mood: Literal["good", "bad"]
    on: date
    stars: int = attrs.field(default=3, validator=attrs.validators.le(5))


@dataclass
class Count:
    n: int


class Pair(TypedDict):
    left: int


GOOD = {"mood": "good", "on": "2026-01-02"}


@pytest.mark.parametrize(
    ("kind", "sent", "output"),
    [(Review, GOOD, Review("good", date(2026, 1, 2))), (Count, {"n": "3"}, Count(3)), (Pair, {"left": 1}, {"left": 1})],
)
@pytest.mark.parametrize("form", ["call", "json", "fenced"])
def test_the_answer_comes_back_typed_after_ordinary_tools(kind, sent, output, form):
    text = json.dumps(sent)
    answer = {"call": tool_call("final_answer", **sent), "json": text, "fenced": f"Here:\n```json\n{text}\n```"}[form]
    hooked, model = [], ScriptedModel(tool_call("add", a=1, b=2), answer, "plain")
    agent = YiemAgent(model, tools=[add], before_tool_call=lambda call: hooked.append(call.tool_call.name))
    response = ask_agent(agent, "go", output_type=kind)
    assert (response.output, response.stop_reason, hooked) == (output, "end_turn", ["add"])
    assert ask_agent(agent, "next").output is None
    assert [each["function"]["name"] for each in model.requests[-1]["tools"]] == ["add"]
    assert_acceptable(model.requests[-1])


def test_invalid_answers_go_back_to_the_model_and_text_ones_stay_out_of_history():
    model = ScriptedModel(tool_call("final_answer", **GOOD, stars=9), "It was good!", tool_call("final_answer", **GOOD))
    agent = YiemAgent(model)
    assert ask_agent(agent, "go", output_type=Review).output.stars == 3
    assert "stars" in texts(model.requests[1], "tool")[0]
    assert "final_answer" in texts(model.requests[2], "user")[-1]
    assert roles(agent).count("user") == 1 and "It was good!" not in [message.text for message in agent.messages]


@pytest.mark.parametrize(
    ("reply", "raw"), [("no", "no"), ("[1]", "[1]"), (tool_call("final_answer", n="x"), '{"n": "x"}')]
)
def test_after_three_invalid_answers_the_error_has_the_raw_reply(reply, raw):
    model = ScriptedModel(*[using(reply, 1, 1)] * 4)
    agent = YiemAgent(model)
    with pytest.raises(OutputError) as caught:
        ask_agent(agent, "go", output_type=Count)
    assert (caught.value.raw, len(model.requests)) == (raw, 3)
    assert caught.value.usage == agent.usage == LLMUsage(3, 3)


def test_an_answer_beside_a_call_that_failed_is_not_taken():
    model = ScriptedModel([tool_call("add"), tool_call("final_answer", n=1)], tool_call("final_answer", n=2))
    assert ask_agent(YiemAgent(model, tools=[add]), "go", output_type=Count).output == Count(2)


def test_a_users_tool_keeps_the_name_final_answer():
    model = ScriptedModel(tool_call("final_answer", a=1, b=1), tool_call("final_answer_", n=2))
    agent = YiemAgent(model, tools=[tool(add, name="final_answer")])
    assert take_response(prompt_agent(agent, "go", output_type=Count), WAIT).output == Count(2)
    assert results(agent)[0].text == "2"


def test_a_repeated_request_gets_the_output_again():
    agent = YiemAgent(ScriptedModel(tool_call("final_answer", n=1)))
    assert [ask_agent(agent, "go", output_type=Count, request_id="r").output for _ in range(2)] == [Count(1)] * 2


def test_another_kind_of_type_is_refused_on_the_callers_thread():
    with pytest.raises(TypeError, match="output_type"):
        prompt_agent(YiemAgent(echo), "go", output_type=int)
