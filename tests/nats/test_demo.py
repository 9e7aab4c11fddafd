import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.nats import ROOT, find_nats_server


def demo(*arguments, module="examples.sommelier", **settings):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("OPENAI_", "NATS_"))}
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=ROOT, env=clean | settings, capture_output=True, text=True, timeout=100)


def lines_of(done):
    assert (done.stderr, done.returncode) == ("", 0)
    return done.stdout.splitlines()


@pytest.mark.parametrize("broker", [True, False])
def test_the_stand_in_says_so_and_answers_from_the_cellar(broker):
    lines = lines_of(demo(NATS_SERVER=find_nats_server() if broker else ""))
    assert "scripted stand-in" in lines[0]
    assert re.match(
        r"Tools: over MCP on nats://127\.0\.0\.1:\d+" if broker else "Tools: in this.*apt install", lines[1]
    )
    assert re.findall(r"-> (\w+)", "\n".join(lines)) == ["search_wines", "check_stock"]
    assert re.fullmatch(r"Sommelier: Try the Mosel Riesling.*\$19.*We have 14 bottles\.", lines[-1])


@pytest.mark.parametrize(
    ("question", "answer"),
    [("Something for oysters?", "Chablis 2022 at $32"), ("What goes with steak under $10?", "nothing in stock")],
)
def test_another_question_gets_another_answer(question, answer):
    assert answer in lines_of(demo(question, NATS_SERVER=""))[-1]


@pytest.fixture
def model_server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append(request := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            call = {"id": "c1", "function": {"name": "check_stock", "arguments": '{"name": "barolo 2017"}'}}
            last = request["messages"][-1]
            message = {"content": f"It says {last['content']}"} if last["role"] == "tool" else {"tool_calls": [call]}
            self.send_response(200 if request["model"] == "small" else 404)
            self.end_headers()
            reply = {"choices": [{"message": message}]} if request["model"] == "small" else {"error": "no such model"}
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_it_uses_the_model_that_the_environment_names(model_server):
    lines = lines_of(demo(OPENAI_BASE_URL=model_server.url, OPENAI_MODEL="small", NATS_SERVER=find_nats_server()))
    assert lines[0] == "Model: small"
    assert lines[-1] == 'Sommelier: It says {"name": "Barolo 2017", "bottles": 2}'
    assert {"search_wines", "check_stock"} < {each["function"]["name"] for each in model_server.requests[0]["tools"]}


def test_without_a_models_name_it_says_what_to_set(model_server):
    lines = lines_of(demo(OPENAI_BASE_URL=model_server.url, NATS_SERVER=""))
    assert re.search(r"stand-in.*set OPENAI_MODEL", lines[0])
    assert model_server.requests == []


def test_a_models_failure_is_one_line(model_server):
    done = demo(OPENAI_BASE_URL=model_server.url, OPENAI_MODEL="large", NATS_SERVER="")
    assert done.returncode == 1
    assert re.fullmatch(r"The demo failed: .*no such model.*\n", done.stderr)


def run_script(tmp_path, **programs):
    """Runs a copy of the script, with these as the only programs beside the basic ones."""
    for folder in ("scripts", "bin"):
        (tmp_path / folder).mkdir(exist_ok=True)
    script = tmp_path / "scripts" / "nats-server.sh"
    script.write_text((ROOT / "scripts" / "nats-server.sh").read_text().replace("/usr/sbin", str(tmp_path)))
    for name, text in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    path = f"{tmp_path / 'bin'}:/usr/bin:/bin"
    return subprocess.run(["sh", script], env={"PATH": path}, capture_output=True, text=True)


def test_the_script_prints_an_installed_server(tmp_path):
    assert run_script(tmp_path, **{"nats-server": "true"}).stdout == f"{tmp_path}/bin/nats-server\n"


def test_the_script_says_how_to_install_what_it_cannot_fetch(tmp_path):
    done = run_script(tmp_path, **{"nats-server": "false", "apt-get": "echo E: offline; false", "dpkg-deb": "false"})
    assert (done.stdout, done.returncode) == ("", 1)
    assert "E: offline" in done.stderr and "apt install nats-server" in done.stderr
    assert list((tmp_path / ".cache").iterdir()) == []
