import enum
import json
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal, TypedDict

import attrs
import pydantic
import pytest
from annotated_types import MinLen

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
        prompt_agent(YiemAgent(echo), "go", output_type=bytes)


class Mood(enum.Enum):
    GOOD = "good"


class Branch(pydantic.BaseModel):
    """A tree of them."""

    size: int = pydantic.Field(gt=0)
    twigs: list["Branch"] = []


@dataclass
class Box:
    value: int


@pytest.mark.parametrize(
    ("kind", "sent", "output"),
    [
        (list[Count], [{"n": 1}], [Count(1)]),
        (Count | Pair, {"left": 1}, {"left": 1}),
        (Count | None, None, None),
        (Mood, "good", Mood.GOOD),
        (Literal["yes", "no"], "no", "no"),
        (bool, False, False),
        (str, "42", "42"),
        (date, "2026-01-02", date(2026, 1, 2)),
        (list[Branch], [{"size": 1, "twigs": [{"size": 2}]}], [Branch(size=1, twigs=[Branch(size=2)])]),
        (Annotated[list[int], MinLen(1), []], [1], [1]),
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["call", "wrapped", "bare"])
def test_a_type_that_is_no_object_is_asked_for_as_a_value_and_replays(kind, sent, output, form):
    texts = {"wrapped": json.dumps({"value": sent}), "bare": json.dumps(sent)}
    model = ScriptedModel(texts.get(form) or tool_call("final_answer", value=sent))
    agent = YiemAgent(model)
    first, again = (ask_agent(agent, "go", output_type=kind, request_id="r") for _ in range(2))
    assert repr(first.output) == repr(again.output) == repr(output)
    assert model.requests[0]["tools"][0]["function"]["parameters"]["required"] == ["value"]
    assert form == "wrapped" or json.loads(first.text) == sent


@pytest.mark.parametrize(("kind", "output"), [(Box | int, Box(3)), (Any, {"value": 3})], ids=str)
def test_an_answer_that_looks_wrapped_replays_as_it_was(kind, output):
    agent = YiemAgent(ScriptedModel(tool_call("final_answer", value={"value": 3})))
    assert [ask_agent(agent, "go", output_type=kind, request_id="r").output for _ in range(2)] == [output] * 2


@pytest.mark.parametrize(("kind", "text", "output"), [(Mood, "good\n", Mood.GOOD), (str, "42", "42")])
def test_a_string_needs_no_quotes_but_json_that_was_cut_off_is_none(kind, text, output):
    assert ask_agent(YiemAgent(ScriptedModel('{"value": "go', text)), "go", output_type=kind).output == output


def test_a_pydantic_model_is_the_tools_own_object_and_its_problems_go_back():
    model = ScriptedModel(tool_call("final_answer", size=1, twigs=[{"size": 0}]), tool_call("final_answer", size="2"))
    response = ask_agent(YiemAgent(model), "go", output_type=Branch)
    assert (response.output, response.text) == (Branch(size=2), '{"size": 2}')
    offered = model.requests[0]["tools"][0]["function"]
    assert offered["description"].endswith("A tree of them.") and offered["parameters"]["required"] == ["size"]
    assert texts(model.requests[1], "tool") == ["Invalid arguments: twigs.0.size: Input should be greater than 0"]
