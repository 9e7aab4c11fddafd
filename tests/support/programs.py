"""Servers from the system's packages, run for the length of a test."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.agents import until

USER = "nobody" if os.geteuid() == 0 else None  # some servers refuse to run as root


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(port, program, *arguments, user=None):
    if not (path := shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} is not installed")
    with subprocess.Popen([path, *map(str, arguments)], user=user) as server:
        try:
            until(lambda: server.poll() is not None or is_listening(port), pause=0.02)
            assert server.poll() is None, f"{program} did not start"
            yield
        finally:
            server.terminate()
