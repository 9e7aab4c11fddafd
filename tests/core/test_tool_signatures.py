"""Over generated signatures: a tool is refused when it is defined, or never runs on a value that its types forbid.

Each generated type comes with a judge of its own, which shares no code with the library.
"""

import dataclasses
import enum
import random
from collections import Counter
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from inspect import Parameter, Signature
from typing import Annotated, Any, Literal, Union

import annotated_types as at
import attrs
import pydantic
import pytest
from jsonschema import Draft202012Validator
from typing_extensions import TypedDict

from yiemagent import YiemAgent, ask_agent, tool
from yiemagent.testing import ScriptedModel, tool_call

Colour = enum.Enum("Colour", {"RED": "red"})
NUMBERS = [-4, 0, 1, 2, 3, 6, 5000]
WORDS = ["", "a", "abc", "A1", "3", "red"]
JUNK = [None, True, 1.0, 2.5, -1, 5000, "", "7", "true", "abcdef", "2026-01-02", "[1]", [], [None], [0], {}, {"a": 1}]


@dataclasses.dataclass
class Kind:
    hint: Any
    allows: Callable[[Any], bool]
    sample: Callable[[], Any]  # JSON of the right shape, which the rules may still forbid


class Unknown(at.BaseMetadata):
    pass


def is_number(value):
    return isinstance(value, int | float | Decimal)


def is_short(value):
    return len(value) <= 2 if hasattr(value, "__len__") else False


RULES = [
    (at.Gt(0), lambda it: is_number(it) and it > 0),
    (at.Interval(ge=1, le=3), lambda it: is_number(it) and 1 <= it <= 3),
    (at.MultipleOf(2), lambda it: is_number(it) and it % 2 == 0),
    (at.MaxLen(2), is_short),
    (at.Predicate(bool), bool),
    (pydantic.Field(le=100), lambda it: is_number(it) and it <= 100),
    (pydantic.Field(min_length=1), lambda it: hasattr(it, "__len__") and len(it) >= 1),
    (pydantic.Field(pattern="^[a-z]+$"), lambda it: isinstance(it, str) and it.isalpha() and it.islower()),
    (pydantic.Field(strict=True, lt=3), lambda it: is_number(it) and it < 3),
    (pydantic.Field(description="Text."), lambda it: True),
    (object(), lambda it: True),
    (Unknown(), lambda it: False),
]


class Generator:
    def __init__(self, seed):
        self.chance = random.Random(seed)

    def kind(self, depth):
        makers = [self.scalar, self.ruled, self.ruled, self.collection, self.pair, self.union, self.record]
        return self.chance.choice(makers)(depth - 1) if depth else self.scalar(0)

    def value(self, kind):
        return self.chance.choice(JUNK) if self.chance.random() < 0.1 else kind.sample()

    def scalar(self, depth):
        cls, samples = self.chance.choice(
            [(int, NUMBERS), (str, WORDS), (float, [0.5, *NUMBERS]), (Decimal, ["2", "-1.5", 5000, "NaN"])] * 2
            + [(bool, [True, False]), (date, ["2026-01-02", "soon"]), (Colour, WORDS), (Literal, [1, 1.0, "a", True])]
        )
        if cls is Literal:
            return Kind(Literal[1, "a"], lambda it: repr(it) in ("1", "'a'"), lambda: self.chance.choice(samples))
        return Kind(cls, lambda it: type(it) is cls, lambda: self.chance.choice(samples))

    def ruled(self, depth):
        base, (rule, holds) = self.kind(depth), self.chance.choice(RULES)
        return Kind(Annotated[base.hint, rule], lambda it: base.allows(it) and (it is None or holds(it)), base.sample)

    def collection(self, depth):
        item, cls = self.kind(depth), self.chance.choice([list, set, dict])

        def sample():
            items = [self.value(item) for _ in range(self.chance.randrange(4))]
            return dict(zip("abc", items, strict=False)) if cls is dict else items

        def allows(it):
            return type(it) is cls and all(map(item.allows, it.values() if cls is dict else it))

        return Kind(dict[str, item.hint] if cls is dict else cls[item.hint], allows, sample)

    def pair(self, depth):
        left, right = self.kind(depth), self.kind(depth)
        return Kind(
            tuple[left.hint, right.hint],
            lambda it: type(it) is tuple and len(it) == 2 and left.allows(it[0]) and right.allows(it[1]),
            lambda: [self.value(left), self.value(right)],
        )

    def union(self, depth):
        nothing = Kind(None, lambda it: it is None, lambda: None)
        members = [self.kind(depth), self.chance.choice([nothing, self.kind(depth)])]
        return Kind(
            Union[tuple(each.hint for each in members)],  # noqa: UP007
            lambda it: any(each.allows(it) for each in members),
            lambda: self.chance.choice(members).sample(),
        )

    def record(self, depth):
        part = self.kind(depth)
        makers = [
            lambda: dataclasses.make_dataclass("Record", [("part", part.hint)]),
            lambda: attrs.make_class("Record", {"part": attrs.field(type=part.hint)}),
            lambda: TypedDict("Record", {"part": part.hint}),
            lambda: pydantic.create_model("Record", part=(part.hint, ...)),
        ]
        # Inside a user's model it is Pydantic that ignores a rule which it does not know, before we are asked.
        try:
            cls = self.chance.choice(makers[:3] if "Unknown" in repr(part.hint) or depth else makers)()
        except (TypeError, RuntimeError):
            return part

        def allows(it):
            if issubclass(cls, dict):
                return type(it) is dict and list(it) == ["part"] and part.allows(it["part"])
            return type(it) is cls and part.allows(it.part)

        return Kind(cls, allows, lambda: {"part": self.value(part)})


def try_signature(seed, counts):
    generator, calls = Generator(seed), []
    kinds = {name: generator.kind(generator.chance.randint(1, 3)) for name in "ab"[: generator.chance.randint(1, 2)]}

    def take(**given):
        calls.append(given)

    parameters = [Parameter(name, Parameter.KEYWORD_ONLY, annotation=kinds[name].hint) for name in kinds]
    take.__signature__ = Signature(parameters)
    try:
        made = tool(take)
    except TypeError:
        counts["refused"] += 1
        return
    Draft202012Validator.check_schema(made.input_schema)
    batch = [tool_call("take", **{name: generator.value(kind) for name, kind in kinds.items()}) for _ in range(12)]
    ask_agent(YiemAgent(ScriptedModel(batch, "done"), tools=[made]), "go")
    counts.update(ran=len(calls), stopped=len(batch) - len(calls))
    for given in calls:
        for name, kind in kinds.items():
            assert kind.allows(given[name]), (seed, kind.hint, given[name])


@pytest.mark.no_cover
@pytest.mark.parametrize("first", [0, 200])
def test_a_tool_is_refused_or_never_runs_on_a_value_that_its_annotation_forbids(first):
    counts = Counter()
    for seed in range(first, first + 200):
        try_signature(seed, counts)
    assert 10 < counts["refused"] < 100 and min(counts["ran"], counts["stopped"]) > 300, counts
