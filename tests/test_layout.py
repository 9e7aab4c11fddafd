"""Imports point one way."""

import ast
import sys

import pytest

from tests.support.docs import ROOT

PACKAGE = ROOT / "yiemagent"
# A module may import from its own layer and from those below it.
LAYERS = [
    "__init__",
    "sessions providers nats context testing otel console web django mcp.stdio mcp._stdio mcp.http mcp._http _http",
    "api",
    "agent",
    "_scheduler",
    "loop",
    "_run",
    "mcp",
    "tools",
    "_llm",
    "events messages errors run results models history limits version _base",
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in sorted(PACKAGE.rglob("*.py"))}
REQUIRED = {"attrs", "cattrs", "jsonschema", "referencing", "requests", "urllib3", "typing_extensions"}
ONLY_IN = {
    "asyncio": "nats",
    "nats": "nats",
    "psycopg": "sessions.postgres",
    "opentelemetry": "otel",
    "django": "django",
}


def rank(module):
    return RANK[module] if module in RANK else rank(module.rpartition(".")[0])


def imports(module):
    """(is ours, name) for each."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from ((False, each.name.partition(".")[0]) for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield False, node.module.partition(".")[0]
        elif isinstance(node, ast.ImportFrom):
            base = module.split(".")[: -node.level]
            yield from ((True, ".".join([*base, node.module or each.name])) for each in node.names)


@pytest.mark.parametrize("module", [name for name in MODULES if not name.endswith("__init__")])
def test_a_module_imports_only_from_its_layer_and_below(module):
    for ours, name in imports(module):
        if ours:
            assert rank(name) >= rank(module), name
        elif name in ONLY_IN:
            assert module.startswith(ONLY_IN[name]), name
        else:
            assert name in sys.stdlib_module_names | REQUIRED


def test_the_loop_has_no_thread_and_no_queue():
    assert not {name for _, name in imports("loop")} & {"threading", "queue", "concurrent"}
