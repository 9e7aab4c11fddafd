"""Checking a call's arguments against a JSON Schema."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from .._base.fork import importing
from .._base.logs import log
from ..errors import describe

if TYPE_CHECKING:
    from jsonschema import ValidationError

_COERCION_ROUNDS = 4  # an array given as a string may hold numbers given as strings
_MOST_PROBLEMS = 50
_PROBLEM_CHARS = 300
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

Path = tuple[str | int, ...]


class InvalidArguments(Exception):
    """Its message is the text that the model reads."""


def invalid(problems: Iterable[str]) -> InvalidArguments:
    return InvalidArguments(f"Invalid arguments: {_listed(problems)}")


def _listed(problems: Iterable[str]) -> str:
    half = _PROBLEM_CHARS // 2
    short = [each if len(each) <= _PROBLEM_CHARS else f"{each[:half]} ... {each[-half:]}" for each in problems]
    more = [f"and {len(short) - _MOST_PROBLEMS} more"] if len(short) > _MOST_PROBLEMS else []
    return "; ".join(short[:_MOST_PROBLEMS] + more)


class Validator:
    def __init__(self, schema: dict[str, Any]) -> None:
        with importing():
            from jsonschema.validators import Draft202012Validator, validator_for
            from referencing import Registry

        self._schema = schema
        named = isinstance(schema.get("$schema"), str)
        dialect = validator_for(schema, default=Draft202012Validator) if named else Draft202012Validator
        self._validator = dialect(schema, registry=Registry())  # an empty registry: no $ref is ever fetched

    def accepts(self, value: Any) -> bool:
        return self._validator.is_valid(value)

    def check(self, args: dict[str, Any]) -> dict[str, Any]:
        """`args`, which it may alter, after coercions that lose nothing. Raises `InvalidArguments`."""
        try:
            errors = self._errors_after_coercion(args)
        except Exception as error:
            log.warning("A tool's schema cannot be evaluated; only its required list is checked: %s", describe(error))
            errors = []
        else:
            if not errors:
                return args
        required = self._schema.get("required")
        missing = [str(name) for name in required if str(name) not in args] if isinstance(required, list) else []
        others = [error for error in errors if list(error.schema_path) != ["required"]]
        problems = [problem for error in others for problem in _explain(error)]
        if missing:
            also = f". Also: {_listed(problems)}" if problems else ""
            raise InvalidArguments(f"Missing required arguments: {', '.join(missing)}{also}")
        if problems:
            raise invalid(problems)
        return args

    def _errors_after_coercion(self, args: dict[str, Any]) -> list[ValidationError]:
        # The errors say where to coerce, so valid arguments are never touched and references need no second walk.
        errors = list(self._validator.iter_errors(args))
        for _ in range(_COERCION_ROUNDS):
            found = list(_flatten(errors))
            readings = {_path(error): value for error in found for value in _other_reading(error)}
            nulls = {_path(error) for error in found if _is_null_property(error)}
            if not readings and not nulls:
                break
            for path, value in readings.items():
                _parent(args, path)[path[-1]] = value
            self._drop_optional(args, nulls)
            errors = list(self._validator.iter_errors(args))
        return errors

    def _drop_optional(self, args: dict[str, Any], nulls: set[Path]) -> None:
        for path in nulls:
            del _parent(args, path)[path[-1]]
        for error in list(_flatten(self._validator.iter_errors(args))) if nulls else ():
            if error.validator == "required":
                needed: Any = error.validator_value
                for path in nulls & {(*_path(error), name) for name in needed}:
                    _parent(args, path)[path[-1]] = None


def _flatten(errors: Iterable[ValidationError]) -> Iterator[ValidationError]:
    for error in errors:
        yield error
        yield from _flatten(error.context or ())


def _path(error: ValidationError) -> Path:
    return tuple(error.absolute_path)


def _parent(args: Any, path: Path) -> Any:
    for key in path[:-1]:
        args = args[key]
    return args


def _is_null_property(error: ValidationError) -> bool:
    """Not a null in a list or a free-form dict: dropping one of those would lose something."""
    steps = list(error.absolute_schema_path)
    last = _path(error)[-1:]
    return error.instance is None and any(("properties", *last) == pair for pair in pairwise(steps))


def _other_reading(error: ValidationError) -> Iterator[Any]:
    """The value that a string spells, if the schema wants its type and it reads back the same."""
    text: Any = error.instance
    wanted: Any = error.validator_value
    if error.validator != "type" or not isinstance(text, str) or not error.absolute_path:
        return
    if "propertyNames" in error.absolute_schema_path:  # the string is a key, not the value at this path
        return
    try:
        value = json.loads(text, parse_float=_exact_float, parse_constant=_exact_float)
    except (ValueError, ArithmeticError, RecursionError):
        return
    kinds = {_JSON_TYPES.get(type(value))} | ({"number"} if type(value) is int else set())
    if kinds & set([wanted] if isinstance(wanted, str) else wanted):
        yield value


def _exact_float(text: str) -> float:
    if not math.isfinite(number := float(text)) or Decimal(repr(number)) != Decimal(text):
        raise ValueError(text)
    return number


def _explain(error: ValidationError) -> Iterator[str]:
    where = ".".join(map(str, error.absolute_path))
    message = error.message
    if error.context:  # anyOf or oneOf: speak of the one branch that has the right type, if there is one
        wrong = {e.relative_schema_path[0]: e for e in error.context if e.validator == "type" and not e.relative_path}
        near = [each for each in error.context if each.relative_schema_path[0] not in wrong]
        if len({each.relative_schema_path[0] for each in near}) == 1:
            yield from (problem for each in near for problem in _explain(each))
            return
        if not near:
            message = (
                f"{error.instance!r} is not of type {' or '.join(repr(e.validator_value) for e in wrong.values())}"
            )
    yield f"{where}: {message}" if where else message
