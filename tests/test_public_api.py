"""The public names and signatures. Lines may be added to public_api.txt, and a released one stays true for good.

To see the current ones: python -m tests.test_public_api

public_api_0_9.txt is what release 0.9.0 pinned. It is never changed, so that pinning anew cannot drop a promise.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import attrs
import pytest

from yiemagent import Event, Response

MODULES = [
    "",
    ".console",
    ".context",
    ".django",
    ".mcp",
    ".nats",
    ".otel",
    ".sessions",
    ".testing",
    ".web",
    ".web.ai_sdk",
]
NOT_MADE_BY_USERS = ("Ticket", "NatsService", "Store", "ExtendedStore")
SPECIAL_METHODS = ("__add__", "__call__", "__enter__")


def signature(function):
    """Without annotations, and with only those defaults that read the same everywhere."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        plain = each.default is each.empty or isinstance(each.default, int | float | tuple | None)
        short = isinstance(each.default, str) and len(each.default) < 40
        if each.name != "self" and not each.name.startswith("_"):
            parameters.append(each.replace(annotation=each.empty, default=each.default if plain or short else ...))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def is_ours(cls):
    return cls.__module__.startswith("yiemagent")


def attributes_set_by(cls):
    """Those that its methods assign on `self`, which the class itself does not show."""
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def describe(name, value):
    if inspect.isfunction(value):
        yield f"{name}{signature(value)}"
    elif not inspect.isclass(value):
        yield name
    else:
        made_by_users = inspect.isfunction(value.__init__) and value.__name__ not in NOT_MADE_BY_USERS
        bases = [base.__name__ for base in value.__mro__[1:-1] if base in EXPORTED or base.__module__ == "builtins"]
        yield f"{name}{signature(value.__init__) if made_by_users else ''}{' < ' if bases else ''}{', '.join(bases)}"
        fields = attrs.fields_dict(value) if attrs.has(value) else {}
        listed_elsewhere = {cls for base in value.__mro__[1:] if base in EXPORTED for cls in base.__mro__}
        own = filter(is_ours, set(value.__mro__) - listed_elsewhere)
        members = {key for cls in own for key in (*vars(cls), *attributes_set_by(cls))} - fields.keys()
        for key in sorted(key for key in members if not key.startswith("_") or key in SPECIAL_METHODS):
            yield f"{name}.{key}{signature(member) if inspect.isroutine(member := getattr(value, key, None)) else ''}"


def exports():
    for module in map(importlib.import_module, (f"yiemagent{name}" for name in MODULES)):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in sorted(module.__all__))


EXPORTED = [value for _, value in exports()]


def surface():
    return [line for name, value in exports() for line in describe(name, value)]


def lines_of(name):
    return Path(__file__).with_name(name).read_text().splitlines()


def parse(line):
    """A pinned line's name, its signature if it has one, and its bases."""
    name, parameters, bases = re.fullmatch(r"([\w.]+)(\(.*\))?(?: < (.*))?", line).groups("")
    return (
        name,
        parameters and inspect.signature(eval(f"lambda {parameters[1:-1]}: None")),
        set(re.findall(r"\w+", bases)),
    )


def keeps(old_line, new_line):
    """Whether each use that the old line allowed still works, and means the same."""
    (_, old, old_bases), (_, new, new_bases) = parse(old_line), parse(new_line)
    if not old or not new:
        return old == new and old_bases <= new_bases
    was, now = list(old.parameters.values()), list(new.parameters.values())
    positional = [each for each in was if each.kind <= each.VAR_POSITIONAL]
    return (
        old_bases <= new_bases
        and now[: len(positional)] == positional
        and all(each in now for each in was)
        and all(each in was or each.default is not each.empty for each in now)
    )


def test_the_public_surface_is_the_pinned_one():
    assert surface() == lines_of("public_api.txt")


def test_all_that_0_9_promised_is_kept():
    released, now = lines_of("public_api_0_9.txt"), {parse(line)[0]: line for line in surface()}
    assert len(released) == 210
    assert [line for line in released if not ((new := now.get(parse(line)[0])) and keeps(line, new))] == []


@pytest.mark.parametrize(
    "changed",
    [
        "f(a, *, c=2) < Base",
        "f(b, a=1, *, c=2) < Base",
        "f(a, new=0, b=1, *, c=2) < Base",
        "f(a, *, b=1, c=2) < Base",
        "f(a, b=1, *, c=3) < Base",
        "f(a, b=1, *, c=2, required) < Base",
        "f(a, b=1, *, c=2)",
        "f < Base",
    ],
)
def test_a_change_that_would_break_a_caller_does_not_count_as_kept(changed):
    released = "f(a, b=1, *, c=2) < Base"
    assert keeps(released, "f(a, b=1, new=None, *, other=None, c=2) < Middle, Base")
    assert not keeps(released, changed)


def test_a_program_may_still_put_sources_of_its_own_on_a_response():
    response = Response("A Chablis.")
    assert response.sources == ()
    response.sources = ["cellar.pdf"]
    assert response.sources == ["cellar.pdf"]


@pytest.mark.parametrize("slots", [True, False])
def test_an_event_of_a_programs_own_may_still_have_a_field_named_cursor(slots):
    @attrs.frozen(slots=slots)
    class PageEvent(Event):
        cursor: str

    assert PageEvent("page-2").cursor == PageEvent("page-2").to_dict()["cursor"] == "page-2"


if __name__ == "__main__":
    print("\n".join(surface()))
