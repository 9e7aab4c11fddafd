import gc
import threading

import psutil
import pytest

from tests.nats.helpers import Gate, Program, eventually
from tests.support.nats import nats_server  # noqa: F401
from yiemagent.nats import NatsConnection


@pytest.fixture(autouse=True)
def nothing_is_left():
    process = psutil.Process()

    def resources():
        sockets = {each.fd for each in process.net_connections("all")}
        return {*threading.enumerate(), *process.children(recursive=True), *sockets}

    before = resources()
    yield
    if not resources() <= before:
        gc.collect()
        eventually(lambda: resources() <= before, lambda: f"left behind: {resources() - before}")


@pytest.fixture
def connect(nats_server):  # noqa: F811
    """Makes connections, to the test's broker by default, and closes them."""
    made = []

    def make(url=None, **options):
        made.append(NatsConnection(url or nats_server.url, **options))
        return made[-1]

    yield make
    for connection in made:
        connection.close(timeout=0)


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def program():
    """Starts a module of tests.nats.programs, and kills it after the test."""
    started = []

    def start(name, *arguments):
        started.append(Program(name, *arguments))
        return started[-1]

    yield start
    for each in started:
        each.kill()
