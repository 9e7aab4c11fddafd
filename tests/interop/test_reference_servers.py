"""server-everything and mcp-server-time."""

import pytest

from tests.mcp.support import call
from yiemagent import ImageContent
from yiemagent.mcp import HttpTransport, MCPClient, StdioTransport

from .support import free_port, installed, node_program, serving


@pytest.fixture(params=["stdio", "streamableHttp"])
def everything(request):
    command = [*node_program("server-everything"), request.param]
    if request.param == "stdio":
        with MCPClient(StdioTransport(command)) as client:
            yield client
    else:
        with serving(command, free_port()) as url, MCPClient(HttpTransport(url)) as client:
            yield client


def test_server_everything(everything):
    assert {"echo", "get-sum", "get-tiny-image"} <= {each.name for each in everything.list_tools()}
    assert everything.call_tool("echo", {"message": "ไวน์"}).text == "Echo: ไวน์"
    assert "5" in everything.call_tool("get-sum", {"a": 2, "b": 3}).text
    assert any(isinstance(part, ImageContent) for part in everything.call_tool("get-tiny-image").content)
    assert everything.call_tool("get-resource-links", {"count": 2}).text.count("[resource link ") == 2
    assert "temperature" in everything.call_tool("get-structured-content", {"location": "Chicago"}).details

    reports = []
    everything.call_tool("trigger-long-running-operation", {"duration": 0.3, "steps": 3}, on_progress=reports.append)
    assert reports == [{"progress": step, "total": 3} for step in (1, 2, 3)]

    uri = everything.request("resources/list")["resources"][0]["uri"]
    assert everything.request("resources/read", {"uri": uri})["contents"][0]["uri"] == uri


def test_server_everything_after_a_restart():
    port = free_port()
    with MCPClient(HttpTransport(f"http://127.0.0.1:{port}/mcp")) as client:
        for message in ("before", "after"):
            with serving([*node_program("server-everything"), "streamableHttp"], port):
                assert client.call_tool("echo", {"message": message}).text == f"Echo: {message}"


def test_mcp_server_time():
    with MCPClient(StdioTransport([installed("sdk1/bin/mcp-server-time"), "--local-timezone", "UTC"])) as client:
        assert [each.name for each in client.list_tools()] == ["get_current_time", "convert_time"]
        converted = call(client, "convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Bangkok")
        assert "T19:00" in converted["target"]["datetime"]
        assert client.call_tool("get_current_time", {"timezone": "Nowhere"}).is_error
