"""Every case of cases/, through the public API."""

import json

import pytest

from tests.models.kit import QUICKLY, Outcome, anthropic_events, anthropic_reply, cases
from tests.support.llm_server import Raw, sse
from yiemagent import AnthropicMessages, ContextOverflowError, LLMError, OpenAIChat
from yiemagent.testing import ScriptedModel

both_ways = pytest.mark.parametrize("streaming", [False, True], ids=["ask", "stream"])


def each(name, wanted=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(wanted, cases(name))), ids=lambda case: case["name"])


def check(case, outcome, next_request):
    expect = case["expect"]
    if expect.get("error"):
        with pytest.raises(LLMError):
            outcome.run()
        assert (outcome.ran, outcome.agent.messages) == ([], ())
        return
    outcome.run()
    assert outcome.first.text.strip() == expect["text"]
    assert outcome.reasoning == expect["reasoning"]
    assert outcome.ran == expect["calls"]
    assert len(outcome.errors) == expect.get("bad_calls", 0)
    if usage := expect.get("usage"):
        assert {"input": outcome.first.usage.input_tokens, "output": outcome.first.usage.output_tokens} == usage
    if expect["calls"] or outcome.errors:
        _, _, reply, *results = ([] if "system" not in next_request() else [None]) + next_request()["messages"]
        if "tool_calls" in reply:
            ids = [call["id"] for call in reply["tool_calls"]]
            assert all(ids) and len(set(ids)) == len(ids)
            assert [result["tool_call_id"] for result in results] == ids
            assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in reply["tool_calls"])
    for text in case.get("echo", ()):
        assert text in json.dumps(next_request())


def test_there_are_88_cases():
    assert sum(len(cases(name)) for name in ("replies", "streams", "errors")) == 88


@each("replies")
@both_ways
def test_a_reply_from_a_plain_callable(case, streaming):
    model = ScriptedModel(case["reply"], "Done.")
    check(case, Outcome(model, streaming=streaming), lambda: model.requests[1])


@each("replies")
@both_ways
def test_a_reply_from_a_server(case, streaming, serve):
    server = serve(case["reply"], "Done.")
    check(case, Outcome(OpenAIChat("m", base_url=server.url), streaming=streaming), lambda: server.requests[1].json)


@each("replies", lambda case: case["name"].startswith("anthropic"))
@both_ways
def test_a_reply_from_anthropic(case, streaming, serve):
    replies = [case["reply"], anthropic_reply("Done.")]
    server = serve(*[sse(anthropic_events(reply)) if streaming else reply for reply in replies])
    client = AnthropicMessages("m", base_url=server.root)
    check(case, Outcome(client, streaming=streaming), lambda: server.requests[1].json)


@each("streams")
@both_ways
@pytest.mark.parametrize("wrapped", [False, True], ids=["client", "wrapped"])
def test_a_stream(case, streaming, wrapped, serve):
    writes = [chunk.encode() for chunk in case["chunks"]]
    if size := case.get("write_bytes"):
        writes = [write[start : start + size] for write in writes for start in range(0, len(write), size)]
    kind = case.get("content_type", "text/event-stream; charset=utf-8")
    server = serve(Raw(writes, headers={"Content-Type": kind}), "Done.")
    client = OpenAIChat("m", base_url=server.url, stream=True)
    llm_call = (lambda request: client(request)) if wrapped else client
    check(case, Outcome(llm_call, streaming=streaming), lambda: server.requests[1].json)


@each("errors")
@both_ways
@pytest.mark.parametrize("kind", [OpenAIChat, AnthropicMessages])
def test_a_failure(case, streaming, kind, serve):
    server = serve(Raw(case["body"], case["status"], case["headers"]))
    with pytest.raises(LLMError) as raised:
        Outcome(kind("m", base_url=server.url), streaming=streaming, retry=QUICKLY).run()
    error = raised.value
    assert error.status == case["status"]
    assert isinstance(error, ContextOverflowError) == (case["expect"] == "overflow")
    assert error.retryable == (case["expect"] == "retry")
    assert len(server.requests) == (4 if case["expect"] == "retry" else 1)
