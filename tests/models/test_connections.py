"""Sockets: abort and deadlines in each phase, size caps, pooling, forks, TLS and proxies."""

import gc
import gzip
import itertools
import json
import logging
import os
import random
import select
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import urllib3

from tests.models.kit import ONCE, Outcome, cases, eventually, sockets_to, texts
from tests.support.agents import library_threads
from tests.support.llm_server import Raw, chunk, completion, error, event, sse
from yiemagent import (
    AbortedError,
    AgentTimeoutError,
    LLMError,
    OpenAIChat,
    RetryEvent,
    RunContext,
    YiemAgent,
    abort_agent,
    ask_agent,
    prompt_agent,
    stream_agent,
    take_response,
)
from yiemagent._base.cancel import CancelScope
from yiemagent._http.endpoint import Endpoint, HttpError
from yiemagent._http.sse import EventTooLargeError, ServerEvent, SSEParser

SOON = 5  # a generous bound on "at once": nothing here would end by itself in under 30 s


def hello(text="Hello"):
    return {"messages": [{"role": "user", "content": text}]}


def echo(request):
    return request.json["messages"][-1]["content"]


def answer(client, text):
    return client(hello(text))["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl") and not os.environ.get("CI"):
        pytest.skip("install openssl, which makes the test's certificate")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=t"
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    return context, str(folder / "cert")


class Stuck:
    """A server at which a request sticks in one phase. `reached()` waits until it has."""

    def __init__(self, phase, serve, stack, monkeypatch, tls):
        self.message, self.stream = "Hello", phase == "stream"
        self.release = threading.Event()
        arrived = threading.Event()
        self.reached = lambda: arrived.wait(SOON)
        if phase in ("connect", "handshake", "send"):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
            self.port = listener.getsockname()[1]
            self.url = f"{'https' if phase == 'handshake' else 'http'}://127.0.0.1:{self.port}"
            self.message = "x" * 20_000_000 if phase == "send" else "Hello"
            self.others = 0
            if phase == "connect":  # a full backlog leaves further connections unanswered
                for _ in range(3):
                    stack.enter_context(filler := socket.socket())
                    filler.setblocking(False)
                    filler.connect_ex(("127.0.0.1", self.port))
                self.others = len(sockets_to(self.port))
            self.reached = lambda: eventually(lambda: len(sockets_to(self.port)) > self.others) or True
            return

        def stick(request):
            def writes(first, drip=None):
                yield first
                arrived.set()
                while drip and not self.release.wait(0.02):
                    yield drip
                request.wait_for_hangup()

            return {
                "headers": Raw(writes(b""), status=None),
                "dripping headers": Raw(writes("HTTP/1.1 200 OK\r\nX-Slow: ", "a"), status=None),
                "body": Raw(writes('HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n{"a"', " "), status=None),
                "body without a length": Raw(writes(f"HTTP/1.1 200 OK\r\n\r\n{json.dumps(completion('Hi'))}"), None),
                "stream": sse(writes(event(chunk(content="Dry")), ": ping\n\n")),
            }.get(phase, Raw(writes(b""), status=None))

        server = serve(stick, tls=tls[0] if phase == "tls" else None)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", tls[1])
        self.port, self.url, self.others = server.port, server.url, 0
        if phase == "lookup":
            resolve = socket.getaddrinfo

            def never_resolve(host, *args, **kwargs):
                if host == "127.0.0.1":
                    return resolve(host, *args, **kwargs)
                arrived.set()
                self.release.wait(30)
                raise socket.gaierror(socket.EAI_NONAME, "unknown")

            monkeypatch.setattr(socket, "getaddrinfo", never_resolve)
            self.url = "http://model.invalid/v1"

    def check_that_nothing_is_left(self):
        assert len(sockets_to(self.port)) == self.others
        self.release.set()
        eventually(lambda: not library_threads())


