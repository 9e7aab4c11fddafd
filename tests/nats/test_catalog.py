"""Hundreds of tools with awkward names. YIEMAGENT_TEST_CATALOG names a folder with a real tools.json."""

import json
import os
import re
from pathlib import Path

import pytest

from yiemagent import AgentTool, Limits, YiemAgent, ask_agent
from yiemagent.nats import NatsTransport, serve_tools
from yiemagent.testing import ScriptedModel, tool_call


def generated():
    names = ["a.b", "a_b", "a b", "a/b", "ค้นหา", "ไวน์", "x" * 100 + "1", "x" * 100 + "2", "."]
    for number in range(112):
        names += [f"shop{number}.find", f"shop{number}_find", f"Shop{number}.v2.find", f"findShop{number}"]
    schema = {"type": "object", "properties": {"q": {"type": "string", "description": "words " * 100}}}
    return [{"name": name, "description": f"Tool {name}", "inputSchema": schema} for name in names]


def real():
    if not (folder := os.environ.get("YIEMAGENT_TEST_CATALOG")):
        pytest.skip("set YIEMAGENT_TEST_CATALOG to a folder that holds a tools.json")
    return json.loads(Path(folder, "tools.json").read_text())


def example_of(schema):
    if schema.get("enum") and schema.get("type") != "array":
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {name: example_of(schema.get("properties", {}).get(name, {})) for name in schema.get("required", [])}
    return {"integer": 1, "number": 1.5, "boolean": True, "array": []}.get(schema.get("type"), "x")


@pytest.mark.parametrize("catalog", [generated, real])
def test_457_tools_are_discovered_in_pages_and_each_is_called_by_its_own_name(connect, catalog):
    definitions, reached, methods = catalog(), [], []
    tools = [
        AgentTool(
            each["name"], each["description"], each["inputSchema"], lambda args, run: reached.append(run.tool_name)
        )
        for each in definitions
    ]
    serve_tools(connect(), "tools", tools)
    transport = NatsTransport(connect(), "tools")

    def counting(method, params, run):
        methods.append(method)
        return transport(method, params, run)

    def call_all(request):
        offered = [each["function"] for each in request["tools"] if each["function"]["name"] != "listTools"]
        return [tool_call(each["name"], **example_of(each["parameters"])) for each in offered]

    model = ScriptedModel(call_all, "done")
    with YiemAgent(model, mcp_server=counting, limits=Limits(max_turns=2)) as agent:
        assert len(agent.tools) == 457 + 1
        response = ask_agent(agent, "Call them all.")
    names = [each["function"]["name"] for each in model.requests[0]["tools"]]
    assert methods.count("tools/list") == 5
    assert len(set(names)) == 458 and all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)
    assert [(each.tool_name, each.text) for each in response.messages if getattr(each, "is_error", False)] == []
    assert reached == [each["name"] for each in definitions]
