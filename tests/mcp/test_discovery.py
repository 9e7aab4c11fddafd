import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from yiemagent import (
    AbortedError,
    AgentTimeoutError,
    ErrorEvent,
    Limits,
    MCPError,
    ToolExecUpdateEvent,
    YiemAgent,
    abort_agent,
    ask_agent,
    prompt_agent,
    take_response,
)
from yiemagent.mcp import MCPClient, StdioTransport
from yiemagent.testing import ScriptedModel, tool_call

from .support import Server, call, definition, peer_command, stdio


class Chat:
    """An agent with a scripted model, and what came of it."""

    def __init__(self, mcp_server, *replies, **options):
        self.events = []
        self.model = ScriptedModel(*replies, *["Done."] * 3)
        self.agent = YiemAgent(self.model, mcp_server=mcp_server, event_sink=self.events.append, **options)

    def ask(self, **options):
        return [each for each in ask_agent(self.agent, "Go.", **options).messages if each.role == "tool"]

    @property
    def offered(self):
        return [[each["function"]["name"] for each in request["tools"]] for request in self.model.requests]

    @property
    def errors(self):
        return [each.message for each in self.events if isinstance(each, ErrorEvent)]


def refuse():
    raise ConnectionError("refused")


def time_out():
    threading.Event().wait(0.6)
    raise TimeoutError("timed out")


def search() -> str:
    return "local"


def test_discovery_waits_for_the_first_run_and_happens_once():
    server = Server("a")
    chat = Chat(server, tool_call("a"), tools=[search])
    assert server.requests == []
    assert chat.ask()[0].text == "a"
    chat.ask()
    assert chat.offered == [["search", "a", "listTools"]] * 3
    assert [method for method, _ in server.requests] == ["tools/list", "tools/call"]


def test_a_look_at_the_tools_discovers_them_and_gives_one_read_only_mapping():
    agent = Chat(Server("a")).agent
    assert list(agent.tools) == ["a", "listTools"]
    assert agent.tools is agent.tools
    with pytest.raises(TypeError):
        agent.tools["b"] = agent.tools["a"]


def test_without_a_server_there_is_no_list_tools():
    assert list(Chat(None, tools=[search]).agent.tools) == list(Chat([], tools=[search]).agent.tools) == ["search"]


@pytest.mark.parametrize("dialect", ["mcp", "yiemagent"])
def test_200_tools_over_several_pages_reach_the_model(dialect):
    names = [f"tool_{n}" for n in range(200)]
    chat = Chat(Server(*names, page=25, dialect=dialect), tool_call("tool_199"))
    assert chat.ask()[0].text == "tool_199"
    assert chat.offered[0] == [*names, "listTools"]


def test_a_server_that_is_down_at_first_costs_an_event_and_is_found_later():
    server = Server("a")
    server.down = refuse
    chat = Chat(server, tool_call("search"), tools=[search])
    assert chat.ask()[0].text == "local"
    assert chat.errors == ["MCP call error: refused"]
    assert len(server.requests) == 1
    server.down = None
    chat.ask()
    assert chat.offered == [["search", "listTools"], ["search", "listTools"], ["search", "a", "listTools"]]
    assert len(chat.errors) == 1


def test_a_server_that_fails_slowly_is_left_alone_by_later_agents_and_then_tried_again(monkeypatch):
    server = Server("a")
    server.down = time_out
    client = MCPClient(server)
    for _ in range(3):
        chat = Chat(client)
        chat.ask()
        assert chat.errors == ["MCP call error: timed out"]
    assert len(server.requests) == 1
    server.down = None
    assert "a" not in chat.agent.tools
    monkeypatch.setattr("yiemagent.mcp._catalog.time", SimpleNamespace(monotonic=lambda: time.monotonic() + 300))
    assert "a" in chat.agent.tools


def test_a_hang_that_outlasts_one_runs_deadline_does_not_fail_the_next():
    chat = Chat(lambda method, params, run: (run.signal.wait(30), refuse()))
    with pytest.raises(AgentTimeoutError):
        chat.ask(timeout=1)
    chat.ask(timeout=20)
    assert chat.offered == [["listTools"]]


def test_abort_ends_discovery_and_is_not_held_against_the_server():
    server, entered = Server("a"), threading.Event()

    def transport(method, params, run):
        if not entered.is_set():
            entered.set()
            run.signal.wait(30)
            refuse()
        return server(method, params)

    chat = Chat(transport)
    with chat.agent:
        ticket = prompt_agent(chat.agent, "Go.")
        assert entered.wait(30)
        abort_agent(chat.agent)
        with pytest.raises(AbortedError):
            take_response(ticket, timeout=15)
        chat.ask()
    assert chat.offered == [["a", "listTools"]]


def test_list_tools_lists_all_and_reports_new_ones_which_the_next_turn_can_call():
    server = Server("old")
    chat = Chat(
        server, lambda _: server.tools.append("new") or tool_call("listTools"), tool_call("new"), tools=[search]
    )
    listing, result = chat.ask()
    assert listing.added_tool_names == ("new",)
    assert all(f"- {name}: " in listing.text for name in ("search", "old", "new"))
    assert (listing.is_error, result.text, chat.errors) == (False, "new", [])


def test_list_tools_with_nothing_new_changes_nothing():
    chat = Chat(Server("a"), tool_call("listTools"))
    before = chat.agent.tools
    assert chat.ask()[0].added_tool_names == ()
    assert chat.agent.tools is before


