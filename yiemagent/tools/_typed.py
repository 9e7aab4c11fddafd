"""Typed values from checked JSON, for a function's parameters and for `output_type`."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal, InvalidOperation
from typing import Any, get_args
from uuid import UUID

import cattrs

from ..errors import describe
from ._budget import current_budget
from ._schema import Field, SchemaWriter, fields_of, is_record, is_union
from ._validation import Validator, invalid

_SCALARS = (str, int, float, bool)


def _decimal(value: Any, _: type) -> Decimal:
    with suppress(InvalidOperation):
        if (number := Decimal(str(value))).is_finite():
            return number
    raise ValueError(f"{value!r} is not a decimal number")


def _record_hook(cls: type) -> Callable[[Any, Any], Any]:
    # cattrs could not resolve a string annotation that names a local class. `fields_of` did, when the tool was made.
    hints = {each.name: each.hint for each in fields_of(cls)}
    return lambda value, _: cls(**{name: _structure(part, hints[name]) for name, part in value.items()})


def _union_hook(union: Any) -> Callable[[Any, Any], Any]:
    """Build the first member of the union whose schema accepts the value, and whose own rules do too."""
    members = [(member, Validator(SchemaWriter(closed=True).for_type(member))) for member in get_args(union)]

    def structure(value: Any, _: Any) -> Any:
        fitting = [member for member, validator in members if validator.accepts(value)]
        if type(value) is not str and type(value) in fitting:  # 3 stays an int in `float | int`
            return value
        for member in fitting[:-1]:
            with suppress(ValueError):  # "soon" in `date | str`
                return _structure(value, member)
        return _structure(value, fitting[-1])

    return structure


_converter = cattrs.Converter(detailed_validation=False)
for _kind in (date, datetime, time):
    _converter.register_structure_hook(_kind, lambda value, cls: cls.fromisoformat(value))
_converter.register_structure_hook(UUID, lambda value, _: UUID(value))
_converter.register_structure_hook(Decimal, _decimal)
_converter.register_structure_hook_factory(is_record, _record_hook)
_converter.register_structure_hook_factory(is_union, _union_hook)


def _structure(value: Any, hint: Any) -> Any:
    current_budget.get().spend(1)  # a union may build the same value once for each of its members
    if hint in _SCALARS:
        return hint(value)  # the schema has passed it, so this only turns 3.0 into 3 or the reverse
    return None if value is None else _converter.structure(value, hint)


class TypedFields:
    """Named, typed values: their schema, and the way from JSON to them. Check and build inside `budget_for`."""

    def __init__(self, fields: tuple[Field, ...], local_names: dict[str, Any]) -> None:
        self._fields = {each.name: each for each in fields}
        self.schema = SchemaWriter(closed=False, local_names=local_names).for_fields(fields)
        self._validator = Validator(SchemaWriter(closed=True).for_fields(fields))

    def check(self, args: dict[str, Any]) -> dict[str, Any]:
        """As `Validator.check`, and also what only building can tell: that a date is one, or a class's own rules."""
        args = self._validator.check(args)
        self.build(args)
        return args

    def build(self, args: dict[str, Any]) -> dict[str, Any]:
        """The typed values. `args` must have passed `check`, because cattrs alone would turn "false" into True."""
        built, problems = {}, []
        for name, value in args.items():
            try:
                built[name] = _structure(value, self._fields[name].hint)
            except Exception as error:
                current_budget.get().spend(0)  # raises again if it was an abort or the limit, and not this value
                problems.append(f"{name}: {describe(error)}")
        if problems:
            raise invalid(problems)
        return built
