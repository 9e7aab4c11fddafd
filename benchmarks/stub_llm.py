"""Scripted OpenAI-compatible chat server on loopback. Prints its port, then serves.

The prompt carries the script, `RUN:<id>:<tool steps>:<mode>;`. In mode `words` the answer is streamed as 1,000
chunks. `GET /<id>` reports what that run did.
"""

import json
import re
import socket
import socketserver
import sys
import time
from typing import Any

MARK = re.compile(rb"RUN:(\w+):(\d+):(\w+);")
WORDS = 1000
CUSTOMER = {"name": "Ann Lee", "is_member": True}
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
RUNS: dict[str, dict[str, Any]] = {}


def script(body: bytes) -> dict[str, Any]:
    """Return the next assistant message, checking that the previous tool result came back."""
    marks = MARK.findall(body)
    run_id, steps, mode = (part.decode() for part in marks[-1])
    run = RUNS.setdefault(run_id, {"requests": 0, "results": 0, "mixed": False})
    k = run["requests"]
    run.update(requests=k + 1, messages=body.count(b'"role"'), mixed=run["mixed"] or len(set(marks)) > 1)
    run["results"] += k > 0 and body.rfind(b"%d" % (87_000_000 + k - 1)) >= 0
    if k < int(steps):
        name, args = "bill", json.dumps({"prices": [k, 80_000_000, 7_000_000], "customer": CUSTOMER})
    elif b'"final_answer"' in body:
        name, args = "final_answer", f'{{"answer": "done-{run_id}"}}'
    else:
        return {"role": "assistant", "content": "word " * WORDS if mode == "words" else f"done-{run_id}"}
    call = {"id": f"call_{run_id}_{k}", "type": "function", "function": {"name": name, "arguments": args}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def complete(body: bytes) -> tuple[str, str]:
    message = script(body)
    finish = "tool_calls" if "tool_calls" in message else "stop"
    head = {"id": f"chatcmpl-{time.time_ns()}", "created": 1, "model": "stub"}
    if b'"stream":true' not in body and b'"stream": true' not in body:
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return "application/json", json.dumps(
            {**head, "object": "chat.completion", "choices": [choice], "usage": USAGE}
        )
    for call in message.get("tool_calls", ()):
        call["index"] = 0
    deltas = [{"content": word} for word in re.findall(r"\S+ ?", message["content"] or "")] or [message]
    chunks: list[dict[str, Any]] = [
        *({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas),
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        {"choices": [], "usage": USAGE},
    ]
    events = [json.dumps({**head, "object": "chat.completion.chunk", **c}) for c in chunks] + ["[DONE]"]
    return "text/event-stream", "".join(f"data: {e}\n\n" for e in events)


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self) -> None:
        while line := self.rfile.readline():
            length = 0
            while (header := self.rfile.readline()).strip():
                if header[:15].lower() == b"content-length:":
                    length = int(header[15:])
            if line.startswith(b"GET"):
                kind, text = "application/json", json.dumps(RUNS.get(line.split()[1][1:].decode(), {}))
            else:
                kind, text = complete(self.rfile.read(length))
            head = f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\n"
            if kind == "application/json":
                self.wfile.write(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
            else:  # an HTTP chunk for each event, as real servers send them
                events = "".join(f"{len(each):x}\r\n{each}\r\n" for each in re.findall(".+\n\n", text))
                self.wfile.write(f"{head}Transfer-Encoding: chunked\r\n\r\n{events}0\r\n\r\n".encode())


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Handler)
    print(server.server_address[1], flush=True)
    server.serve_forever()
