import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from functools import partial

from tests.support.agents import until
from tests.support.nats import ROOT

SOON = 20  # seconds: a bound on what should take a moment, and far below the timeouts that these tests set


eventually = partial(until, seconds=SOON, pause=0.01)


def in_background(function, *arguments, **keywords):
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class Gate:
    """Holds handlers until it is opened. `entered` gets each one's value as it arrives."""

    def __init__(self):
        self.entered = queue.SimpleQueue()
        self._open = threading.Event()

    def hold(self, value=None):
        self.entered.put(value)
        assert self._open.wait(60)
        return value

    def next(self):
        return self.entered.get(timeout=SOON)

    def open(self):
        self._open.set()


class Program:
    def __init__(self, name, *arguments):
        command = [sys.executable, "-m", f"tests.nats.programs.{name}", *map(str, arguments)]
        self.process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)

    def ready(self):
        assert self.process.stdout.readline() == "ready\n"
        return self

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


def run_program(name, *arguments):
    command = [sys.executable, "-m", f"tests.nats.programs.{name}", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)


class Peer:
    """A NATS client on a bare socket. It shares no code with the library, and knows no headers."""

    def __init__(self, broker):
        self._socket = socket.create_connection(("127.0.0.1", broker.port), timeout=SOON)
        self._lines = self._socket.makefile("rb")
        self._lines.readline()
        self._socket.sendall(b'CONNECT {"verbose": false}\r\n')
        self._subscriptions = 0
        self._held = []
        self.subscribe("peer.inbox")

    def subscribe(self, subject):
        self._subscriptions += 1
        self._socket.sendall(f"SUB {subject} {self._subscriptions}\r\n".encode())
        self._held = self.received()

    def publish(self, subject, body, reply=""):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._socket.sendall(f"PUB {subject} {reply} {len(data)}\r\n".encode() + data + b"\r\n")

    def _read(self):
        while (words := self._lines.readline().decode().split()) and words[0] not in ("MSG", "PONG"):
            if words[0] == "PING":
                self._socket.sendall(b"PONG\r\n")
        if not words:
            raise EOFError
        if words[0] == "PONG":
            return None
        return words[3] if len(words) == 5 else "", self._lines.read(int(words[-1]) + 2)[:-2]

    def receive(self):
        """The next message's reply subject and body."""
        return self._held.pop(0) if self._held else self._read()

    def received(self):
        """All that the broker has for us so far."""
        self._socket.sendall(b"PING\r\n")
        held, self._held = self._held, []
        return held + list(iter(self._read, None))

    def request(self, subject, body):
        self.publish(subject, body, "peer.inbox")
        return json.loads(self.receive()[1])

    def respond(self, subject, answer):
        """Answer each request, on a thread, until closed."""
        self.subscribe(subject)

        def work():
            while True:
                reply, body = self.receive()
                self.publish(reply, answer(body))

        in_background(work)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._socket.close()
