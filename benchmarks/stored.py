"""What a web request costs on a stored conversation: open it, one tool call, the answer, and save.

Each conversation is grown once, by real requests. Each round then measures a copy of it, in a new process.
"""

import random
import shutil
import sqlite3
import sys
import tempfile
import uuid
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from yiemagent import YiemAgent, ask_agent, tool
from yiemagent.context import forget_old
from yiemagent.sessions import Sessions, SQLiteStore
from yiemagent.testing import tool_call

from .compare import HERE, run_script, seen_by_stub, stub
from .contenders import bill
from .contenders.stored import KEPT, MESSAGES_A_REQUEST
from .stub_llm import CUSTOMER
from .venvs import python_of

SIZES = (40, 400, 2000)
LONGEST = 100_000
VENV_OF = {
    "yiem": "yiem",
    "yiem_with_ids": "yiem",
    "agno": "agno_sqlite",
    "langchain": "langchain_sqlite",
    "openai_agents": "openai_agents",
}
PEERS = ("agno", "langchain", "openai_agents")
# Some requests write a snapshot and some do not, so a figure is the mean of several. Half of them come before the size.
REQUESTS = 10


def _request(name: str, url: str, count: int, paths: list[Path]) -> dict[str, Any]:
    tag = f"r{random.getrandbits(32):08x}"
    command = [python_of(VENV_OF[name]), HERE / "stored_worker.py", name, url, tag, str(count), *paths]
    out = run_script(command, url, str(paths[0].parent))
    seen = seen_by_stub(url, out["last_run"])
    assert (seen["requests"], seen["results"]) == (2, 1) and KEPT / 2 < seen["messages"] < KEPT * 1.5, (name, seen)
    return out


def _copy(source: Path, target: Path) -> Path:
    """Through SQLite, since the latest writes may still be in the log beside the file."""
    with closing(sqlite3.connect(source)) as original, closing(sqlite3.connect(target)) as copy:
        original.backup(copy)
    return target


def _measure(name: str, url: str, grown: dict[int, Path]) -> dict[Any, float]:
    """CPU ms a request by size, and the process's peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        copies = {size: _copy(path, Path(folder, f"{size}.db")) for size, path in grown.items()}
        order = random.sample(list(copies.values()), len(copies))
        out = _request(name, url, REQUESTS + 1, [Path(folder, "warm-up.db"), *order])
    return {size: out["cpu_ms"][str(path)] for size, path in copies.items()} | {"peak_mb": out["peak_mb"]}


def _requests_before(size: int) -> int:
    return size // MESSAGES_A_REQUEST - REQUESTS // 2 - 1


def _grow(name: str, url: str, folder: str) -> dict[int, Path]:
    path, made, grown = Path(folder, f"{name}.db"), 0, {}
    for size in SIZES:
        _request(name, url, _requests_before(size) - made, [path])
        made, grown[size] = _requests_before(size), _copy(path, Path(folder, f"{name}-{size}.db"))
    return grown


def beside_peers(rounds: int) -> None:
    names = ["yiem", *PEERS]
    samples = defaultdict(list)
    with stub() as url, tempfile.TemporaryDirectory() as folder:
        grown = {name: _grow(name, url, folder) for name in names}
        for number in range(rounds):
            for name in random.sample(names, len(names)):
                for key, value in _measure(name, url, grown[name]).items():
                    samples[name, key].append(value)
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
    cpu = {key: median(values) for key, values in samples.items()}
    print("\n| CPU ms a request, by messages stored |", " | ".join(map(str, SIZES)), "|\n|---|" + "--:|" * len(SIZES))
    for name in names:
        print(f"| {name} |", " | ".join(f"{cpu[name, size]:.3g}" for size in SIZES), "|")
    ratios = [min(cpu[peer, size] for peer in PEERS) / cpu["yiem", size] for size in SIZES]
    print("| fastest peer / yiem |", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|", flush=True)


def _grow_quickly(size: int, target: Path) -> Path:
    """With an in-process model and a file in memory, or 25,000 requests would take many minutes."""

    def model(request: dict[str, Any]) -> Any:
        is_asked = request["messages"][-1]["role"] == "user"
        return tool_call("bill", prices=[1, 80_000_000, 7_000_000], customer=CUSTOMER) if is_asked else "Done."

    tools, recent = [tool(bill)], forget_old(KEPT)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with SQLiteStore(Path(folder, "chat.db")) as store:
            sessions = Sessions(lambda: YiemAgent(model, tools=tools, prepare_context=recent), store)
            for made in range(0, _requests_before(size), 100):
                with sessions.open("chat") as agent:
                    for _ in range(min(100, _requests_before(size) - made)):
                        ask_agent(agent, "word " * 44, request_id=uuid.uuid4().hex)
            sessions.close()  # or its sweeps would go on after the folder is gone
        return shutil.copy(Path(folder, "chat.db"), target)


def at_any_length(rounds: int) -> None:
    """Each size has a process to itself, so that its peak memory is its own."""
    sizes, samples = (SIZES[0], LONGEST), defaultdict(list)
    with stub() as url, tempfile.TemporaryDirectory() as folder:
        grown = {size: _grow_quickly(size, Path(folder, f"{size}.db")) for size in sizes}
        for _ in range(3 * rounds):  # they take a second each
            for size in random.sample(sizes, len(sizes)):
                figures = _measure("yiem_with_ids", url, {size: grown[size]})
                samples["CPU ms a request", size].append(figures[size])
                samples["Peak memory, MB", size].append(figures["peak_mb"])
    print(f"\n| With request ids, by messages stored | {sizes[0]} | {sizes[1]:,} | Ratio |\n|---|--:|--:|--:|")
    for label in ("CPU ms a request", "Peak memory, MB"):
        short, long = (median(samples[label, size]) for size in sizes)
        print(f"| {label} | {short:.3g} | {long:.3g} | {long / short:.2f} |", flush=True)
