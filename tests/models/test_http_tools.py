"""Tools that stand in for the network beneath requests, and the private members of other libraries that we use."""

import json
import queue
import socket

import pytest
import responses
import urllib3
import vcr

from tests.models.kit import ONCE
from tests.support.llm_server import chunk, completion, event
from yiemagent import LLMError, OpenAIChat, YiemAgent, ask_agent
from yiemagent._base.threads import LifoQueue
from yiemagent._http.endpoint import Endpoint
from yiemagent._http.request_socket import RequestSocket


def ask(client, text="Hello"):
    return ask_agent(YiemAgent(client, retry=ONCE), text).text


@pytest.mark.parametrize("stream", [False, True])
def test_responses_answers_in_the_servers_place(stream, serve):
    server = serve("From the server.")
    client = OpenAIChat("m", base_url=server.url, stream=stream)
    events = event(chunk(content="Dry")) + event(chunk("stop", content=".")) + event("[DONE]")
    with responses.RequestsMock() as mock:
        mock.post(f"{server.url}/chat/completions", body=events if stream else json.dumps(completion("Dry.")))
        assert ask(client) == "Dry."
        assert json.loads(mock.calls[0].request.body)["messages"][-1]["content"] == "Hello"
    assert (ask(client), len(server.requests)) == ("From the server.", 1)


def test_the_complaint_of_responses_about_an_unknown_url_shows_no_key(serve):
    client = OpenAIChat("m", base_url=serve().url + "?key=open-sesame")
    with responses.RequestsMock(), pytest.raises(LLMError, match="refused by Responses") as raised:
        ask(client)
    assert "open-sesame" not in str(raised.value)


@pytest.mark.parametrize("stream", [False, True])
def test_vcrpy_records_and_replays_with_a_client_that_is_also_used_outside(stream, serve, tmp_path):
    server = serve("Before.", "One.", "Two.", "After.")
    with OpenAIChat("m", base_url=server.url, stream=stream) as client:
        assert ask(client) == "Before."
        for mode in ("once", "none"):
            with vcr.use_cassette(str(tmp_path / "cassette.yaml"), record_mode=mode):
                assert [ask(client), ask(client)] == ["One.", "Two."]
        assert (ask(client), len(server.requests)) == ("After.", 4)


def test_urllib3_still_opens_its_sockets_in_new_conn_and_keeps_a_hosts_last_dot_in_dns_host(serve, monkeypatch):
    server, hosts = serve("Dry."), []

    def connect(request, host, port):
        hosts.append(host)
        return socket.create_connection(("127.0.0.1", server.port))

    monkeypatch.setattr(RequestSocket, "connect", connect)
    with OpenAIChat("m", base_url=server.url.replace("127.0.0.1", "localhost.")) as client:
        assert (ask(client), hosts) == ("Dry.", ["localhost."])


@pytest.mark.skipif(hasattr(urllib3, "HttpVersion"), reason="urllib3-future has a queue of its own")
def test_urllib3_still_takes_its_pool_and_queue_classes_from_us(serve, monkeypatch):
    used = []
    monkeypatch.setattr(LifoQueue, "get", lambda self, **how: used.append(self) or queue.LifoQueue.get(self, **how))
    with Endpoint(serve("Dry.").url).request("POST", body=b"{}") as reply:
        assert reply.status == 200 and used
