"""A PostgreSQL server of the tests' own, on a free loopback port."""

import glob
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.support.programs import USER


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class PostgresServer:
    def __init__(self, programs):
        self._programs = programs
        self.folder = Path(tempfile.mkdtemp(prefix="yiemagent-postgres-"))
        if USER:
            shutil.chown(self.folder, USER)
        self.port = free_port()
        self._run("initdb", "--no-sync", "--auth=trust", "--username=test", "--encoding=UTF8", "--no-locale")
        self.start()

    def _run(self, program, *arguments):
        command = [os.path.join(self._programs, program), "-D", f"{self.folder}/data", *arguments]
        subprocess.run(command, user=USER, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        settings = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "-o", settings, "-l", f"{self.folder}/log")

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def signal(self, number):
        main = psutil.Process(int((self.folder / "data" / "postmaster.pid").read_text().split()[0]))
        main.send_signal(number)  # first, so that a stopped one starts no more children
        for child in main.children():
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def new_database(self):
        name, server = f"test_{secrets.token_hex(6)}", f"postgresql://test@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"


def start_postgres():
    found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or list(filter(None, [shutil.which("initdb")]))
    if not found:
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("PostgreSQL is not installed: apt-get install postgresql, or put its initdb on PATH")
    return closing(PostgresServer(os.path.dirname(os.path.realpath(found[-1]))))


@pytest.fixture(scope="session")
def postgres():
    with start_postgres() as server:
        yield server
