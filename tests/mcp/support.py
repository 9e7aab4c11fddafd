import json
import subprocess
import sys
import textwrap
import threading
from functools import partial
from pathlib import Path

import psutil

from tests.support.agents import until
from yiemagent.mcp import MCPClient, StdioTransport

PEER = str(Path(__file__).with_name("peer.py"))


def peer_command(era="modern", *quirks):
    return [sys.executable, "-S", PEER, era, *quirks]


def stdio(*arguments, **options):
    return MCPClient(StdioTransport(peer_command(*arguments), **options))


def call(client, name, **arguments):
    return json.loads(client.call_tool(name, arguments).text)


eventually = partial(until, seconds=15, pause=0.01)


def live_threads():
    """`threading` also lists, for good, a thread whose start was interrupted and which never ran."""
    return {each for each in threading.enumerate() if each.is_alive()}


def is_gone(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def run_script(body, *arguments, first=""):
    code = f"{first}\nfrom tests.mcp.support import call, stdio\n{textwrap.dedent(body)}"
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=root, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout


def definition(name, **more):
    return {"name": name, "description": f"About {name}.", "inputSchema": {"type": "object"}} | more


class Server:
    """A plain transport. Each tool answers with its own name. While `down` is set, it is called first."""

    def __init__(self, *tools, page=100, dialect="mcp"):
        self.tools, self.page, self.dialect = list(tools), page, dialect
        self.requests = []
        self.down = None

    def __call__(self, method, params):
        self.requests.append((method, params))
        if self.down:
            self.down()
        if method == "tools/call":
            result = {"content": [{"type": "text", "text": params["name"]}]}
        else:
            end = int(params.get("cursor", 0)) + self.page
            tools = self.tools[end - self.page : end]
            result = {"tools": [definition(each) if isinstance(each, str) else each for each in tools]}
            if self.dialect == "yiemagent":
                result["nextCursor"] = end if end < len(self.tools) else ""
            elif end < len(self.tools):
                result["nextCursor"] = str(end)
        return {"result": result} | ({"jsonrpc": "2.0", "id": 1} if self.dialect == "mcp" else {})
