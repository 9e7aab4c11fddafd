"""Runs the code of a page of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(path):
    """Each python block, padded so that a traceback gives the page's own line numbers."""
    text = path.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, found.start(1)) + found[1] for found in _BLOCK.finditer(text)]


def run_page(name, replace=None, **names):
    """Run the blocks of docs/NAME in order, in one namespace that starts with `names`, and return it."""
    path = ROOT / "docs" / name
    namespace = {"__name__": "manual", **names}
    found = blocks(path)
    assert found, f"{name} has no python block"
    for code in found:
        for old, new in (replace or {}).items():
            code = code.replace(old, new)
        exec(compile(code, str(path), "exec"), namespace)
    return namespace