PHASES = ["lookup", "connect", "handshake", "send", "headers", "tls", "dripping headers"]
PHASES += ["body", "body without a length", "stream"]


@pytest.fixture(params=PHASES)
def stuck(request, serve, monkeypatch, certificate):
    with ExitStack() as stack:
        yield Stuck(request.param, serve, stack, monkeypatch, certificate)


@pytest.mark.parametrize("wrapped", [False, True], ids=["client", "wrapped"])
def test_abort_cuts_each_phase_and_closes_the_socket(stuck, wrapped):
    client = OpenAIChat("m", base_url=stuck.url, stream=stuck.stream)
    agent = YiemAgent((lambda request: client(request)) if wrapped else client)
    ticket = prompt_agent(agent, stuck.message)
    assert stuck.reached()
    abort_agent(agent)
    with pytest.raises(AbortedError):
        take_response(ticket, SOON)
    stuck.check_that_nothing_is_left()


def test_the_clients_timeout_is_a_deadline_for_all_phases(stuck):
    client = OpenAIChat("m", base_url=stuck.url, stream=stuck.stream, timeout=0.2)
    started = time.monotonic()
    with pytest.raises(LLMError, match=r"Timed out after 0\.2 s") as raised:
        ask_agent(YiemAgent(client, retry=ONCE), stuck.message)
    assert time.monotonic() - started < SOON and raised.value.retryable
    stuck.check_that_nothing_is_left()


def test_a_runs_timeout_cuts_each_phase(stuck):
    started = time.monotonic()
    with pytest.raises(AgentTimeoutError):
        ask_agent(YiemAgent(OpenAIChat("m", base_url=stuck.url, stream=stuck.stream)), stuck.message, timeout=0.2)
    assert time.monotonic() - started < SOON
    stuck.check_that_nothing_is_left()


def test_abort_cuts_a_backoff(serve):
    waiting = threading.Event()
    client = OpenAIChat("m", base_url=serve(error(429, "Slow down", Retry_After="50")).url)
    agent = YiemAgent(client, event_sink=lambda each: isinstance(each, RetryEvent) and waiting.set())
    ticket = prompt_agent(agent, "Hello")
    assert waiting.wait(SOON)
    abort_agent(agent)
    with pytest.raises(AbortedError):
        take_response(ticket, SOON)


def half_a_stream(hung_up, go_on=None):
    def step(request):
        def writes():
            yield event(chunk(content="Dry"))
            if go_on and go_on.wait(30):
                yield event(chunk("stop", content=" and mild."))
            elif request.wait_for_hangup():
                hung_up.set()

        return sse(writes())

    return step


@pytest.mark.parametrize("how", ["close", "abort"])
def test_a_suspended_stream_hangs_up_when_it_is_given_up(how, serve):
    hung_up = threading.Event()
    agent = YiemAgent(OpenAIChat("m", base_url=serve(half_a_stream(hung_up)).url))
    events = stream_agent(agent, "Hello")
    next(each for each in events if texts([each]))
    events.close() if how == "close" else abort_agent(agent)
    assert hung_up.wait(SOON)
    events.close()


def test_chunks_that_are_dropped_unread_close_their_socket(serve):
    hung_up = threading.Event()
    OpenAIChat("m", base_url=serve(half_a_stream(hung_up)).url, stream=True)(hello())
    assert hung_up.wait(SOON)


def test_a_stream_is_over_at_its_end_marker_though_the_server_keeps_it_open(serve):
    def step(request):
        return sse(
            itertools.chain([event(chunk(content="Dry.")), event("[DONE]")], iter(request.wait_for_hangup, True))
        )

    client = OpenAIChat("m", base_url=serve(step).url, stream=True)
    assert ask_agent(YiemAgent(client), "Hello", timeout=SOON).text == "Dry."


