"""The client that the conformance suite runs. It uses the public API alone."""

import json
import os
import sys

import requests

from yiemagent.mcp import HttpTransport, MCPClient, OAuth


def consent(url):
    """The suite's authorization servers agree at once, with a redirect that is not followed."""
    return requests.get(url, allow_redirects=False, timeout=20).headers["location"]


def auth_for(scenario):
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    client = {name: context.get(name) for name in ("client_id", "client_secret")}
    if scenario.startswith("auth/client-credentials"):
        return OAuth(**client)
    if scenario.startswith("auth/"):
        document = "https://conformance-test.local/client-metadata.json"  # only a name: nobody fetches it
        return OAuth("http://localhost:3000/callback", open_url=consent, client_metadata_url=document, **client)
    return None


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
        case "elicitation-sep1034-client-defaults":
            return [("test_client_elicitation_defaults", {})]
    return [(each.name, {}) for each in tools] if scenario.startswith("auth/") else []


if __name__ == "__main__":
    scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
    transport = HttpTransport(sys.argv[-1], timeout=20, auth=auth_for(scenario))
    with MCPClient(transport, on_elicit=(lambda question: {}) if scenario.startswith("elicit") else None) as client:
        for name, arguments in calls(scenario, client.list_tools()):
            client.call_tool(name, arguments)