def test_list_tools_tries_a_failed_server_at_once():
    server = Server("a")
    server.down = time_out
    chat = Chat(server, lambda _: setattr(server, "down", None) or tool_call("listTools"))
    assert chat.ask()[0].added_tool_names == ("a",)


def test_list_tools_says_that_a_server_is_down_and_keeps_its_tools():
    server = Server("a")
    chat = Chat(server, lambda _: setattr(server, "down", refuse) or tool_call("listTools"))
    [listing] = chat.ask()
    assert listing.is_error
    assert listing.text.startswith("MCP call error: refused")
    assert chat.offered[1] == ["a", "listTools"]


def test_in_a_clash_the_local_or_earlier_tool_stays_with_one_event():
    first, second = Server("search", "both"), Server("both", "own")
    replies = tool_call("search"), lambda _: second.tools.append("new") or tool_call("listTools"), tool_call("both")
    chat = Chat([first, second], *replies, tools=[search])
    assert chat.ask()[0].text == "local"
    assert first.requests[-1][0] == "tools/call"
    assert chat.offered[-1] == ["search", "both", "own", "new", "listTools"]
    assert [each.split("'")[1] for each in chat.errors] == ["search", "both"]


def test_several_servers_with_prefixes_and_one_of_them_down():
    down = Server("x")
    down.down = refuse
    servers = [
        MCPClient(Server("log"), prefix="git"),
        down,
        MCPClient(Server("log", "rm"), prefix="db", include=["log"]),
    ]
    chat = Chat(servers, tool_call("db_log"))
    assert chat.ask()[0].text == "log"
    assert chat.offered[0] == ["git_log", "db_log", "listTools"]
    assert len(chat.errors) == 1


@pytest.mark.parametrize("empty", [None, {}, {"properties": None, "required": None}, {"properties": []}])
def test_the_model_gets_schemas_with_the_properties_and_items_that_providers_need(empty):
    listy = {"type": "object", "properties": {"tags": {"type": "array", "minItems": 1}}}
    chat = Chat(Server(definition("bare", inputSchema=empty), definition("listy", inputSchema=listy)))
    chat.ask()
    assert [each["function"]["parameters"] for each in chat.model.requests[0]["tools"][:2]] == [
        {"type": "object", "properties": {}},
        {"type": "object", "properties": {"tags": {"type": "array", "minItems": 1, "items": {}}}},
    ]


def test_a_malformed_tool_is_reported_once():
    chat = Chat(Server("good", definition("bad", inputSchema=[])), tool_call("listTools"))
    chat.ask()
    assert chat.offered[-1] == ["good", "listTools"]
    assert chat.errors == ["The MCP tool 'bad' was left out: its inputSchema does not describe an object"]


@pytest.mark.parametrize(
    ("outcome", "text"),
    [
        (lambda: {"error": {"code": -32603, "message": "No such wine"}}, "MCP error: No such wine"),
        (refuse, "MCP call error: refused"),
        (lambda: {"result": {"content": [{"type": "text", "text": "Sold out"}], "isError": True}}, "Sold out"),
        (lambda: {"result": {"content": [], "isError": True}}, "The tool failed, and its server gave no reason."),
    ],
)
def test_the_model_reads_each_mcp_error_text(outcome, text):
    server = Server("a")
    chat = Chat(lambda method, params: outcome() if method == "tools/call" else server(method, params), tool_call("a"))
    [result] = chat.ask()
    assert (result.is_error, result.text) == (True, text)


def test_arguments_are_checked_before_they_reach_the_server():
    server = Server(definition("a", inputSchema={"type": "object", "required": ["city"]}))
    assert Chat(server, tool_call("a")).ask()[0].text.startswith("Missing required arguments: city")
    assert len(server.requests) == 1


def test_a_plain_transport_gets_the_agents_session_id():
    server = Server("a")
    Chat(server, tool_call("a"), session_id="s1").ask()
    assert [params["sessionId"] for _, params in server.requests] == ["s1", "s1"]


def test_agents_that_share_a_built_in_transport_share_its_list_and_leave_it_open():
    def request(_):
        with Chat(transport).agent as agent:
            return agent.tools["echo"]

    with StdioTransport(peer_command()) as transport, ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(request, range(32)))) == 1
        assert len(call(MCPClient(transport), "seen", method="tools/list")) == 2  # its two pages


def test_progress_a_list_change_and_a_huge_result_in_a_run():
    replies = tool_call("count", to=2), tool_call("grow"), tool_call("huge", mebibytes=5)
    with stdio("legacy") as client:
        chat = Chat(client, *replies, limits=Limits(max_result_chars=1000))
        counted, _, huge = chat.ask()
    updates = [each for each in chat.events if isinstance(each, ToolExecUpdateEvent)]
    assert [(each.tool_call_id, each.partial_result["progress"]) for each in updates] == [
        (counted.tool_call_id, step) for step in (1, 2)
    ]
    assert ["grown" in names for names in chat.offered] == [False, False, True, True]
    assert len(huge.text) < 1500


def test_a_missing_command_costs_an_event_and_not_the_run():
    chat = Chat(StdioTransport(["no-such-mcp-server"]))
    chat.ask()
    [event] = [each for each in chat.events if isinstance(each, ErrorEvent)]
    assert isinstance(event.error, MCPError)
    assert "no-such-mcp-server was not found" in event.message


@pytest.mark.parametrize("given", ["http://127.0.0.1/mcp", ["npx", "server"], {"command": "npx"}, StdioTransport, 3])
def test_a_bad_mcp_server_is_refused_when_the_agent_is_built(given):
    with pytest.raises(TypeError, match="mcp_server takes an MCPClient"):
        Chat(given)
