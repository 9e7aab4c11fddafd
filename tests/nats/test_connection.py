import asyncio
import contextvars
import enum
import gc
import json
import logging
import queue
import socket
import threading
import time

import pytest

from tests.nats.helpers import SOON, Peer, eventually, in_background, run_program
from tests.support.agents import library_threads
from tests.support.nats import NatsServer
from yiemagent import AbortedError, AgentTimeoutError, RunContext
from yiemagent.nats import NatsConnection, NatsError, NatsEventSink, NatsTransport, serve_tools


def our_threads():
    return [each.name for each in library_threads() if each.name.startswith("yiemagent-nats")]


def echo(data):
    return data


@pytest.mark.parametrize(
    ("sent", "got"),
    [
        (b"\x00\xff\r\n", b"\x00\xff\r\n"),
        ("ไวน์", "ไวน์".encode()),
        ({"a": ["\ud800"]}, b'{"a": ["\\ud800"]}'),
        (b"", b""),
    ],
)
def test_a_request_gets_its_handlers_reply(connect, sent, got):
    connect().serve("echo", echo)
    assert connect().request("echo", sent) == got


def test_a_body_of_another_type_is_refused(connect):
    with pytest.raises(TypeError, match=r"bytes, a string.*not int"):
        connect().publish("x", 5)


def test_threads_that_share_a_connection_get_their_own_replies(connect):
    connection = connect()
    connect().serve("echo", echo)
    calls = [in_background(lambda n=n: [connection.request("echo", f"{n}.{i}") for i in range(20)]) for n in range(32)]
    assert [call.result(SOON) for call in calls] == [[b"%d.%d" % (n, i) for i in range(20)] for n in range(32)]


def test_it_works_inside_a_running_event_loop(connect):
    async def main():
        connection = connect()
        connection.serve("echo", echo)
        return connection.request("echo", "hi")

    assert asyncio.run(main()) == b"hi"


def test_building_starts_nothing_and_connections_share_one_loop_that_ends_with_them(nats_server):
    first, second = NatsConnection(nats_server.url), NatsConnection(nats_server.url)
    NatsTransport(first, "a"), NatsEventSink(first, "b")
    assert our_threads() == []
    first.publish("a"), second.publish("a")
    assert our_threads() == ["yiemagent-nats"]
    first.close()
    second.publish("a")
    second.close()
    second.close()
    assert our_threads() == []
    with pytest.raises(NatsError, match="closed"):
        second.publish("a")


def test_a_dropped_connection_closes_itself_unless_it_serves(nats_server, connect):
    NatsConnection(nats_server.url).publish("a")
    gc.collect()
    eventually(lambda: not our_threads())
    server = NatsConnection(nats_server.url).serve("echo", echo)
    gc.collect()
    assert connect().request("echo", "still here") == b"still here"
    server.close()


def test_handlers_run_together_off_the_loop_and_in_a_clean_context(connect):
    together, user = threading.Barrier(4), contextvars.ContextVar("user", default="nobody")

    def handler(data):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        together.wait(SOON)
        found = user.get()
        user.set("somebody")
        return found

    connection = connect()
    connection.serve("who", handler)
    for _ in range(2):
        calls = [in_background(connection.request, "who") for _ in range(4)]
        assert [call.result(SOON) for call in calls] == [b"nobody"] * 4


def test_a_handler_can_use_its_own_connection(connect):
    connection = connect()
    connection.serve("inner", echo)
    connection.serve("outer", lambda data: connection.request("inner", data + b"!"))
    assert connection.request("outer", "hi") == b"hi!"


@pytest.mark.parametrize("error", [KeyError("x\r\nStatus: 503"), SystemExit(3), NatsError("inner"), AbortedError("no")])
def test_a_handler_that_raises_fails_that_request_alone(connect, error):
    def handler(data):
        if data:
            raise error

    connection = connect()
    connection.serve("x", handler, max_workers=1)
    with pytest.raises(NatsError, match=type(error).__name__):
        connection.request("x", "fail")
    assert connection.request("x") == b""


def test_published_messages_wait_for_a_worker_in_order(connect):
    got, connection = queue.SimpleQueue(), connect()
    with connection.serve("news", got.put, max_workers=1):
        for number in range(200):
            connection.publish("news", str(number))
    assert [int(got.get_nowait()) for _ in range(200)] == list(range(200))


def test_servers_share_messages_unless_they_have_no_queue(connect):
    shared, each, connection = [], [], connect()
    servers = [connection.serve("news", shared.append) for _ in range(2)]
    servers += [connection.serve("news", each.append, queue=None) for _ in range(2)]
    connection.publish("news", "x")
    for server in servers:
        server.close()
    assert (shared, each) == ([b"x"], [b"x", b"x"])


