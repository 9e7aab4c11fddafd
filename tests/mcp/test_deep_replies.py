"""However deeply a server nests its reply, the caller gets a result or an `MCPError` that says why."""

import pytest

from yiemagent import MCPError
from yiemagent.mcp import HttpTransport, MCPClient

from .http_peer import HttpPeer
from .peer import deep_reply
from .support import stdio

UNREADABLE = 100_000  # deeper than any version of Python parses


def nested(levels):
    value = 1
    for _ in range(levels):
        value = {"a": value}
    return value


def answering(reply):
    return MCPClient(lambda method, params: reply)


@pytest.fixture(params=["stdio", "json", "stream"])
def client(request):
    if request.param == "stdio":
        with stdio() as client:
            yield client
        return

    def hook(handler):
        if levels := handler.message.get("params", {}).get("arguments", {}).get("levels"):
            body = deep_reply(handler.message["id"], levels)
            handler.reply(200, body) if request.param == "json" else handler.stream(b"data: " + body + b"\n\n")
        return bool(levels)

    with HttpPeer() as peer, MCPClient(HttpTransport(peer.url)) as client:
        peer.hook = hook
        yield client


def test_hundreds_of_levels_are_delivered(client):
    assert client.call_tool("deep", {"levels": 600}).text.count("{") == 600


def test_a_reply_too_deep_to_parse_fails_that_call_alone_and_says_why(client):
    with pytest.raises(MCPError, match="nested too deeply"):
        client.call_tool("deep", {"levels": UNREADABLE})
    assert client.call_tool("echo", {"value": "hi"}).text == "hi"


def test_structured_content_too_deep_to_write_stays_in_the_details():
    value = nested(UNREADABLE)
    result = answering({"result": {"structuredContent": value}}).call_tool("t")
    assert result.text == "<nested too deeply to show>"
    assert result.details is value


@pytest.mark.parametrize("block", [{"type": "resource_link", "uri": "u"}, {"type": "image", "data": ""}, {}])
def test_a_deep_block_of_content_is_named(block):
    reply = {"result": {"content": [block | {"mimeType": nested(UNREADABLE)}]}}
    assert answering(reply).call_tool("t").text == "<nested too deeply to show>"


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"error": x}, lambda x: {"result": {"resultType": x}}])
def test_a_deep_failure_is_an_mcp_error(wrap):
    with pytest.raises(MCPError, match="nested too deeply"):
        answering(wrap(nested(UNREADABLE))).call_tool("t")


def test_structured_content_that_is_not_json_is_shown_as_python_writes_it():
    assert answering({"result": {"structuredContent": {"a": 1j}}}).call_tool("t").text == "{'a': 1j}"
