"""The contenders against one stub model, interleaved, each round in new processes."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

from .venvs import OURS, PEERS, footprint, python_of

HERE = Path(__file__).resolve().parent
SHAPES = ("10x1", "10x50", "100x1", "100x50")
COLUMNS = (*(f"cpu_{shape}" for shape in SHAPES), "token_us", "cold_s", "rss_steps_mb", "size_mb", "packages")
# The queued API and Strands' second configuration stream as their twins do, and the bare loops do not stream.
# An agent of smolagents gives its answer as a tool call, and not as text.
STREAMING = {"yiem", *PEERS} - {"strands", "smolagents"}
NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}

Figures = dict[str, float]


@contextmanager
def stub() -> Iterator[str]:
    with subprocess.Popen([sys.executable, HERE / "stub_llm.py"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.terminate()


def run_script(command: list[Any], url: str, home: str) -> Any:
    """Runs it in a clean environment of a usual size, and returns the JSON of the last line that it prints."""
    env = {**NO_TELEMETRY, "HOME": home, "PATH": "/bin:/usr/bin", "LANG": "C.UTF-8", "OPENAI_BASE_URL": url}
    env |= {f"PAD_{number}": "x" * 20 for number in range(50 - len(env))}  # a proxy look-up scans every variable
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


def seen_by_stub(url: str, run_id: str) -> dict[str, Any]:
    with closing(HTTPConnection(url.split("/")[2])) as connection:
        connection.request("GET", f"/{run_id}")
        return json.load(connection.getresponse())


def measure(name: str, job: str, url: str, home: str) -> Figures:
    command = [python_of(name), HERE / "worker.py", name, url, f"r{random.getrandbits(32):08x}", job]
    started = time.perf_counter()
    out = run_script(command, url, home)
    seconds = time.perf_counter() - started
    for run_id, steps in out["runs"].items():
        seen = seen_by_stub(url, run_id)
        assert (seen["requests"], seen["results"], seen["mixed"]) == (steps + 1, steps, False), (name, seen)
    return {key: median(values) for key, values in out["figures"].items()} | {f"{job}_s": seconds}


def compare(names: list[str], rounds: int) -> None:
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in names}
    with stub() as url, tempfile.TemporaryDirectory() as home:
        for number in range(rounds):
            for job, takers in (("steps", names), ("cold", names), ("long", OURS), ("stream", STREAMING)):
                for name in random.sample(names, len(names)):
                    if name in takers:
                        for key, value in measure(name, job, url, home).items():
                            samples[name][key].append(value)
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
    medians = {name: {key: median(each) for key, each in samples[name].items()} | footprint(name) for name in names}
    print("| |", " | ".join(COLUMNS), "|\n|---|" + "--:|" * len(COLUMNS))
    for name, figures in medians.items():
        print(f"| {name} |", " | ".join(f"{figures[key]:.3g}" if key in figures else "" for key in COLUMNS), "|")
    ours = [name for name in OURS if name in medians]
    if ours and "floor_requests" in medians and medians.keys() & PEERS:
        print("\n| Ratio |", " | ".join(ours), "|\n|---|" + "--:|" * len(ours))
        columns = [ratios(medians[name], medians) for name in ours]
        for label in columns[0]:
            cells = [f"{column[label]:.2f}" if label in column else "" for column in columns]
            print(f"| {label} |", " | ".join(cells), "|")


def ratios(ours: Figures, medians: dict[str, Figures]) -> Figures:
    bare = medians["floor_requests"]

    def best_peer(key: str) -> float:
        return min(figures[key] for name, figures in medians.items() if name in PEERS and key in figures)

    found = {
        **{f"CPU / bare loop, {shape}": ours[f"cpu_{shape}"] / bare[f"cpu_{shape}"] for shape in SHAPES},
        "fastest peer / CPU, 10x1": best_peer("cpu_10x1") / ours["cpu_10x1"],
        "fastest peer / CPU, 100x50": best_peer("cpu_100x50") / ours["cpu_100x50"],
        "fastest peer / cold start": best_peer("cold_s") / ours["cold_s"],
        "peak memory / smallest peer": ours["rss_steps_mb"] / best_peer("rss_steps_mb"),
        "CPU at 1,000 steps / at 100": ours["cpu_long_1000"] / ours["cpu_long_100"],
        "new agent, 50 tools / bare step": ours["new_agent_ms"] / bare["cpu_10x1"],
    }
    if "token_us" in ours and medians.keys() & PEERS & STREAMING:
        found["fastest peer / CPU for a streamed token"] = best_peer("token_us") / ours["token_us"]
    return found