BAD_SUBJECTS = [
    "",
    "a b",
    "a\r\nPUB b 0",
    "a\tb",
    "a\x00",
    "a.*",
    "a.>",
    "a..b",
    ".a",
    "a.",
    "a\u2028",
    "\ud800",
    "x" * 5000,
]


@pytest.mark.parametrize("subject", BAD_SUBJECTS, ids=lambda subject: ascii(subject[:12]))
def test_a_subject_stays_one_subject(connect, subject):
    connection = connect()
    uses = [
        lambda: connection.publish(subject),
        lambda: connection.request(subject),
        lambda: connection.serve(subject, echo),
        lambda: connection.serve("fine", echo, queue=subject),
        lambda: serve_tools(connection, subject, []),
        lambda: NatsTransport(connection, subject),
        lambda: NatsEventSink(connection, subject),
    ]
    for use in uses:
        with pytest.raises(ValueError, match=r"the NATS (subject|queue group)"):
            use()


def test_a_subject_may_be_thai_or_an_enum(connect):
    class Subject(str, enum.Enum):  # noqa: UP042
        WINE = "ไวน์.แดง"

    connection = connect()
    connection.serve("ไวน์.แดง", echo)
    assert connection.request(Subject.WINE, "hi") == b"hi"


def test_no_responders_is_an_error_at_once(connect):
    with pytest.raises(NatsError, match=r"No responders on the NATS subject nobody\.home"):
        connect().request("nobody.home", timeout=None)


def test_beside_a_wildcard_listener_no_responders_is_a_timeout(nats_server, connect):
    with Peer(nats_server) as spy:
        spy.subscribe(">")
        with pytest.raises(AgentTimeoutError, match=r"nobody\.home timed out after 0\.2 s"):
            connect().request("nobody.home", timeout=0.2)


def test_the_default_timeout_is_not_half_a_second(connect):
    connection = connect()
    connection.serve("slow", lambda data: time.sleep(0.7))
    assert connection.request("slow") == b""


def test_no_size_near_max_payload_costs_the_connection(connect, gate):
    connection = connect()
    connection.serve("size", lambda data: str(len(data)))
    connection.serve("hold", gate.hold)
    held = in_background(connection.request, "hold", "alive")
    gate.next()
    outcomes = set()
    for size in range(2**20 - 140, 2**20 + 20, 7):
        try:
            outcomes.add(int(connection.request("size", b"x" * size)) == size)
        except NatsError as error:
            outcomes.add("max_payload is 1,048,576" in str(error) and "refused")
    assert outcomes == {True, "refused"}
    connection.publish("nobody", b"x" * 2**20)
    gate.open()
    assert held.result(SOON) == b"alive"


def test_an_oversize_reply_is_an_error_that_says_it_ran(connect):
    connection = connect()
    connection.serve("big", lambda data: b"x" * (2**20 + 1))
    with pytest.raises(NatsError, match=r"ran, but its reply was not sent.*max_payload"):
        connection.request("big", timeout=None)


def test_an_abort_ends_the_wait_and_signals_the_handler(connect):
    signals, run = queue.SimpleQueue(), RunContext()
    connect().serve("hold", lambda data, run: signals.put(run.signal) or (run.signal.wait(60) and None))
    call = in_background(connect().request, "hold", timeout=None, run=run)
    signal = signals.get(timeout=SOON)
    run.signal.abort()
    assert isinstance(call.exception(SOON), AbortedError)
    assert signal.wait(SOON)


@pytest.mark.parametrize("end", ["close", "broker"])
def test_calls_in_flight_fail_when_the_connection_ends(nats_server, connect, gate, end):
    connect().serve("hold", gate.hold)
    connection = connect()
    call = in_background(connection.request, "hold", timeout=None)
    gate.next()
    connection.close() if end == "close" else nats_server.stop()
    with pytest.raises(NatsError, match="may have run"):
        call.result(SOON)


def test_closing_a_callers_connection_signals_the_handler(connect, gate):
    connect().serve("hold", lambda data, run: gate.hold(run) and None)
    connection = connect()
    in_background(connection.request, "hold", timeout=None)
    served = gate.next()
    connection.close()
    assert served.signal.wait(SOON)


def test_what_was_published_is_at_the_broker_even_behind_a_full_socket(nats_server, connect):
    connection = connect()
    connection.publish("hello")
    with Peer(nats_server) as peer:
        peer.subscribe("last")
        nats_server.pause()
        for _ in range(20):
            with pytest.raises(AgentTimeoutError):
                connection.publish("big", b"x" * 10**6, timeout=0.01)
        last = in_background(connection.publish, "last", "word", timeout=None)
        with pytest.raises(TimeoutError):
            last.result(0.1)
        nats_server.resume()
        last.result(SOON)
        assert peer.received() == [("", b"word")]


