"""Runs inside a contender's venv: `stored_worker.py NAME URL TAG COUNT PATH...`. Prints one JSON line.

It makes COUNT requests of the conversation in each file, and reports their mean CPU time for each file.
"""

import importlib
import json
import sys
import time
from pathlib import Path

name, url, tag, count, *paths = sys.argv[1:]
build = importlib.import_module(f"contenders.stored.{name}").build
run_ids: list[str] = []
cpu_ms = {}

for path in paths:
    ask = build(url, path)
    for number in range(int(count)):
        run_ids.append(f"{tag}x{len(run_ids)}")
        answer = ask(f"RUN:{run_ids[-1]}:1:ok; " + "word " * 40)
        assert answer == f"done-{run_ids[-1]}", answer
        if number == 0:  # the first request connects, which a web worker does only once
            started = time.process_time()
    cpu_ms[path] = (time.process_time() - started) * 1e3 / (int(count) - 1)

peak_mb = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
print(json.dumps({"cpu_ms": cpu_ms, "peak_mb": peak_mb, "last_run": run_ids[-1]}))
