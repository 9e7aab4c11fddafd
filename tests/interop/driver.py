"""The client that the conformance suite runs. It uses the public API alone."""

import json
import os
import sys

from yiemagent.mcp import HttpTransport, MCPClient


def calls(scenario, tools):
    match scenario:
        case "tools_call":
            return [(tools[0].name, {"a": 2, "b": 3})]
        case "sse-retry":
            return [("test_reconnection", {})]
        case "sep-2322-client-request-state" | "http-standard-headers" | "http-invalid-tool-headers":
            return [(each.name, {}) for each in tools]
        case "http-custom-headers":
            context = json.loads(os.environ["MCP_CONFORMANCE_CONTEXT"])
            return [(each["name"], each["arguments"]) for each in context["toolCalls"]]
        case "json-schema-2020-12-preservation":
            [schema] = [each.input_schema for each in tools if each.name == "json_schema_2020_12_tool"]
            return [("json_schema_echo", {"schema": schema})]
    return []


if __name__ == "__main__":
    with MCPClient(HttpTransport(sys.argv[-1], timeout=20)) as client:
        for name, arguments in calls(os.environ["MCP_CONFORMANCE_SCENARIO"], client.list_tools()):
            client.call_tool(name, arguments)
