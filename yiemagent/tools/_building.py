"""Typed values from JSON that a closed schema has passed.

This is also where the rules that a schema cannot hold are checked: that a date is one, a class's own validators, the
rules in `Annotated`, and all of Pydantic's. Each type is read once, into a function that builds its values.
"""

import enum
import typing
from collections import abc
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal, InvalidOperation
from types import NoneType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin
from uuid import UUID

from ..errors import describe
from ._budget import current_budget
from ._hints import Parameters, fields_of, is_record
from ._metadata import is_pydantics, is_union, metadata_of
from ._pydantic import PydanticType
from ._rules import Rule
from ._schema import ARRAYS, OBJECTS, SchemaWriter
from ._validation import Unfit, Validator

Build: TypeAlias = Callable[[Any], Any]


def _decimal(value: Any) -> Decimal:
    with suppress(InvalidOperation):
        if (number := Decimal(str(value))).is_finite():
            return number
    raise ValueError(f"{value!r} is not a decimal number")


# The schema has passed the value, so `int` and `float` only turn 3.0 into 3 or the reverse.
_SCALARS: dict[Any, Build] = {kind: kind for kind in (str, int, float, bool, UUID)}
_SCALARS |= {kind: kind.fromisoformat for kind in (date, datetime, time)}
_SCALARS |= {Decimal: _decimal, NoneType: lambda value: None, Any: lambda value: value}
_CONTAINERS: dict[Any, Any] = {abc.Sequence: tuple, abc.MutableSequence: list, abc.Set: frozenset, abc.MutableSet: set}


def build_with(build: Build, value: Any) -> Any:
    """Raises `Unfit` for whatever is wrong with the value."""
    current_budget.get().spend(1)  # a union may build the same value once for each of its members
    try:
        return build(value)
    except Unfit:
        raise
    except Exception as error:
        current_budget.get().spend(0)  # raises again if it was an abort or the limit, and not this value
        raise Unfit([((), describe(error))]) from error


def _build_parts(parts: Iterable[tuple[str | int, Build, Any]]) -> list[Any]:
    """Build each part of a container, and report the problems of all, each under its key."""
    built, problems = [], []
    for key, build, value in parts:
        try:
            built.append(build_with(build, value))
        except Unfit as unfit:
            problems += [((key, *path), text) for path, text in unfit.problems]
    if problems:
        raise Unfit(problems)
    return built


class Builders:
    """Makes the building functions for one type, which `SchemaWriter` has accepted, and for all that it holds."""

    def __init__(self) -> None:
        self._records: dict[type, Build] = {}

    def of(self, hint: Any) -> Build:
        hint = NoneType if hint is None else hint
        origin, parts = get_origin(hint) or hint, get_args(hint)
        if isinstance(hint, Parameters):
            return self._fields(hint)
        if is_pydantics(hint):
            return PydanticType(hint).build
        if origin is Annotated:
            return self._annotated(hint)
        if origin is Literal:
            return _choice(parts)
        if is_union(hint):
            return self._union(parts)
        if isinstance(hint, typing.NewType):
            return self.of(hint.__supertype__)
        if type(hint).__name__ == "TypeAliasType":
            return self.of(hint.__value__)
        if origin in ARRAYS:
            return self._array(origin, parts)
        if origin in OBJECTS:
            return self._mapping(parts)
        if is_record(hint):
            return self._record(hint)
        return hint if issubclass(hint, enum.Enum) else _SCALARS[hint]

    def _annotated(self, hint: Any) -> Build:
        found = metadata_of(hint)
        build_base, rules = self.of(found.base), [Rule(each) for each in found.rules]

        def build(value: Any) -> Any:
            built = build_base(value)
            for rule in rules:
                rule.check(built)
            return built

        return build

    def _union(self, members: tuple[Any, ...]) -> Build:
        """Build the first member whose schema accepts the value, and whose own rules do too."""
        # Pydantic chooses among its own, and last. It ignores unknown keys, and reads "3" as 3, so it would take values
        # that fit another member exactly.
        theirs = tuple(each for each in members if is_pydantics(each))
        members = tuple(each for each in members if not is_pydantics(each))
        members += (Union[theirs],) if theirs else ()  # noqa: UP007
        choices = [(each, Validator(SchemaWriter(closed=True).for_type(each)), self.of(each)) for each in members]

        def build(value: Any) -> Any:
            if type(value) in (int, float, bool, NoneType) and type(value) in members:  # 3 stays 3 in `float | int`
                return value
            fitting = [build_member for _, validator, build_member in choices if validator.accepts(value)]
            for build_member in fitting[:-1]:
                with suppress(Unfit):  # "soon" in `date | str`
                    return build_with(build_member, value)
            return build_with(fitting[-1], value)

        return build

    def _array(self, origin: Any, parts: tuple[Any, ...]) -> Build:
        if origin is tuple and parts and parts[-1] is not ...:
            builds = [self.of(part) for part in parts]
            return lambda value: tuple(_build_parts(zip(range(len(builds)), builds, value, strict=True)))
        container, build_item = _CONTAINERS.get(origin, origin), self.of(parts[0] if parts else Any)
        return lambda value: container(_build_parts((at, build_item, item) for at, item in enumerate(value)))

    def _mapping(self, parts: tuple[Any, ...]) -> Build:
        build_key, build_item = (self.of(part) for part in parts or (str, Any))

        def build(value: Any) -> Any:
            keys = _build_parts((key, build_key, key) for key in value)
            return dict(zip(keys, _build_parts((key, build_item, item) for key, item in value.items()), strict=True))

        return build

    def _fields(self, parameters: Parameters) -> Build:
        """Builds the keyword arguments of a function, or of a record's class."""
        by_key = {each.key: each for each in parameters.fields}
        builds = {each.key: self.of(each.hint) for each in parameters.fields}
        defaults = {each.name: each.make_default for each in parameters.fields if each.make_default}

        def build(value: Any) -> Any:
            parts = _build_parts((key, builds[key], part) for key, part in value.items())
            built = {by_key[key].name: part for key, part in zip(value, parts, strict=True)}
            return built | {name: make() for name, make in defaults.items() if name not in built}

        return build

    def _record(self, cls: type) -> Build:
        if cls not in self._records:
            # It is entered before its fields are read, as one of them may be of this same class.
            self._records[cls] = lambda value: cls(**build_fields(value))
            build_fields = self._fields(Parameters(fields_of(cls)))
        return self._records[cls]


def _choice(literals: tuple[Any, ...]) -> Build:
    plain = [each.value if isinstance(each, enum.Enum) else each for each in literals]
    # In JSON, 1.0 is 1 but true is not.
    by_value = {(isinstance(value, bool), value): each for value, each in zip(plain, literals, strict=True)}
    return lambda value: by_value[isinstance(value, bool), value]
