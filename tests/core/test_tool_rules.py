"""Pydantic's types, `Field(...)`, and the rules of annotated_types."""

import copy
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Literal

import annotated_types as at
import attrs
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.core.test_tool_guards import outcome
from tests.core.test_tool_types import call_with
from tests.support.docs import ROOT
from yiemagent import tool


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    name: str = Field(min_length=1)


class Dog(BaseModel):
    name: str
    tricks: int = 0


class Fish(BaseModel):
    kind: Literal["fish"]


class Strict(BaseModel, strict=True, extra="forbid"):
    on: date
    tags: list[str] = []

    @pydantic.field_validator("tags", mode="before")
    @classmethod
    def split(cls, value):
        return value.split(",") if isinstance(value, str) else value


@pydantic.dataclasses.dataclass
class Size:
    litres: float = Field(gt=0)


@attrs.frozen
class Bottle:
    name: str


@dataclass
class Home:
    pets: list[Cat]
    rooms: int = Field(default=2, ge=1)


@pytest.mark.parametrize(
    ("hint", "sent", "built", "forbidden"),
    [
        (Cat, '{"name": "Tom"}', Cat(name="Tom"), None),
        (Cat | None, None, None, {"name": ""}),
        (Cat | Dog, {"name": "Rex", "tricks": 2}, Dog(name="Rex", tricks=2), {}),
        (Dog | Bottle, {"name": "Rioja"}, Bottle("Rioja"), 3),
        (Annotated[Cat | Fish, Field(discriminator="kind")], {"kind": "fish"}, Fish(kind="fish"), {"name": "Tom"}),
        (dict[str, Cat], {"a": {"name": "Tom"}}, {"a": Cat(name="Tom")}, {"a": None}),
        (Home, {"pets": [{"name": "Tom"}]}, Home([Cat(name="Tom")], 2), {"pets": [], "rooms": 0}),
        (Strict, {"on": "2026-01-02", "tags": "a,b"}, Strict(on=date(2026, 1, 2), tags=["a", "b"]), {"on": 3}),
        (Size, {"litres": 1}, Size(1.0), {"litres": 0}),
        (pydantic.HttpUrl, "https://a.example/", pydantic.HttpUrl("https://a.example/"), "ftp://a.example"),
        (pydantic.JsonValue | Bottle, [1], [1], ...),
        (pydantic.PositiveInt, "3", 3, 0),
        (pydantic.conlist(int, max_length=1), [1], [1], [1, 2]),
        (pydantic.constr(to_upper=True, max_length=2), "ab", "AB", "abc"),
        (Annotated[str, Field(pattern=r"^\w+$")], "é", "é", "!"),
        (Annotated[int, pydantic.AfterValidator(abs), at.Lt(5)], -3, 3, -7),
        (Annotated[list[Bottle], Field(min_length=1)], [{"name": "a"}], [Bottle("a")], []),
        (Annotated[int | None, Field(le=100)], None, None, 5000),
        (Annotated[Decimal, Field(ge=0.1)], "0.1", Decimal("0.1"), "0.09"),
        (Annotated[Decimal, Field(decimal_places=2)], "0.25", Decimal("0.25"), "0.255"),
        (Annotated[float, at.MultipleOf(0.01)], 0.07, 0.07, 0.075),
        (Annotated[date, at.Ge(date(2026, 1, 1))], "2026-01-01", date(2026, 1, 1), "2025-12-31"),
        (Annotated[datetime, at.Timezone(...)], "2026-01-01T00:00Z", datetime(2026, 1, 1, tzinfo=UTC), "2026-01-01"),
        (Annotated[set[int], at.Len(2, 3)], [1, 2], {1, 2}, [1, 1]),
        (dict[Annotated[int, at.Gt(0)], int], {"1": 1}, {1: 1}, {"0": 1}),
        (at.LowerCase[str], "a", "a", "A"),
        (Annotated[int, object(), Dog(name="Rex"), {"unhashable": []}, at.Unit("kg")], 1, 1, "a"),
    ],
    ids=lambda each: str(each)[:40].partition(" at 0x")[0].partition("<")[0],
)
def test_a_value_is_built_if_its_rules_allow_it(hint, sent, built, forbidden):
    seen, result = call_with(hint, sent)
    assert repr(seen) == repr([built]), result.text
    if forbidden is not ...:
        seen, result = call_with(hint, forbidden)
        assert not seen and result.text.startswith("Invalid arguments: it")


class Even(at.BaseMetadata):
    pass


class Socket(BaseModel, arbitrary_types_allowed=True):
    even: Even


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[str, at.Gt(0)],
        Annotated[int, Field(max_length=3)],
        Annotated[int, Even()],
        Annotated[int, pydantic.Strict(), Even()],
        Annotated[datetime, pydantic.Strict(), at.Timezone(...)],
        Annotated[Bottle, pydantic.Strict()],
        Annotated[int, Field(validation_alias=pydantic.AliasChoices("a", "b"))],
        Socket,
    ],
    ids=range(8),
)
def test_a_rule_that_cannot_be_enforced_is_refused_when_the_tool_is_defined(hint):
    with pytest.raises(TypeError, match="tool take: it: "):
        call_with(hint, 1)


def test_field_gives_defaults_names_and_descriptions():
    @tool
    def search(
        start: Annotated[int, Field(default=5, alias="from", description="Where.", ge=1)],
        words: str = Field(...),
        seen: list[str] = Field(default_factory=list),  # noqa: B008
    ):
        seen.append(words)
        return f"{start} {seen}"

    assert search.input_schema["required"] == ["words"]
    assert search.input_schema["properties"]["from"] == {
        "type": "integer",
        "minimum": 1,
        "description": "Where.",
        "default": 5,
    }
    assert outcome(search, words="a") == "5 ['a']"
    assert outcome(copy.deepcopy(search), words="b", **{"from": 2}) == "2 ['b']"


def test_two_models_of_one_name_keep_their_own_definitions():
    def holder(kind):
        return pydantic.create_model("Holder", item=(pydantic.create_model("Item", it=(kind, ...)), ...))

    def both(first: holder(int), second: holder(str)): ...

    schema = tool(both).input_schema
    names = [each["properties"]["item"]["$ref"].rpartition("/")[2] for each in schema["properties"].values()]
    assert [schema["$defs"][name]["properties"]["it"]["type"] for name in names] == ["integer", "string"]


def test_needs_approval_sees_what_pydantic_made_of_the_arguments():
    class Order(BaseModel):
        express: bool = True

    def order(it: Order): ...

    made = tool(order, needs_approval=lambda args: args["it"].get("express") is True)
    assert [outcome(made, it=it) for it in ({"express": "yes"}, {}, {"express": False})] == ["waits", "waits", ""]


def test_pydantic_is_not_loaded_for_types_that_did_not_come_from_it():
    script = """
import sys, typing, annotated_types, yiemagent
def half(n: typing.Annotated[int, annotated_types.Gt(0)]): return n / 2
assert yiemagent.tool(half).execute({"n": 4}) == 2 and "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=60)
