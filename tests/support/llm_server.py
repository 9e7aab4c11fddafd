"""A scriptable chat server on loopback.

    with LLMServer(completion(calls=[("get_weather", {"city": "Porto"})]), "Dry and mild.") as server:
        agent = YiemAgent(OpenAIChat("m", base_url=server.url), tools=[get_weather])
        ...
        server.requests[1].json["messages"]

Each request takes the next step of the script; the last step repeats. A step is
- a string or a `completion(...)`: sent whole, or as a stream if the request asks for one;
- any other dict: sent as JSON;
- a `Raw`: exactly that status, those headers and those writes;
- a function of the `Request` that returns one of these. It may block, and `request.wait_for_hangup()`.
"""

import json
import select
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

PATIENCE = 30


@dataclass
class Raw:
    """`body` is bytes or text, or an iterable of writes, which are sent chunked. `status=None` sends no head."""

    body: str | bytes | Iterable = b""
    status: int | None = 200
    headers: dict = field(default_factory=lambda: {"Content-Type": "application/json"})


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # names in lower case
    body: bytes
    connection: socket.socket
    port: int

    @cached_property
    def json(self):
        return json.loads(self.body.decode())

    def wait_for_hangup(self):
        """Block until the client closes the connection. True if it did."""
        with suppress(OSError, ValueError):
            while select.select([self.connection], [], [], PATIENCE)[0]:
                if not self.connection.recv(65536):
                    return True
            return False
        return True


def completion(text=None, *, calls=(), finish=None, usage=(10, 5), **fields):
    """A chat completion. `calls` are (name, arguments) pairs; `fields` go into the message."""
    message = {"role": "assistant", "content": text, **fields}
    if calls:
        message["tool_calls"] = [
            {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for number, (name, arguments) in enumerate(calls, 1)
        ]
    choice = {"index": 0, "message": message, "finish_reason": finish or ("tool_calls" if calls else "stop")}
    counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    return {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice], "usage": counts}


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


def event(data):
    return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


def sse(writes):
    return Raw(writes, headers={"Content-Type": "text/event-stream"})


def error(status, message, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Raw(json.dumps({"error": {"message": message}}), status, {"Content-Type": "application/json", **headers})


def chunks_of(reply, size=4):
    """A completion as a stream's chunks, its text in pieces of `size` characters."""
    (choice,) = reply["choices"]
    message = dict(choice["message"])
    text, calls = message.pop("content") or "", message.pop("tool_calls", ())
    yield chunk(**message)
    for start in range(0, len(text), size):
        yield chunk(content=text[start : start + size])
    for index, call in enumerate(calls):
        yield chunk(tool_calls=[{"index": index, **call}])
    yield chunk(choice["finish_reason"])
    yield chunk() | {"choices": [], "usage": reply["usage"]}


class LLMServer:
    def __init__(self, *script, tls=None):
        self.script = list(script)
        self.requests = []
        self.asked = threading.Event()
        self.connections = []
        self._lock = threading.Lock()
        self._threads = []
        self._tls = tls
        self._stopping = False
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self.port = self._listener.getsockname()[1]
        self.root = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.url = f"{self.root}/v1"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def close(self):
        if self._stopping:
            return
        self._stopping = True
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join(PATIENCE)
        self._listener.close()
        self.hang_up()
        for thread in self._threads:
            thread.join(PATIENCE)

    def hang_up(self):
        for connection in self.connections:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def _accept(self):
        while True:
            connection, (_, port) = self._listener.accept()
            if self._stopping:
                connection.close()
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
            self.connections.append(connection)
            self._threads.append(thread := threading.Thread(target=self._serve, args=(connection, port), daemon=True))
            thread.start()

    def _serve(self, connection, port):
        with suppress(OSError), connection, connection.makefile("rb") as lines:
            while start := lines.readline().decode("latin-1").split():
                if len(start) != 3 or not start[2].startswith("HTTP/"):
                    return
                headers = {}
                while (header := lines.readline().decode("latin-1")).strip():
                    name, _, value = header.partition(":")
                    headers[name.lower()] = value.strip()
                body = lines.read(length := int(headers.get("content-length") or 0))
                if not header or len(body) < length:  # the client was aborted part way through its request
                    return
                request = Request(start[0], start[1], headers, body, connection, port)
                with self._lock:
                    step = self.script.pop(0) if len(self.script) > 1 else self.script[0]
                    self.requests.append(request)
                self.asked.set()
                if not _send(_as_raw(step(request) if callable(step) else step, request), connection):
                    return


def _as_raw(step, request):
    if step is None:
        return Raw(status=None)
    if isinstance(step, Raw):
        return step
    reply = completion(step) if isinstance(step, str) else step
    if isinstance(reply, dict) and reply.get("id") == "c" and request.body and request.json.get("stream"):
        return sse([*map(event, chunks_of(reply)), event("[DONE]")])
    return Raw(json.dumps(reply))


def _send(raw, connection):
    """True if the connection can take another request."""
    whole = isinstance(raw.body, str | bytes)
    writes = (part.encode() if isinstance(part, str) else part for part in ([raw.body] if whole else raw.body))
    if raw.status is None:
        for write in writes:
            connection.sendall(write)
        return False
    head = f"HTTP/1.1 {raw.status} Status\r\n" + "".join(f"{name}: {value}\r\n" for name, value in raw.headers.items())
    if whole:
        body = next(writes)
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return True
    connection.sendall(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
    for write in filter(None, writes):
        connection.sendall(b"%x\r\n%s\r\n" % (len(write), write))
    connection.sendall(b"0\r\n\r\n")
    return True