@pytest.mark.parametrize(
    "step",
    [
        lambda request: Raw(itertools.repeat(b"{" * 2**20)),
        lambda request: Raw("HTTP/1.1 200 OK\r\nContent-Length: 9999999999\r\n\r\n", status=None),
        lambda request: Raw(gzip.compress(b"{" * 2**26, 1), headers={"Content-Encoding": "gzip"}),
        lambda request: sse(itertools.chain(["data: "], itertools.repeat(b"x" * 2**20))),
        lambda request: sse(itertools.repeat(event(chunk(content="x" * 2**20)))),
    ],
    ids=["endless", "announced", "compressed", "one event", "many events"],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_past_the_cap_is_refused(step, stream, serve):
    server = serve(step)
    with pytest.raises(LLMError, match=r"too large.*33,554,432") as raised:
        ask_agent(YiemAgent(OpenAIChat("m", base_url=server.url, stream=stream)), "Hello")
    assert not raised.value.retryable


@pytest.mark.parametrize("stream", [False, True])
def test_one_connection_serves_many_turns_with_no_thread_and_no_cookie(stream, serve):
    reply = Raw(json.dumps(completion("Dry.")), headers={"Set-Cookie": "who=alice"})
    threads = []
    server = serve(reply, error(400, "No"), lambda request: threads.extend(library_threads()) or "Dry.")
    eventually(lambda: not library_threads())
    with OpenAIChat("m", base_url=server.url, stream=stream) as client:
        for _ in range(5):
            with suppress(LLMError):
                Outcome(client).run()
    assert (len(server.requests), len(server.connections), threads, sockets_to(server.port)) == (5, 1, [], [])
    assert not any("cookie" in request.headers for request in server.requests)
    assert Outcome(client).run().response.text == "Dry."


def test_a_connection_that_the_server_closed_while_idle_is_replaced(serve):
    server = serve(echo)
    client = OpenAIChat("m", base_url=server.url.replace("127.0.0.1", "localhost"))
    assert answer(client, "one") == "one"
    server.hang_up()
    eventually(lambda: [each.status for each in sockets_to(server.port)] == ["CLOSE_WAIT"])
    assert answer(client, "two") == "two"


def test_a_post_is_never_resent_and_a_failure_says_whether_it_went_out(serve):
    server = serve(Raw(), None)
    endpoint = Endpoint(server.url)
    endpoint.request("POST", body=b"{}").close()
    with pytest.raises(HttpError) as raised:
        endpoint.request("POST", body=b"{}")
    assert (raised.value.sent, len(server.requests), len(server.connections)) == (True, 2, 1)
    with pytest.raises(HttpError) as raised:
        endpoint.request("POST", body=b"{}", scope=CancelScope(0))
    assert (raised.value.sent, len(server.requests)) == (False, 2)


def test_48_threads_get_their_own_answers_and_keep_their_connections(serve, caplog):
    together = threading.Barrier(48)
    server = serve(lambda request: (together.wait(30), echo(request))[1])
    client = OpenAIChat("m", base_url=server.url)
    with caplog.at_level(logging.WARNING), ThreadPoolExecutor(48) as pool:
        words = [f"word {number}" for number in range(48 * 4)]
        assert list(pool.map(answer, itertools.repeat(client), words)) == words
    assert (len(server.connections), caplog.records) == (48, [])


@pytest.mark.skipif(hasattr(urllib3, "HttpVersion"), reason="urllib3-future keeps all that were in use together")
def test_a_burst_leaves_at_most_100_idle_connections_and_they_go_with_the_client(serve):
    together = threading.Barrier(110)
    server = serve(lambda request: (together.wait(30), echo(request))[1])
    client = OpenAIChat("m", base_url=server.url)
    with ThreadPoolExecutor(110) as pool:
        list(pool.map(answer, itertools.repeat(client), ["burst"] * 110))
    server.script = [echo]
    assert answer(client, "later") == "later"
    assert (len(server.connections), len(sockets_to(server.port))) == (110, 100)
    del client
    gc.collect()
    assert sockets_to(server.port) == []


def test_a_late_abort_spares_the_next_user_of_the_connection(serve):
    run = RunContext()
    server = serve(Raw("one"), lambda request: run.signal.abort() or Raw("two"))
    endpoint = Endpoint(server.url)
    with endpoint.request("GET", scope=CancelScope(None, run.signal)) as first:
        assert first.read() == b"one"
        with endpoint.request("GET") as second:
            assert second.read() == b"two"
    assert len(server.connections) == 1


def in_a_child(work):
    if (pid := os.fork()) == 0:
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return pid


def test_each_forked_child_gets_its_own_answers(serve):
    server = serve(echo)
    client = OpenAIChat("m", base_url=server.url)
    assert answer(client, "parent") == "parent"

    def work():
        words = [f"{os.getpid()} {number}" for number in range(25)]
        return [answer(client, word) for word in words] == words and client.close() is None

    assert [os.waitpid(pid, 0)[1] for pid in [in_a_child(work) for _ in range(4)]] == [0] * 4
    assert answer(client, "parent") == "parent"
    assert (len(server.connections), server.requests[-1].port) == (5, server.requests[0].port)


def test_an_abort_in_a_child_leaves_the_parents_stream_alone(serve):
    go_on, run = threading.Event(), RunContext()
    chunks = OpenAIChat("m", base_url=serve(half_a_stream(None, go_on)).url, stream=True)(hello(), run=run)
    next(chunks)
    assert os.waitpid(in_a_child(lambda: run.signal.abort() or chunks.close() or True), 0)[1] == 0
    go_on.set()
    assert [each["choices"][0]["delta"]["content"] for each in chunks] == [" and mild."]


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys, gevent
from yiemagent import *
client = OpenAIChat("m", base_url=sys.argv[1])
asks = [gevent.spawn(ask_agent, YiemAgent(client), str(number)) for number in range(20)]
assert [ask.get().text for ask in asks] == [str(number) for number in range(20)]
agent = YiemAgent(client)
gevent.spawn_later(0.2, abort_agent, agent)
try:
    ask_agent(agent, "hang", timeout=20)
except AbortedError:
    print("aborted")
"""


@pytest.mark.parametrize("tls", [False, True])
def test_greenlets_share_a_client_and_can_be_aborted(tls, serve, certificate, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate[1])
    together = threading.Barrier(20)

    def step(request):
        request.wait_for_hangup() if echo(request) == "hang" else together.wait(30)
        return echo(request)

    server = serve(step, tls=certificate[0] if tls else None)
    done = subprocess.run([sys.executable, "-c", UNDER_GEVENT, server.url], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("aborted\n", "")


FORK_UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import os, signal, sys, gevent
signal.alarm(60)
from yiemagent import *
chunks = OpenAIChat("m", base_url=sys.argv[1], stream=True, timeout=20)({"messages": []})
next(chunks)

def rest():
    try:
        return next(chunks)["choices"][0]["delta"]["content"]
    except LLMError as error:
        return f"retryable: {error.retryable}"

reader = gevent.spawn(rest)
gevent.sleep(0)
ear, bell = os.pipe()
if os.fork() == 0:
    print("forked", flush=True)
    print("child", reader.get(), flush=True)
    os.write(bell, b"!")
    os._exit(0)
os.read(ear, 1)  # blocks every greenlet, so that the child is the first to see the bytes
print("parent", reader.get())
"""


def test_a_greenlet_in_a_forked_child_does_not_take_its_parents_reply(serve):
    go_on = threading.Event()
    command = [sys.executable, "-c", FORK_UNDER_GEVENT, serve(half_a_stream(None, go_on)).url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "forked\n"
        go_on.set()
        assert process.stdout.read() == "child retryable: False\nparent  and mild.\n"


def test_tls_is_verified_against_requests_ca_bundle(serve, certificate, monkeypatch):
    server = serve(echo, tls=certificate[0])
    with pytest.raises(LLMError, match=r"certificate.*REQUESTS_CA_BUNDLE") as raised:
        answer(OpenAIChat("m", base_url=server.url), "one")
    assert (raised.value.retryable, server.requests) == (False, [])
    client = OpenAIChat("m", base_url=server.url)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "/no/such/file")
    with pytest.raises(LLMError, match="REQUESTS_CA_BUNDLE names /no/such/file"):
        answer(client, "two")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate[1])
    assert [answer(client, "three"), answer(client, "ไ" * 500_000)] == ["three", "ไ" * 500_000]


