"""Servers built on the official Python SDK, v1 and v2."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.mcp.support import call, eventually
from yiemagent import AbortedError, AgentTimeoutError, ImageContent, RunContext, YiemAgent, ask_agent
from yiemagent.mcp import HttpTransport, MCPClient, StdioTransport
from yiemagent.testing import ScriptedModel, tool_call

from .support import HERE, free_port, installed, serving

SETUPS = [
    *(("sdk1", mode, None) for mode in ("stdio", "sse", "json", "stateless")),
    *(("sdk2", mode, era) for mode in ("stdio", "sse", "json") for era in (None, "legacy")),
]


def command(sdk, *arguments):
    return [installed(f"{sdk}/bin/python"), str(HERE / "sdk_server.py"), *map(str, arguments)]


@contextmanager
def connected(sdk, mode, era, timeout=60, **options):
    if mode == "stdio":
        with MCPClient(StdioTransport(command(sdk, mode), era=era, timeout=timeout), **options) as client:
            yield client
    else:
        port = free_port()
        with (
            serving(command(sdk, mode, port), port) as url,
            MCPClient(HttpTransport(url, era=era, timeout=timeout), **options) as client,
        ):
            yield client


@pytest.mark.parametrize(("sdk", "mode", "era"), SETUPS)
def test_listing_calling_progress_and_threads(sdk, mode, era):
    with connected(sdk, mode, era) as client:
        assert client.call_tool("cellar.find", {"region": " เขาใหญ่"}).details == {"name": " เขาใหญ่", "year": 2019}
        tools = {each.label: each for each in client.list_tools()}
        assert tools["Echo"].input_schema["required"] == ["value"]
        assert client.call_tool("echo", {"value": "ไวน์\u2028\n"}).text == "ไวน์\u2028\n"
        assert client.call_tool("label").content == (ImageContent("iVBORw==", "image/png"),)
        assert client.call_tool("fail").is_error
        assert client.instructions() == "Mind the cellar."
        assert client.call_tool("no_such_tool").is_error

        reports = []
        assert client.call_tool("count", on_progress=reports.append).text == "counted"
        expected = [{"progress": step, "total": 3, "message": f"step {step}"} for step in (1, 2, 3)]
        assert reports == ([] if mode == "json" else expected)

        values = [str(n) for n in range(32)]
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda value: client.call_tool("meet", {"value": value}).text, values)) == values

        model = ScriptedModel(tool_call(tools["cellar.find"].name, region="Rioja"), "Found.")
        response = ask_agent(YiemAgent(model, mcp_server=client), "Find a Rioja.")
        assert [each.details for each in response.messages if each.role == "tool"] == [{"name": "Rioja", "year": 2019}]


@pytest.mark.parametrize(("sdk", "mode", "era"), [each for each in SETUPS if each[1] in ("stdio", "sse")])
def test_abort_cancels_the_tool_on_the_server(sdk, mode, era):
    run = RunContext()
    with connected(sdk, mode, era) as client, ThreadPoolExecutor(1) as pool:
        hanging = pool.submit(client.call_tool, "hang", run=run)
        assert eventually(lambda: call(client, "counted", what="waiting"))
        run.signal.abort()
        assert isinstance(hanging.exception(10), AbortedError)
        assert eventually(lambda: call(client, "counted", what="cancelled"))


@pytest.mark.parametrize("sdk", ["sdk1", "sdk2"])
@pytest.mark.parametrize("mode", ["stdio", "sse"])
def test_a_list_change_is_noticed(sdk, mode):
    with connected(sdk, mode, None) as client:
        assert "grown" not in [each.name for each in client.list_tools()]
        client.call_tool("grow")
        assert eventually(lambda: "grown" in [each.name for each in client.list_tools()])


@pytest.mark.parametrize(("sdk", "era"), [("sdk1", None), ("sdk2", None), ("sdk2", "legacy")])
def test_the_client_outlives_a_restart_of_the_server(sdk, era):
    port = free_port()
    with MCPClient(HttpTransport(f"http://127.0.0.1:{port}/mcp", era=era)) as client:
        for value in ("before", "after"):
            with serving(command(sdk, "sse", port), port):
                assert client.call_tool("echo", {"value": value}).text == value


@pytest.mark.parametrize(("sdk", "mode", "era"), [each for each in SETUPS if each[1] in ("stdio", "sse")])
def test_questions_reach_their_own_user_and_an_abort_or_a_deadline_ends_the_call(sdk, mode, era):
    over = threading.Event()

    def on_elicit(question, run):
        if run.deps in ("aborts", "dawdles"):
            if run.deps == "aborts":
                aborted.signal.abort()
            over.wait(60)
        assert (question.message, list(question.schema["properties"])) == (f"What for {run.deps}?", ["wine", "bottles"])
        return None if run.deps == "nobody" else {"wine": run.deps}

    def order(who):
        return client.call_tool("order", {"who": who}, run=RunContext(deps=who)).text

    aborted = RunContext(deps="aborts")
    with connected(sdk, mode, era, on_elicit=on_elicit) as client, ThreadPoolExecutor(8) as pool:
        users = [f"user {n}" for n in range(16)]
        assert list(pool.map(order, users)) == [f"2 of {user}" for user in users]
        assert order("nobody") == "decline"
        with pytest.raises(AbortedError):
            client.call_tool("order", {"who": "aborts"}, run=aborted)
        agent = YiemAgent(ScriptedModel(tool_call("order", who="dawdles"), "Done."), mcp_server=client)
        with pytest.raises(AgentTimeoutError):
            ask_agent(agent, "Order.", deps="dawdles", timeout=1)
        assert order("ann") == "2 of ann"
        over.set()
