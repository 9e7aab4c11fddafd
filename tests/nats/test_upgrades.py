"""Nodes that give notice, and servers that die before they begin a call."""

import itertools
import logging
import socket
import threading
from contextlib import ExitStack

import psutil
import pytest

from tests.nats.helpers import SOON, Peer, eventually, in_background
from tests.nats.test_access import replies
from tests.support.nats import NatsServer
from yiemagent import MCPError
from yiemagent.mcp import MCPClient
from yiemagent.nats import NatsTransport


@pytest.fixture
def node(caplog):
    """Starts a node of one cluster."""
    caplog.set_level(logging.DEBUG, "yiemagent")
    with ExitStack() as stack:
        routes = []

        def start():
            with socket.create_server(("127.0.0.1", 0)) as free:
                route = f"nats://127.0.0.1:{free.getsockname()[1]}"
            others = ["--routes", ",".join(routes)] if routes else []
            routes.append(route)
            return stack.enter_context(NatsServer("--cluster_name", "c", "--cluster", route, *others))

        yield start


def wait_until_left(node):
    eventually(lambda: all(each.raddr[1:] != (node.port,) for each in psutil.Process().net_connections()))


def test_a_rolling_upgrade_fails_no_call_and_doubles_no_message(node, connect, gate):
    first, second, third = node(), node(), node()
    server, caller = (connect([first.url, second.url, third.url], dont_randomize=True) for _ in range(2))
    ran, heard, stop = [], [], threading.Event()
    server.serve("echo", lambda data: ran.append(data) or data)
    server.serve("news", heard.append, queue=None)
    server.serve("slow", gate.hold)
    for other in (second, third):
        with connect(other.url) as probe:
            eventually(lambda: replies(probe))  # the cluster has formed
    ran.clear()

    def keep_calling():
        for count in itertools.count(1):
            assert caller.request("echo", str(count), timeout=SOON) == b"%d" % count
            caller.publish("news", str(count))
            if stop.wait(0.002):
                return count

    in_flight, calling = in_background(caller.request, "slow", "kept"), in_background(keep_calling)
    gate.next()
    for leaving in (first, second):
        leaving.give_notice()
        wait_until_left(leaving)
        leaving.stop()
    stop.set()
    gate.open()
    count = calling.result(SOON)
    assert in_flight.result(SOON) == b"kept"
    assert ran == [b"%d" % each for each in range(1, count + 1)]
    eventually(lambda: len(heard) >= count)
    assert sorted(heard) == sorted(ran)


def test_with_no_other_node_the_old_one_serves_until_there_is_one(node, connect, caplog):
    with NatsServer() as second:
        first = node()
        second.stop()
        connection = connect([first.url, second.url], dont_randomize=True)
        connection.serve("echo", lambda data: data)
        first.give_notice()
        eventually(lambda: "Could not leave" in caplog.text)
        assert replies(connection)
        second.start()
        wait_until_left(first)
        assert replies(connection)
        assert "was lost" not in caplog.text


@pytest.mark.parametrize("method", ["tools/call", "tools/list"])
def test_a_server_that_dies_with_a_request_unread_is_noticed(nats_server, connect, program, tmp_path, method):
    server = program("tool_server", nats_server.url, tmp_path / "starts").ready()
    client = MCPClient(NatsTransport(connect(), "tools", timeout=600))
    server.pause()
    call = in_background(client.request, method, {"name": "work", "arguments": {"key": "a"}})
    with pytest.raises(TimeoutError):
        call.result(0.5)  # silence alone fails nothing
    server.kill()
    with pytest.raises(MCPError, match="went away"):
        call.result(SOON)


def test_it_is_noticed_while_others_of_its_group_live(nats_server, connect, program, tmp_path):
    doomed = program("tool_server", nats_server.url, tmp_path / "starts").ready()
    client = MCPClient(NatsTransport(connect(), "tools", timeout=600))
    client.call_tool("work", {"key": "a"})
    doomed.pause()
    call = in_background(client.call_tool, "work", {"key": "b"})
    with pytest.raises(TimeoutError):
        call.result(0.3)
    connect().serve("tools", lambda data: b"{}")
    doomed.kill()
    with pytest.raises(MCPError, match="went away"):
        call.result(SOON)


def test_a_slow_server_of_another_kind_gets_the_request_alone_while_ours_come_and_go(nats_server, connect):
    caller = connect()
    with connect().serve("work", lambda data: data):
        caller.request("work", "known")
    with Peer(nats_server) as foreign:
        foreign.subscribe("work")
        call = in_background(caller.request, "work", "slow")
        reply_to, body = foreign.receive()
        connect().serve("work", lambda data: data).close()
        with pytest.raises(TimeoutError):
            call.result(1.3)  # longer than the pause between two askings
        assert (body, foreign.received()) == (b"slow", [])
        foreign.publish(reply_to, b"done")
        assert call.result(SOON) == b"done"
