"""What a tool says of itself, and the rules that our own server has to keep."""

import math

import pytest

from yiemagent import AgentTool, RunContext, YiemAgent, ask_agent
from yiemagent.mcp import MCPClient
from yiemagent.mcp.server import ToolServer
from yiemagent.testing import InProcessServer, ScriptedModel, tool_call

from .support import Server, definition

VERSION, CAPABILITIES = (f"io.modelcontextprotocol/{key}" for key in ("protocolVersion", "clientCapabilities"))
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("schema", "result", "breach"),
    [
        (COUNT, {"structuredContent": {"n": 1}}, None),
        (COUNT, {"structuredContent": {"other": 1}}, "Missing fields: n"),
        (COUNT, {"structuredContent": {"n": "1"}}, "wrong type"),
        (COUNT, {"structuredContent": [1]}, "wrong type"),
        (COUNT, {}, "no structuredContent"),
        ({"type": "null"}, {"structuredContent": None}, None),
        ({"$ref": "https://schemas.invalid/never-fetched"}, {"structuredContent": 1}, None),
        ({"type": 5}, {"structuredContent": 1}, None),
    ],
)
def test_a_result_is_held_to_its_output_schema(schema, result, breach):
    def server(method, params):
        listing = {"tools": [definition("t", outputSchema=schema)]}
        return {"result": listing if method == "tools/list" else {"content": "the text", **result}}

    client = MCPClient(server)
    [tool] = client.list_tools()
    for got in (client.call_tool("t"), tool.execute({})):
        assert got.is_error == bool(breach)
        assert (breach or "") in got.text
        assert got.text.endswith("the text")


def test_annotations_decide_which_tools_need_approval():
    server = Server(
        definition("read", annotations={"readOnlyHint": True}),
        definition("drop", annotations={"readOnlyHint": False}),
        definition("odd", annotations="none"),  # for this one the function raises
    )
    client = MCPClient(server, needs_approval=lambda tool: not tool.annotations["readOnlyHint"])
    assert [each.needs_approval for each in client.list_tools()] == [False, True, True]
    response = ask_agent(YiemAgent(ScriptedModel(tool_call("drop")), mcp_server=client), "Drop it.")
    assert len(response.pending) == 1
    passed_on = MCPClient(InProcessServer(client.list_tools())).list_tools()
    assert [each.annotations for each in passed_on] == [{"readOnlyHint": True}, {"readOnlyHint": False}, {}]


def test_a_server_may_have_no_instructions():
    assert MCPClient(InProcessServer()).instructions() is None
    assert MCPClient(lambda method, params: {"error": {"code": -32601}}).instructions() is None


def test_a_served_schema_and_each_of_its_properties_is_an_object():
    server = InProcessServer([AgentTool("t", "", {"properties": {"any": True}}, lambda args: "")])
    [listed] = server("tools/list")["result"]["tools"]
    assert listed["inputSchema"] == {"type": "object", "properties": {"any": {}}}


@pytest.mark.parametrize("method", ["tools/list", "tools/call", "server/discover"])
@pytest.mark.parametrize(
    "meta", [{VERSION: "2026-07-28"}, {VERSION: "2026-07-28", CAPABILITIES: []}, {CAPABILITIES: {}}]
)
def test_a_modern_request_must_describe_itself_whole(method, meta):
    error = InProcessServer()(method, {"_meta": meta})["error"]
    assert (error["code"], error["message"][:15]) == (-32602, "_meta must have")


def test_served_progress_always_rises_and_loses_no_message():
    half = {"progress": 0.5, "total": 1}
    reports = [
        "start",
        half,
        half,
        half | {"message": "still"},
        {"progress": 0.1},
        {"progress": math.nan},
        {"progress": 9},
    ]

    def work(run: RunContext) -> None:
        for report in reports:
            run.progress(report)

    sent = []
    request = {"id": 1, "method": "tools/call", "params": {"name": "work", "_meta": {"progressToken": 1}}}
    ToolServer([work]).answer(request, RunContext().signal, lambda notice: sent.append(notice["params"]))
    values = [each["progress"] for each in sent]
    assert values == sorted(set(values))
    assert (len(values), values[-1], sent[2]["message"]) == (6, 9, "still")
