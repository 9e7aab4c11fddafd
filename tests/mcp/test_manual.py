from tests.support.docs import run_page

from .http_peer import HttpPeer
from .support import peer_command


def test_the_manuals_examples_run():
    with HttpPeer("legacy") as peer:
        swaps = {'["python", "server.py"]': repr(peer_command()), "http://127.0.0.1:8000/mcp": peer.url}
        page = run_page("mcp.md", replace=swaps)
    assert [each.message["params"]["name"] for each in peer.got("tools/call")] == ["echo", "whoami"]
    assert page["anns_tools"][0].name == "for_ann"
    assert page["response"].messages[-2].text == "Bearer bob"
