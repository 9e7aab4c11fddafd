"""The server's logic, with no broker."""

import contextlib
import threading

import pytest

from tests.nats.helpers import SOON
from yiemagent import AbortedError, AgentTool, MCPError, RunContext, YiemAgent, ask_agent, tool
from yiemagent.mcp import MCPClient
from yiemagent.mcp.server import ToolServer
from yiemagent.run import TRACE_HEADERS, AbortSignal
from yiemagent.testing import InProcessServer, ScriptedModel, tool_call


def add(a: int, b: int) -> int:
    return a + b


def test_it_serves_an_agent_in_pages_and_records_the_requests():
    server = InProcessServer([AgentTool(f"t{n}", "", {}, lambda args, n=n: n) for n in range(200)], page_size=64)
    with YiemAgent(ScriptedModel(tool_call("t199", x=1), "done"), mcp_server=server, session_id="s") as agent:
        assert ask_agent(agent, "go").messages[2].text == "199"
    assert [request["method"] for request in server.requests] == ["tools/list"] * 4 + ["tools/call"]
    params = server.requests[-1]["params"]
    assert (params["name"], params["arguments"], params["sessionId"]) == ("t199", {"x": 1}, "s")


def test_a_test_can_add_a_tool():
    server = InProcessServer()
    client = MCPClient(server)
    assert client.list_tools() == []
    server.tools["add"] = tool(add, label="Add up")
    assert [(each.name, each.label) for each in client.list_tools(refresh=True)] == [("add", "Add up")]


def test_failures_of_a_tool_are_results_and_an_unknown_tool_is_an_error():
    ran = []
    guarded = AgentTool("pay", "", {}, ran.append, needs_approval=True)
    client = MCPClient(InProcessServer([add, guarded, AgentTool("fail", "", {}, lambda args: 1 / 0)]))
    results = [client.call_tool(name, {"a": 1}) for name in ("add", "pay", "fail")]
    assert [(result.text.partition(":")[0], result.is_error) for result in results] == [
        ("Missing required arguments", True),
        ("Tool execution was blocked", True),
        ("ZeroDivisionError", True),
    ]
    assert ran == []
    with pytest.raises(MCPError, match="MCP error: Tool sub not found"):
        client.call_tool("sub")


def test_progress_and_abort_pass():
    def work(run: RunContext) -> bool:
        run.progress({"rows": 3})
        return run.signal.wait(SOON)

    run, seen = RunContext(), []
    with pytest.raises(AbortedError):
        client = MCPClient(InProcessServer([work]))
        client.call_tool("work", run=run, on_progress=lambda value: (seen.append(value), run.signal.abort()))
    assert seen == [{"rows": 3}]


def test_a_tool_that_timed_out_reports_no_more():
    go_on, reported, seen = threading.Event(), threading.Event(), []

    @tool(timeout=0.05)
    def slow(run: RunContext) -> None:
        go_on.wait(SOON)
        run.progress("late")
        reported.set()

    assert "timed out" in MCPClient(InProcessServer([slow])).call_tool("slow", on_progress=seen.append).text
    go_on.set()
    assert reported.wait(SOON) and seen == []


def test_it_answers_the_openings_of_both_eras():
    server = InProcessServer([add])
    assert "2026-07-28" in server("server/discover", {})["result"]["supportedVersions"]
    assert server("initialize", {"protocolVersion": "2025-06-18"})["result"]["protocolVersion"] == "2025-06-18"


def test_a_tracer_finds_the_callers_trace_and_surrounds_the_tool():
    steps = []

    @contextlib.contextmanager
    def span():
        steps.append("span")
        yield

    def sink(event):
        steps.append(TRACE_HEADERS.get())
        getattr(event, "_scopes", []).append(span)

    server = ToolServer([AgentTool("t", "", {}, lambda args: steps.append(TRACE_HEADERS.get()))], event_sink=sink)
    trace = {"traceparent": "00-1-2-01", "baggage": "a=b"}
    params = {"name": "t", "_meta": trace | {"tracestate": 5, "other": "x"}}
    server.answer({"id": 1, "method": "tools/call", "params": params}, AbortSignal(), print)
    assert steps == [trace, "span", trace, trace]
    assert TRACE_HEADERS.get() is None


def test_a_tool_server_gives_its_events_to_each_of_a_list_of_sinks():
    first, second = [], []
    server = ToolServer([AgentTool("t", "", {}, lambda args: "done")], event_sink=[first.append, second.append])
    server.answer({"id": 1, "method": "tools/call", "params": {"name": "t"}}, RunContext().signal, print)
    assert [type(event).__name__ for event in first] == ["ToolExecStartEvent", "ToolExecEndEvent"]
    assert second == first
