import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.mcp.support import eventually

HERE = Path(__file__).parent
NODE = ["node", "--require", str(HERE / "preload.cjs")]


def installed(path):
    if "YIEMAGENT_INTEROP" not in os.environ:
        pytest.fail("run these tests with `make interop`, which installs the servers")
    return str(Path(os.environ["YIEMAGENT_INTEROP"], path))


def node_program(package):
    return [*NODE, installed(f"servers/node_modules/@modelcontextprotocol/{package}/dist/index.js")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, port):
    def listening():
        assert server.poll() is None, "the server exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env={"PATH": os.environ["PATH"], "PORT": str(port)}) as server:
        try:
            assert eventually(listening, seconds=60)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            server.kill()
