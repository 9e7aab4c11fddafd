"""A real nats-server on a free loopback port. To use the fixture, import `nats_server` in a conftest.py."""

import os
import re
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOW_TO_INSTALL = (
    "nats-server is missing: run scripts/nats-server.sh, or install it with `apt install nats-server` "
    "or `brew install nats-server`"
)


def find_nats_server():
    """The program's path, from the places where scripts/nats-server.sh looks. Skips the test if it has none."""
    places = [os.environ.get("NATS_SERVER"), "nats-server", "/usr/sbin/nats-server", ROOT / ".cache" / "nats-server"]
    for place in places:
        if place and (path := shutil.which(place)):
            return path
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(HOW_TO_INSTALL, pytrace=False)
    pytest.skip(HOW_TO_INSTALL)


class NatsServer:
    """`arguments` go on its command line. It is started by `start` or `with`, and keeps its port over restarts."""

    def __init__(self, *arguments):
        self._command = [find_nats_server(), "-a", "127.0.0.1", *map(str, arguments)]
        self._process = None
        self.port = -1  # the server picks one, so no other process can take it first
        self.log = []

    @property
    def url(self):
        return f"nats://127.0.0.1:{self.port}"

    def start(self):
        assert self._process is None, "it is running"
        self._process = subprocess.Popen([*self._command, "-p", str(self.port)], stderr=subprocess.PIPE, text=True)
        for line in self._process.stderr:
            self.log.append(line)
            if found := re.search(r"Listening for client connections on \S+:(\d+)", line):
                self.port = int(found[1])
            if "Server is ready" in line:
                break
        else:
            self._process.communicate()
            self._process = None
            raise RuntimeError("nats-server did not start:\n" + "".join(self.log))
        self._reader = threading.Thread(target=self.log.extend, args=[self._process.stderr], daemon=True)
        self._reader.start()
        return self

    def stop(self):
        """Kill it, as a crash would."""
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()
            self._reader.join()
            process.stderr.close()

    def restart(self):
        self.stop()
        self.start()

    def reload(self):
        """Have it read its configuration file again. Its log says when it has."""
        self._process.send_signal(signal.SIGHUP)

    def give_notice(self):
        """Put it in lame duck mode, as a rolling upgrade does."""
        self._process.send_signal(signal.SIGUSR2)

    def pause(self):
        """Freeze it with its sockets open, as a broken network would."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.stop()


@pytest.fixture
def nats_server():
    with NatsServer() as server:
        yield server