def test_http_proxy_and_no_proxy(serve, monkeypatch):
    proxy, server = serve("By proxy."), serve("Direct.")
    monkeypatch.setenv("HTTP_PROXY", proxy.root.replace("//", "//me:pw@"))
    assert answer(OpenAIChat("m", base_url=server.url), "Hello") == "By proxy."
    assert proxy.requests[0].path == f"{server.url}/chat/completions"
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6cHc="
    monkeypatch.setenv("NO_PROXY", "example.com,127.0.0.1")
    assert answer(OpenAIChat("m", base_url=server.url), "Hello") == "Direct."


def test_https_proxy_tunnels_and_abort_cuts_the_tunnel(serve, certificate, monkeypatch):
    run = RunContext()
    server = serve(echo, lambda request: run.signal.abort() or (request.wait_for_hangup() and None), tls=certificate[0])

    def tunnel(request):
        near = request.connection
        with socket.create_connection(("127.0.0.1", server.port)) as far:
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while (ready := select.select([near, far], [], [], 30)[0]) and (data := ready[0].recv(65536)):
                (far if ready[0] is near else near).sendall(data)

    proxy = serve(tunnel)
    monkeypatch.setenv("HTTPS_PROXY", proxy.root)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate[1])
    client = OpenAIChat("m", base_url=server.url, timeout=SOON)
    assert answer(client, "one") == "one"
    with pytest.raises(AbortedError):
        client(hello(), run=run)
    assert [(request.method, request.path) for request in proxy.requests] == [("CONNECT", f"127.0.0.1:{server.port}")]
    assert sockets_to(proxy.port) == []


