"""Real web servers for a Django project, and a model that streams only as fast as a test lets it."""

import queue
import select
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

from tests.support.docs import ROOT
from tests.support.llm_server import chunk, event, sse


@contextmanager
def serving(kind, environment, log):
    """The server's URL. It gets a socket that already listens, so a request just waits until it has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        descriptor = str(listener.fileno())
        gunicorn = f"gunicorn --bind fd://{descriptor} --threads 8 --no-control-socket --graceful-timeout 2".split()
        uvicorn = f"uvicorn --fd {descriptor} --lifespan off --timeout-graceful-shutdown 2 --factory".split()
        command = {
            "gunicorn": [*gunicorn, "django.core.wsgi:get_wsgi_application()"],
            "uvicorn": [*uvicorn, "django.core.asgi:get_asgi_application"],
        }[kind]
        options = {"cwd": ROOT, "env": environment, "stdout": output, "stderr": output}
        with subprocess.Popen([sys.executable, "-m", *command], pass_fds=[listener.fileno()], **options) as server:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.terminate()
                try:
                    server.wait(15)
                finally:
                    server.kill()


class SlowReply:
    """A step for `LLMServer`. Each piece goes out when the test calls `say`, and `end` finishes the reply."""

    def __init__(self):
        self._pieces = queue.Queue()

    def __call__(self, request):
        return sse(self._writes(request.connection))

    def _next(self, connection):
        """None also when the client has hung up, so that a failed test leaves nothing waiting."""
        while not select.select([connection], [], [], 0)[0]:
            with suppress(queue.Empty):
                return self._pieces.get(timeout=0.1)
        return None

    def _writes(self, connection):
        yield event(chunk(role="assistant"))
        while (piece := self._next(connection)) is not None:
            yield event(chunk(content=piece))
        yield event(chunk("stop"))
        yield event("[DONE]")

    def say(self, piece):
        self._pieces.put(piece)

    def end(self):
        self._pieces.put(None)
