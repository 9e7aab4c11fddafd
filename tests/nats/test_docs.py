import gc
import sys

from tests.support.docs import run_page
from yiemagent.mcp import MCPClient
from yiemagent.nats import NatsTransport


def test_the_manuals_code_runs(nats_server, connect):
    replace = {
        "nats://127.0.0.1:4222": nats_server.url,
        '["uvx", "mcp-server-time"])).list_tools()': f'[{sys.executable!r}, "-m", "tests.nats.programs.stdio_server"]))'
        "; stdio, tools = tools, tools.list_tools()",
        "serve_tools(NatsConnection(": "bridge = serve_tools(NatsConnection(",
        ".wait()": "",
    }
    names = run_page("nats.md", replace=replace)
    with names.pop("stdio"), names.pop("bridge"):
        assert len(MCPClient(NatsTransport(connect(), "time.tools")).list_tools()) == 1
    gc.collect()