def cut_anywhere(body, chance):
    cuts = sorted(chance.sample(range(len(body) + 1), min(chance.choice([1, 5, 40]), len(body))))
    return [body[start:end] for start, end in itertools.pairwise([0, *cuts, len(body)])]


def test_a_stream_reads_the_same_wherever_its_bytes_are_cut(serve):
    chance, server = random.Random(7), serve()
    client = OpenAIChat("m", base_url=server.url)

    def reading(writes):
        server.script = [sse(writes), "Done."]
        try:
            outcome = Outcome(client, streaming=True).run()
        except LLMError as failure:
            return str(failure)
        return texts(outcome.events), outcome.reasoning, outcome.ran, outcome.errors, outcome.response.usage

    for case in cases("streams"):
        body = "".join(case["chunks"]).encode()
        whole = reading([body])
        assert reading([bytes([byte]) for byte in body]) == whole, case["name"]
        assert all(reading(cut_anywhere(body, chance)) == whole for _ in range(6)), case["name"]


def test_events_keep_their_fields_wherever_their_bytes_are_cut():
    text = "\ufeffid: 1\rretry: 250\r\nevent: a\ndata:x\u2028\x85\r\ndata\r\n\r\n: c\n\ndata:  y\r\rid: 2\n\nid: 3\n"
    body = text.encode()
    chance = random.Random(11)
    for _ in range(300):
        parser = SSEParser()
        events = [each for piece in cut_anywhere(body, chance) for each in parser.feed(piece)]
        assert events == [ServerEvent("x\u2028\x85\n", "a", "1"), ServerEvent(" y", "message", "1")]
        assert (parser.last_id, parser.retry) == ("2", 0.25)
    with pytest.raises(EventTooLargeError):
        SSEParser(100).feed(b"data: x\n" * 100)
