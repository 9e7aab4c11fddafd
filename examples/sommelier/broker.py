"""A nats-server for the length of a demo. A real shop would have one running."""

import os
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HOW_TO_INSTALL = "Install it with `apt install nats-server` or `brew install nats-server`."


def find_nats_server() -> str | None:
    if "NATS_SERVER" in os.environ:  # the Makefile has looked, and leaves it empty if there is none
        return shutil.which(os.environ["NATS_SERVER"])
    places = ["nats-server", "/usr/sbin/nats-server", Path(__file__).parents[2] / ".cache" / "nats-server"]
    return next(filter(None, map(shutil.which, places)), None)


@contextmanager
def run_broker(program: str) -> Iterator[str]:
    """Start it on a free loopback port, and give its URL."""
    with subprocess.Popen([program, "-a", "127.0.0.1", "-p", "-1"], stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while "Server is ready" not in log:
                if not (line := server.stderr.readline()):
                    raise SystemExit(f"{program} did not start. {HOW_TO_INSTALL}\n{log}")
                log += line
            threading.Thread(target=server.stderr.read, daemon=True).start()  # or a full pipe would stall it
            yield "nats://" + re.findall(r"client connections on (\S+)", log)[0]
        finally:
            server.kill()
