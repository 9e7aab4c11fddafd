"""Opt-in: the wire against llama.cpp's server. See tests/support/real_model.py."""

import openai
import pytest

from tests.models.kit import sockets_to, texts
from tests.support.real_model import HISTORY, URL, needs_real_model
from yiemagent import (
    AbortedError,
    AnthropicMessages,
    ContextOverflowError,
    OpenAIChat,
    OpenAIResponses,
    TurnEndEvent,
    YiemAgent,
    abort_agent,
    ask_agent,
    stream_agent,
)

pytestmark = needs_real_model


def get_weather(city: str) -> str:
    """Today's weather in a city."""
    return "Sunny, 33C"


def official(request):
    create = openai.OpenAI(base_url=URL, api_key="none").chat.completions.create
    options = {"temperature": 0, "max_tokens": 40, "stream_options": {"include_usage": True}}
    return create(model="smol", stream=True, **options, **request)


@pytest.mark.parametrize("kind", [OpenAIChat, AnthropicMessages, official])
def test_a_streamed_tool_loop_with_usage(kind):
    llm_call = kind if kind is official else kind("smol", base_url=URL, temperature=0, max_tokens=40)
    agent = YiemAgent(llm_call, system_prompt="", tools=[get_weather], messages=HISTORY)
    events = list(stream_agent(agent, "What's the weather in Bangkok?"))
    response = events[-1].response
    assert response.messages[1].tool_calls[0].arguments == {"city": "Bangkok"}
    assert "33C" in response.text
    assert len(texts(events)) > 1 and "".join(texts(events)) == response.text
    first, second = (event.usage for event in events if isinstance(event, TurnEndEvent))
    assert 100 < first.input_tokens < second.input_tokens and first.output_tokens and first + second == response.usage
    print(response.text, response.usage)


def test_an_abort_in_mid_stream_closes_the_socket_and_the_agent_goes_on():
    agent = YiemAgent(OpenAIChat("smol", base_url=URL, temperature=0))
    port = int(URL.split(":")[2].split("/")[0])
    before = {each.laddr for each in sockets_to(port)}
    with pytest.raises(AbortedError):
        for event in stream_agent(agent, "Tell a story.", options={"max_tokens": 1500, "ignore_eos": True}):
            if texts([event]):
                abort_agent(agent)
    assert {each.laddr for each in sockets_to(port)} <= before
    assert ask_agent(agent, "Say hello. \ud800\0", options={"max_tokens": 5}).text


@pytest.mark.parametrize("kind", [OpenAIChat, AnthropicMessages])
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_overflows(kind, stream):
    with pytest.raises(ContextOverflowError, match="context size") as raised:
        ask_agent(YiemAgent(kind("smol", base_url=URL, stream=stream)), "wine and cheese " * 2000)
    print(raised.value)


def test_the_responses_api_streams_an_answer_and_takes_it_back():
    with OpenAIResponses("smol", base_url=URL, temperature=0, max_tokens=12) as client:
        agent = YiemAgent(client, messages=HISTORY)
        for question in ("Tell me about wine.", "And about cheese?"):
            events = list(stream_agent(agent, question))
            deltas = texts(events)
            assert len(deltas) > 1 and "".join(deltas) == events[-1].response.text
