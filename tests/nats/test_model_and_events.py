import json
import logging
import queue

import pytest

from tests.nats.helpers import SOON, Peer, eventually, in_background
from tests.nats.test_tools import Envelope, add
from tests.support.llm_server import chunk
from yiemagent import (
    AbortedError,
    ContextOverflowError,
    LLMError,
    LLMModel,
    ModelCost,
    Retry,
    RunEndEvent,
    TextDeltaEvent,
    YiemAgent,
    abort_agent,
    ask_agent,
    prompt_agent,
    stream_agent,
    take_response,
)
from yiemagent.nats import NatsEventSink, NatsLLM
from yiemagent.testing import ScriptedModel, tool_call

QUICK = Retry(attempts=2, max_delay=0)


def completion(**message):
    usage = {"prompt_tokens": 1000, "completion_tokens": 10}
    return {"choices": [{"message": {"role": "assistant", **message}, "finish_reason": "stop"}], "usage": usage}


def test_a_model_on_nats_runs_a_tool_loop(nats_server, connect):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
    model = ScriptedModel(completion(content=None, tool_calls=[call]), completion(content="สาม"))
    with Peer(nats_server) as peer:
        peer.respond("llm", lambda body: model(json.loads(body)))
        llm = NatsLLM(connect(), "llm", model=LLMModel("qwen3", cost=ModelCost(input=1)), temperature=0)
        *events, end = stream_agent(YiemAgent(llm, tools=[add]), "1 + 2?")
    assert "".join(event.text for event in events if isinstance(event, TextDeltaEvent)) == end.response.text == "สาม"
    assert (end.response.usage.input_tokens, end.response.cost) == (2000, 0.002)
    last = model.requests[-1]
    assert (last["model"], last["temperature"], last["tools"][0]["function"]["name"]) == ("qwen3", 0, "add")
    assert last["messages"][-1] == {"role": "tool", "tool_call_id": "c1", "content": "3"}
    assert not last.get("stream")


def test_a_model_takes_a_codec(connect):
    codec = Envelope()
    connect().serve("llm", lambda data: codec.encode(completion(content=codec.decode(data)["messages"][-1]["content"])))
    assert ask_agent(YiemAgent(NatsLLM(connect(), "llm", model="m", codec=codec)), "echo").text == "echo"


@pytest.mark.parametrize(
    ("reply", "complaint", "attempts"),
    [
        (b"<html>", "not JSON", 1),
        (b'"hello"', "not a chat completion", 1),
        ({"error": {"message": "bad role", "code": 400}}, "bad role", 1),
        ({"error": {"message": "overloaded", "code": 503}}, "overloaded", 2),
        (RuntimeError("out of memory"), "out of memory", 2),
    ],
)
def test_a_models_failures_are_sorted(connect, reply, complaint, attempts):
    model = ScriptedModel(reply, reply)
    connect().serve("llm", lambda data: model(json.loads(data)))
    with pytest.raises(LLMError, match=complaint):
        ask_agent(YiemAgent(NatsLLM(connect(), "llm", model="m"), retry=QUICK), "hi")
    assert len(model.requests) == attempts


def test_an_absent_or_slow_model_is_a_retryable_error(connect, gate):
    for complaint, timeout in (("No responders", None), ("timed out", 0.2)):
        agent = YiemAgent(NatsLLM(connect(), "llm", model="m", timeout=timeout), retry=Retry(attempts=1))
        with pytest.raises(LLMError, match=complaint) as caught:
            ask_agent(agent, "hi")
        assert caught.value.retryable
        connect().serve("llm", gate.hold)


def test_an_abort_ends_the_wait_for_a_model(connect, gate):
    connect().serve("llm", lambda data, run: gate.hold(run) and None)
    with YiemAgent(NatsLLM(connect(), "llm", model="m")) as agent:
        ticket = prompt_agent(agent, "hi")
        served = gate.next()
        abort_agent(agent)
        with pytest.raises(AbortedError):
            take_response(ticket, SOON)
    assert served.signal.wait(SOON)


def test_a_history_that_outgrows_max_payload_is_shortened(connect):
    connect().serve("llm", lambda data: completion(content="ok") | {"usage": None})
    agent = YiemAgent(NatsLLM(connect(), "llm", model="m"))
    assert [ask_agent(agent, "word " * 60_000).text for _ in range(5)] == ["ok"] * 5
    with pytest.raises(ContextOverflowError):
        ask_agent(agent, "x" * 2**20)


def run_with(sink, result="3"):
    def work() -> str:
        return result

    local = []
    model = ScriptedModel(tool_call("work"), "done")
    agent = YiemAgent(model, tools=[work], session_id="s", event_sink=lambda event: (local.append(event), sink(event)))
    assert ask_agent(agent, "go").text == "done"
    return [event.to_dict() for event in local]


def test_events_arrive_as_json_in_order(nats_server, connect):
    with Peer(nats_server) as peer:
        peer.subscribe("events")
        connection = connect()
        sent = [event for _ in range(50) for event in run_with(NatsEventSink(connection, "events"))]
        connection.close()
        assert [json.loads(body) for _, body in peer.received()] == sent


def test_subscribers_never_get_the_start_of_an_answer_twice(nats_server, connect):
    def breaks_off(request):
        yield chunk(content="Half")
        raise LLMError("The connection broke.", retryable=True)

    with Peer(nats_server) as peer:
        peer.subscribe("events")
        with connect() as connection, pytest.raises(LLMError, match="broke"):
            ask_agent(YiemAgent(breaks_off, retry=QUICK, event_sink=NatsEventSink(connection, "events")), "hi")
        events = [json.loads(body) for _, body in peer.received()]
    assert [event["text"] for event in events if event["type"] == "text_delta"] == ["Half"]


def test_an_event_that_is_too_large_goes_without_its_large_fields(nats_server, connect):
    with Peer(nats_server) as peer:
        peer.subscribe("events")
        NatsEventSink(connect(), "events")(TextDeltaEvent("x" * 2**20, run_id="r"))
        got = json.loads(peer.receive()[1])
    assert got == {"type": "text_delta", "run_id": "r", "session_id": None, "truncated": True}


@pytest.mark.parametrize("state", ["stop", "pause"])
@pytest.mark.parametrize("was_connected", [False, True])
def test_a_dead_broker_neither_holds_nor_fails_a_run(nats_server, connect, state, was_connected):
    connection = connect(connect_timeout=600)
    if was_connected:
        connection.publish("x")
    getattr(nats_server, state)()
    sink = NatsEventSink(connection, "events")
    assert in_background(lambda: [run_with(sink, "x" * 90_000) for _ in range(100)]).result(SOON)
    nats_server.stop()


def test_events_flow_again_when_the_broker_is_back_after_one_warning(nats_server, connect, caplog):
    sink, got = NatsEventSink(connect(), "events", codec=Envelope()), queue.SimpleQueue()
    nats_server.stop()
    for _ in range(20):
        run_with(sink)
    eventually(lambda: "being dropped" in caplog.text)
    nats_server.start()
    connect().serve("events", got.put)
    eventually(lambda: sink(RunEndEvent(run_id="later")) or not got.empty())
    assert Envelope().decode(got.get())["run_id"] == "later"
    assert len([record for record in caplog.records if record.levelno >= logging.WARNING]) == 1
