"""Agreeing on a version with servers that refuse the first offer."""

import pytest

from yiemagent import MCPError

from .peer import MODERN, error
from .test_http import connected, echo, on


def refuse(code, *supported):
    return lambda handler: handler.reply(400, error(handler.message["id"], code, "No", {"supported": supported}))


def test_a_server_that_names_its_legacy_versions_is_offered_the_newest_that_we_share():
    with connected("legacy") as (peer, client):
        on(peer, "server/discover", refuse(-32022, "2024-11-05", "2025-03-26"))
        assert echo(client) == "hi"
    assert peer.got("initialize")[0].message["params"]["protocolVersion"] == "2025-03-26"


def test_a_server_that_shares_no_version_is_refused_with_both_lists():
    with connected() as (peer, client):
        on(peer, "server/discover", refuse(-32022, "2099-01-01"))
        with pytest.raises(MCPError, match=f"offers .*2099-01-01.* we have {MODERN}"):
            echo(client)


def test_a_refusal_that_names_our_own_version_gets_a_second_probe():
    with connected() as (peer, client):
        on(peer, "server/discover", refuse(-32022, MODERN))
        assert echo(client) == "hi"
    assert len(peer.got("server/discover")) == 2


def test_a_modern_server_that_needs_a_capability_gets_no_handshake():
    with connected() as (peer, client):
        on(peer, "server/discover", refuse(-32021))
        with pytest.raises(MCPError, match="MCP error: No"):
            echo(client)
    assert not peer.got("initialize")


def test_a_server_that_stops_taking_our_version_is_asked_again_which_it_has():
    with connected() as (peer, client):
        on(peer, "tools/call", refuse(-32022))
        assert echo(client) == "hi"
    assert len(peer.got("server/discover")) == 2


def test_a_bare_400_is_not_resent_and_makes_the_next_call_probe():
    with connected() as (peer, client):
        on(peer, "tools/call", lambda handler: handler.reply(400))
        with pytest.raises(MCPError, match="HTTP 400"):
            echo(client)
        assert echo(client) == "hi"
    assert [len(peer.got(what)) for what in ("tools/call", "server/discover")] == [2, 2]
