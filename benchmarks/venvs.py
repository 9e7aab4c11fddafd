"""A virtual environment for each contender, so that imports and sizes are its own."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENVS = Path(os.environ.get("BENCH_VENVS", ROOT / ".cache" / "bench"))
OURS = ("yiem", "yiem_queued")
PEERS = {
    "agno": ["agno", "openai"],
    "langchain": ["langchain", "langchain-openai"],
    "openai_agents": ["openai-agents"],
    "pydantic_ai": ["pydantic-ai-slim[openai]"],
    "smolagents": ["smolagents[openai]"],
    "strands": ["strands-agents[openai]"],
    "strands_client": ["strands-agents[openai]"],
}
PACKAGES = {
    **{name: [str(ROOT)] for name in OURS},
    "floor_httpclient": [],
    "floor_requests": ["requests"],
    **PEERS,
    "mcp_sdk": ["mcp"],
    # What these two need to store a conversation is kept apart, so that it does not count towards their size.
    "agno_sqlite": [*PEERS["agno"], "sqlalchemy", "greenlet", "aiosqlite"],
    "langchain_sqlite": [*PEERS["langchain"], "langgraph-checkpoint-sqlite"],
}


@cache
def python_of(name: str) -> Path:
    """Makes the environment on first use. Ours is installed anew each time."""
    python, ready = VENVS / name / "bin" / "python", VENVS / name / "ready"
    if name in OURS or not ready.exists():
        print(f"installing {name}", file=sys.stderr)
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, VENVS / name], check=True)
        if PACKAGES[name]:
            options = ["--compile-bytecode", "--link-mode=copy", "--reinstall-package=yiemagent", "--python", python]
            subprocess.run([*uv, "pip", "install", *options, *PACKAGES[name]], check=True)
        ready.touch()
    return python


def footprint(name: str) -> dict[str, float]:
    site = next((VENVS / name).glob("lib/*/site-packages"))
    size = sum(path.stat().st_size for path in site.rglob("*") if path.is_file())
    return {"size_mb": size / 1e6, "packages": len(list(site.glob("*.dist-info")))}
