import re

from tests.support.docs import run_page
from yiemagent import RunContext

from .http_peer import HttpPeer
from .oauth_peer import OAuthPeer
from .support import peer_command


def test_the_mcp_page_runs():
    with HttpPeer("legacy") as peer:
        swaps = {'["python", "server.py"]': repr(peer_command()), "http://127.0.0.1:8000/mcp": peer.url}
        page = run_page("mcp.md", replace=swaps | {"https://crm.example/mcp": peer.url})
    assert [each.message["params"]["name"] for each in peer.got("tools/call")] == ["echo"]
    assert page["response"].messages[-2].text == "Hello"


def test_the_sign_in_page_runs(tmp_path):
    with HttpPeer("legacy") as peer, OAuthPeer() as hosted:
        swaps = {"http://127.0.0.1:8000/mcp": peer.url, "https://crm.example/mcp": hosted.url}
        page = run_page("mcp-sign-in.md", replace=swaps | {"oauth.db": str(tmp_path / "oauth.db")})
        with page["hosted"] as client:
            sign_in_through(page["app"], hosted)
            assert client.call_tool("whoami", run=RunContext(deps=7)).text == "ann"
    assert [each.message["params"]["name"] for each in peer.got("tools/call")] == ["whoami"]
    assert page["anns_tools"][0].name == "for_ann"
    assert page["response"].messages[-2].text == "Bearer bob"


def sign_in_through(app, peer):
    app.secret_key = "for this test"
    browser = app.test_client()
    with browser.session_transaction() as session:
        session["user_id"] = 7
    [url] = re.findall(r'event: sign_in\ndata: .*"url": "(.*?)"', browser.post("/chat", data={"text": "Hi"}).text)
    assert browser.get(peer.consent(url).removeprefix("https://app.example")).status_code == 302
    assert "sign_in" not in browser.post("/chat", data={"text": "Hi"}).text
