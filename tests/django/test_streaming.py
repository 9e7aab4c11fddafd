"""`streaming_response` under a real WSGI server and a real ASGI server, behind GZipMiddleware."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import requests

from tests.django.project import environment, manage, on_sqlite
from tests.django.servers import SlowReply, serving
from tests.support.agents import until
from tests.support.llm_server import LLMServer
from yiemagent.django import streaming_response


@pytest.fixture(scope="module")
def databases(tmp_path_factory):
    made = {"default": on_sqlite(tmp_path_factory.mktemp("project") / "db")}
    manage(made, "migrate")
    return made


@pytest.fixture(scope="module", params=["gunicorn", "uvicorn"])
def site(request, databases, tmp_path_factory):
    kind, log = request.param, tmp_path_factory.mktemp("server") / "log"
    with LLMServer() as llm, serving(kind, environment(databases, PROJECT_MODEL=llm.url), log) as url:
        yield SimpleNamespace(
            kind=kind, llm=llm, get=lambda path: requests.get(f"{url}/{path}", stream=True, timeout=60)
        )
    assert "Traceback" not in log.read_text() and "Warning" not in log.read_text()


def events_of(response):
    lines = response.iter_lines(chunk_size=1)
    return (json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: "))


@pytest.mark.parametrize("view", ["watch", "stream"])
def test_each_delta_arrives_before_the_model_writes_the_next(site, view):
    site.llm.script = [reply := SlowReply()]
    with site.get(f"{view}/{site.kind}-{view}") as response:
        assert response.headers["Content-Type"] == "text/event-stream"
        events = events_of(response)
        for word in ("one", " two", " three"):
            reply.say(word)
            assert next(each["text"] for each in events if each["type"] == "text_delta") == word
        reply.end()
        assert list(events)[-1]["response"]["text"] == "one two three"


def test_silent_bodies_hold_up_no_request_and_no_connection_and_a_disconnect_closes_them(site):
    # Under ASGI, more than asyncio's own pool ever has threads.
    names = [f"{number:02}" for number in range(40 if site.kind == "uvicorn" else 4)]
    with ExitStack() as responses:
        for name in names:
            response = responses.enter_context(site.get(f"silent/{name}"))
            assert response.raw.read(7) == b"closed\n"
        assert (response.headers["Content-Type"], response.headers["X-Own"]) == ("text/plain", "yes")
        assert site.get("closed").json()["closed"] == []
    assert site.get("closed").json()["closed"] == []  # their clients have gone, but they are still blocked
    site.get("release").json()
    until(lambda: sorted(site.get("closed").json()["closed"]) == names, pause=0.05)


def test_a_body_that_is_no_stream_is_refused():
    for body in (None, "text", b"bytes"):
        with pytest.raises(TypeError, match="iterator of pieces"):
            streaming_response(None, body)