def test_a_request_made_in_an_outage_fails_and_never_runs(nats_server, connect):
    ran, connection = [], connect()
    connection.serve("log", ran.append)
    connection.request("log", "before")
    nats_server.stop()
    for _ in range(3):
        with pytest.raises(NatsError):
            connection.request("log", "during")
        with pytest.raises(NatsError):
            connection.publish("log", "during")
    nats_server.start()
    connection.request("log", "after")
    assert ran == [b"before", b"after"]


def test_a_server_comes_back_by_itself_after_each_restart(nats_server, connect):
    connect().serve("echo", echo)
    caller = connect()
    for _ in range(3):
        assert caller.request("echo", "hi") == b"hi"
        nats_server.restart()


def test_a_frozen_broker_bounds_every_wait_and_its_requests_never_start(nats_server, connect):
    ran, connection = [], connect()
    server = connect().serve("log", ran.append)
    connection.request("log", "before")
    nats_server.pause()
    with pytest.raises(AgentTimeoutError):
        connection.request("log", "late", timeout=0.2)
    with pytest.raises(AgentTimeoutError):
        connection.publish("other", timeout=0.1)
    nats_server.resume()
    connection.request("log", "after")
    server.close()
    assert ran == [b"before", b"after"]


def test_closing_does_not_wait_for_a_frozen_broker_to_read(nats_server, connect):
    connection = connect()
    connection.serve("echo", echo)
    nats_server.pause()
    for _ in range(20):
        with pytest.raises(AgentTimeoutError):
            connection.publish("big", b"x" * 10**6, timeout=0.01)
    in_background(connection.close, 0).result(SOON)
    eventually(lambda: not our_threads())


def test_pings_find_a_broker_that_fell_silent(nats_server, connect):
    connection = connect(ping_interval=0.2)
    connection.serve("echo", echo)
    nats_server.pause()
    with pytest.raises(NatsError, match="lost"):
        connection.request("echo", timeout=None)


def test_a_refused_first_connect_fails_with_its_cause_and_is_tried_again(nats_server, connect, caplog):
    connection = connect()
    nats_server.stop()
    with pytest.raises(NatsError, match=rf"Could not connect to NATS at {nats_server.url} \(ConnectionRefusedError"):
        connection.request("x", timeout=None)
    with pytest.raises(NatsError, match="Could not connect"):
        connection.serve("x", echo)
    assert not [record for record in caplog.records if record.exc_info or record.levelno > logging.WARNING]
    nats_server.start()
    connection.publish("x")


def test_a_port_that_is_not_nats_is_given_up(connect):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        connection = connect(f"127.0.0.1:{silent.getsockname()[1]}", connect_timeout=0.2)
        with pytest.raises(NatsError, match=r"Could not connect.*TimeoutError"):
            connection.publish("x", timeout=None)


def test_the_next_broker_of_a_list_takes_over(nats_server, connect):
    with NatsServer() as spare:
        urls = [nats_server.url, spare.url]
        connect(urls, dont_randomize=True).serve("echo", echo)
        caller = connect(",".join(urls), dont_randomize=True)
        assert caller.request("echo", "first") == b"first"
        nats_server.restart()
        nats_server.stop()
        assert caller.request("echo", "second") == b"second"


@pytest.mark.parametrize("mode", ["threads", "gevent"])
def test_forked_children_get_their_own_replies_and_leave_the_parent_whole(nats_server, mode):
    done = run_program("forking", nats_server.url, mode)
    assert (done.stdout, done.stderr, done.returncode) == ("ok\n", "", 0)


def test_under_gevent_it_works_beside_djangos_orm_round_after_round(nats_server):
    done = run_program("green", nats_server.url, 15)
    assert (done.stdout, done.stderr, done.returncode) == ("ok\n", "", 0)


def test_a_process_exits_in_silence_with_a_hung_handler_and_sends_its_last_events(nats_server):
    with Peer(nats_server) as peer:
        peer.subscribe("events")
        done = run_program("leaving", nats_server.url)
        assert (done.stderr, done.returncode) == ("", 0)
        assert {json.loads(body)["run_id"] for _, body in peer.received()} == {
            "dropped",
            "kept",
            "after the main thread",
        }


def test_a_handler_may_close_its_own_connection(connect):
    connection = connect()
    server = connection.serve("quit", lambda data: connection.close(timeout=None) or "bye")
    assert connect().request("quit") == b"bye"
    assert server.wait(SOON)


def test_a_peer_that_breaks_the_parser_costs_only_a_reconnect(nats_server, connect):
    connect().serve("echo", echo)
    with Peer(nats_server) as peer:
        peer._socket.sendall(b"PUB echo \xff\xfe 0\r\n\r\n")
        peer.received()
    caller = connect()
    eventually(lambda: in_background(caller.request, "echo", "hi", timeout=1).exception(SOON) is None)
