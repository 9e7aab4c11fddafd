"""The official packages as judges of what we send, and as `llm_call`s."""

import collections.abc
import functools
import types
import typing

import anthropic
import openai
import pytest
import typing_extensions
from anthropic.types import message_create_params
from openai.types.chat import completion_create_params

from tests.models.kit import PIXEL, QUICKLY, Outcome, anthropic_events, anthropic_reply, cases, texts
from tests.support.llm_server import Raw, completion, error, sse
from yiemagent import (
    AgentTool,
    AgentToolResult,
    AnthropicMessages,
    ContextOverflowError,
    ImageContent,
    LLMError,
    OpenAIChat,
    UserMessage,
)

ASKS = completion("Checking.", calls=[("get_weather", {"city": "Porto"})])
both_ways = pytest.mark.parametrize("streaming", [False, True], ids=["ask", "stream"])


@functools.cache
def fields_of(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)


def fits(value, kind):
    """Whether a JSON value has a type of the SDKs. Unlike their own validators, it allows no unknown key."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return fits(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is typing.Literal:
        return value in arguments
    if typing_extensions.is_typeddict(kind):
        fields = fields_of(kind)
        required = {name for name, field in fields.items() if typing.get_origin(field) is typing.Required}
        return (
            isinstance(value, dict)
            and required <= value.keys() <= fields.keys()
            and all(fits(item, fields[name]) for name, item in value.items())
        )
    if origin in (dict, collections.abc.Mapping):
        return isinstance(value, dict) and all(fits(item, arguments[1]) for item in value.values())
    if origin is not None:
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    return isinstance(kind, type) and isinstance(value, (int, float) if kind is float else kind)


def a_busy_conversation(client, streaming):
    images = [ImageContent(PIXEL, "image/png"), ImageContent(url="https://example.com/label.png")]
    look = AgentTool("look", "Look.", {}, lambda args: AgentToolResult(["A label.", *images]))
    outcome = Outcome(client, streaming=streaming, tools=[look])
    choice = {"type": "function", "function": {"name": "look"}}
    outcome.run(UserMessage(["See", *images]), options={"tool_choice": choice, "parallel_tool_calls": False})
    outcome.run("Sure?")


@both_ways
def test_what_openai_chat_sends_has_the_official_types(streaming, serve):
    server = serve(
        completion("Looking.", calls=[("look", {}), ("nothing", {})]), completion(calls=[("look", {})]), "Red."
    )
    a_busy_conversation(OpenAIChat("m", base_url=server.url, max_completion_tokens=9), streaming)
    params = completion_create_params
    kind = params.CompletionCreateParamsStreaming if streaming else params.CompletionCreateParamsNonStreaming
    assert [fits(request.json, kind) for request in server.requests] == [True] * 4
    spoiled = server.requests[-1].json
    del spoiled["messages"][2]["tool_calls"][0]["type"]
    assert not fits(spoiled, kind)


@both_ways
def test_what_anthropic_messages_sends_has_the_official_types(streaming, serve):
    (case,) = [case for case in cases("replies") if case["name"] == "anthropic-thinking-and-tool-use"]
    look = {"type": "tool_use", "id": "t", "name": "look", "input": {}}
    replies = [case["reply"], anthropic_reply(look), anthropic_reply("Red.")]
    server = serve(*[sse(anthropic_events(reply)) if streaming else reply for reply in replies])
    thinking = {"type": "enabled", "budget_tokens": 10_000}
    a_busy_conversation(AnthropicMessages("m", base_url=server.root, thinking=thinking), streaming)
    params = message_create_params
    kind = params.MessageCreateParamsStreaming if streaming else params.MessageCreateParamsNonStreaming
    assert [fits(request.json, kind) for request in server.requests] == [True] * 4
    spoiled = server.requests[-1].json
    assert spoiled["max_tokens"] > 10_000
    spoiled["messages"][2]["content"][0]["tool_call_id"] = "t"
    assert not fits(spoiled, kind)


@pytest.fixture
def official(serve):
    server = serve()
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
        yield server, client.chat.completions.create


@both_ways
def test_the_openai_client_is_a_one_line_llm_call(streaming, official):
    server, create = official
    server.script = [ASKS, "Dry and mild."]
    outcome = Outcome(lambda request: create(model="m", stream=streaming, **request), streaming=True).run()
    assert (outcome.response.text, len(outcome.ran), outcome.response.usage.input_tokens) == ("Dry and mild.", 1, 20)
    assert (len(texts(outcome.events)) > 2) == streaming


@both_ways
def test_the_anthropic_clients_objects_are_read(streaming, serve):
    reply = anthropic_reply({"type": "thinking", "thinking": "Hm, so.", "signature": "c2ln"}, "Dry and mild.")
    server = serve(sse(anthropic_events(reply)) if streaming else reply)
    with anthropic.Anthropic(base_url=server.root, api_key="none") as client:
        create = client.messages.create
        outcome = Outcome(lambda request: create(model="m", max_tokens=9, messages=[], stream=streaming)).run()
    assert (outcome.response.text, outcome.reasoning, outcome.first.usage.output_tokens) == (
        "Dry and mild.",
        "Hm, so.",
        5,
    )


@pytest.mark.parametrize("case", cases("errors"), ids=lambda case: case["name"])
def test_the_openai_clients_errors_are_sorted_too(case, official):
    server, create = official
    server.script = [Raw(case["body"], case["status"], case["headers"])]
    with pytest.raises(LLMError) as raised:
        Outcome(lambda request: create(model="m", **request)).run()
    failure = raised.value
    kind = "overflow" if isinstance(failure, ContextOverflowError) else "retry" if failure.retryable else "fatal"
    assert (kind, failure.status) == (case["expect"], case["status"])
    assert isinstance(failure.__cause__, openai.APIStatusError)


def test_a_connection_that_the_openai_client_lost_is_tried_again(official):
    server, create = official
    server.script = [None, "Dry."]
    assert Outcome(lambda request: create(model="m", **request), retry=QUICKLY).run().response.text == "Dry."


def test_a_lone_surrogate_does_not_stop_the_openai_client(official):
    server, create = official
    server.script = [ASKS, "Dry."]
    assert Outcome(lambda request: create(model="m", **request)).run("Hi \ud800").response.text == "Dry."


def test_a_field_that_is_unsupported_is_dropped_for_the_openai_client_too(official):
    server, create = official
    thinks = completion(calls=[("list_regions", {})], reasoning_content="Hm.")
    server.script = [thinks, error(400, "property 'reasoning_content' is unsupported"), "Dry."]
    assert Outcome(lambda request: create(model="m", **request)).run().response.text == "Dry."
    assert [b"reasoning_content" in request.body for request in server.requests] == [False, True, False]
