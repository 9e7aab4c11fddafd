import json

import attrs
import pytest

import yiemagent
from tests.support.agents import Gate, add, roles
from yiemagent import AgentToolResult, Event, RunContext, YiemAgent, stream_agent, tool
from yiemagent.sessions import MemoryStore, Sessions
from yiemagent.testing import ScriptedModel, tool_call
from yiemagent.web import sse
from yiemagent.web._shown import SHOWN


def read(body):
    """As a browser does, but for its patience with NaN."""
    lines = b"".join(body).decode().splitlines()
    return [json.loads(line[5:], parse_constant=pytest.fail) for line in lines if line.startswith("data:")]


def test_any_text_arrives_as_it_was_and_forges_no_event():
    text = 'a\n\nevent: error\ndata: {"type": "forged"}\r\n\u2028\x85 ไวน์ \0 \ud800 </script>'
    events = read(sse(stream_agent(YiemAgent(lambda _: text), "go")))
    assert [each["type"] for each in events] == ["run_start", "turn_start", "text_delta", "turn_end", "run_end"]
    assert events[2]["text"] == events[-1]["response"]["text"] == text


@pytest.mark.parametrize("asked", [{}, {"reasoning": True}, {"tool_details": True}])
def test_reasoning_and_tool_details_are_left_out_unless_asked(asked):
    def look(query: str, run: RunContext):
        run.progress(["PROGRESS", float("nan")])
        return AgentToolResult("RESULT", details="DETAILS")

    def down(method, params):
        raise OSError("INTERNAL")

    call = {"id": "c", "function": {"name": "look", "arguments": '{"query": "ARGUMENT"}'}}
    model = ScriptedModel(
        {"message": {"reasoning_content": "THOUGHT", "tool_calls": [call]}}, tool_call("buy", query="ORDER")
    )
    tools = [look, tool(look, name="buy", needs_approval=True)]
    events = read(
        sse(stream_agent(YiemAgent(model, tools=tools, mcp_server=down, session_id="SESSION"), "go"), **asked)
    )
    words = ["THOUGHT", "ARGUMENT", "PROGRESS", "RESULT", "ORDER", "DETAILS", "SESSION", "INTERNAL"]
    expected = words[:1] if "reasoning" in asked else words[1:5] if asked else []
    assert [word for word in words if word in json.dumps(events)] == expected
    assert events[-1]["response"]["pending"][0]["tool_name"] == "buy"


@pytest.mark.parametrize(("failure", "code"), [(OSError("s3cret"), "failed"), (Gate().model, "timeout")])
def test_a_failure_is_the_last_event_and_has_no_internals(failure, code):
    events = read(
        sse(stream_agent(YiemAgent(ScriptedModel(failure)), "go", timeout=0.2 if code == "timeout" else None))
    )
    assert (events[-1]["type"], events[-1]["code"]) == ("error", code)
    assert "s3cret" not in str(events) and "run_end" not in str(events)


def test_the_applications_own_events_go_out_whole():
    @attrs.frozen
    class CartEvent(Event):
        items: int

    events = read(sse(stream_agent(YiemAgent(lambda _, run: run.emit(CartEvent(2)) or "ok"), "go")))
    assert (events[2]["type"], events[2]["items"]) == ("cart", 2)


@pytest.mark.parametrize(("frames", "saved"), [(0, []), (4, ["user", "assistant", "tool"])])
def test_closing_the_body_aborts_the_run_saves_it_valid_and_frees_the_lease(frames, saved):
    sessions = Sessions(lambda: YiemAgent(ScriptedModel(tool_call("add", a=1, b=1)), tools=[add]), MemoryStore())
    body = sse(sessions.stream("s", "go"))
    for _ in range(frames):
        next(body)
    body.close()
    with sessions.open("s", timeout=0) as agent:
        assert roles(agent) == saved


def test_each_event_of_the_library_has_a_rule_for_browsers():
    """An event with no rule would go out whole, as the application's own do."""
    exported = [getattr(yiemagent, name) for name in yiemagent.__all__]
    assert {each for each in exported if isinstance(each, type) and issubclass(each, Event)} == set(SHOWN)
