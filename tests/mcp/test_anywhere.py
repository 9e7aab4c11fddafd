"""Both transports after a fork, under gevent and inside an asyncio loop."""

import asyncio

import pytest

from yiemagent.mcp import HttpTransport, MCPClient

from .http_peer import HttpPeer
from .support import run_script, stdio

GEVENT = "from gevent import monkey; monkey.patch_all()"
CLIENT = """
        import os, sys, threading
        from yiemagent import AbortedError, RunContext
        from yiemagent.mcp import HttpTransport, MCPClient
        client = MCPClient(HttpTransport(sys.argv[2])) if sys.argv[1] == "http" else stdio("legacy")
"""
both_transports = pytest.mark.parametrize("kind", ["stdio", "http"])


@pytest.fixture
def peer():
    with HttpPeer("legacy", "announces") as peer:
        yield peer


@both_transports
@pytest.mark.parametrize("first", ["", GEVENT], ids=["threads", "gevent"])
def test_forked_children_get_their_own_answers_and_leave_the_parents_server_alone(kind, first, peer):
    script = """
        def server():
            return call(client, "about")["pid"] if sys.argv[1] == "stdio" else None

        def talk(who):
            assert client.list_tools()
            for n in range(30):
                assert client.call_tool("echo", {"value": f"{who} {n}"}).text == f"{who} {n}"

        talk("parent")
        parents, children = server(), []
        for number in range(4):
            if not (pid := os.fork()):
                if number:  # the first closes a client that it never used
                    talk(number)
                    assert parents is None or server() != parents
                if number < 3:  # the last leaves it to exit
                    client.close()
                sys.exit()
            children.append(pid)
        talk("parent")
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4
        talk("parent")
        assert server() == parents
    """
    run_script(CLIENT + script, kind, peer.url, first=first)
    if kind == "http":
        assert len(peer.got("initialize")) == 4
        assert "session-0" in peer.sessions
        ports = {(each.port, each.headers["Mcp-Session-Id"]) for each in peer.got("tools/call")}
        assert len(ports) == len(dict(ports)) == 4


@both_transports
def test_greenlets_share_a_client_and_can_be_aborted(kind, peer):
    script = """
        import gevent
        values = [str(n) * 100_000 for n in range(8)]
        calls = [gevent.spawn(client.call_tool, "meet", {"value": value}) for value in values]
        assert [each.get().text for each in calls] == values
        run = RunContext()
        try:
            client.call_tool("hang", run=run, on_progress=lambda _: gevent.spawn(run.signal.abort))
        except AbortedError:
            print(client.call_tool("echo", {"value": "again"}).text)
        client.close()
        print(threading.active_count())
    """
    assert run_script(CLIENT + script, kind, peer.url, first=GEVENT).split() == ["again", "1"]


@both_transports
def test_it_works_inside_a_running_asyncio_loop(kind, peer):
    async def main():
        with stdio() if kind == "stdio" else MCPClient(HttpTransport(peer.url)) as client:
            return client.call_tool("echo", {"value": "hi"}).text

    assert asyncio.run(main()) == "hi"
