"""Typed values from checked JSON, for a function's parameters and for `output_type`."""

import inspect
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal, InvalidOperation
from functools import cache, partial
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin
from uuid import UUID

from .._base.fork import importing
from ..errors import describe
from ..run import RunContext
from ._schema import Field, SchemaWriter, callers_names, fields_of, is_record, is_union, resolve
from ._validation import Validator, invalid

if TYPE_CHECKING:
    import cattrs

_SCALARS = (str, int, float, bool)


def _decimal(value: Any, _: type) -> Decimal:
    try:
        if (number := Decimal(str(value))).is_finite():
            return number
    except InvalidOperation:
        pass
    raise ValueError(f"{value!r} is not a decimal number")


def _record_hook(cls: type) -> Callable[[Any, Any], Any]:
    # By `fields_of`, which could see the local names that the record's string annotations use.
    hints = {each.name: each.hint for each in fields_of(cls)}
    return lambda value, _: cls(**{name: _structure(part, hints[name]) for name, part in value.items()})


def _union_hook(union: Any) -> Callable[[Any, Any], Any]:
    members = [(member, Validator(SchemaWriter(closed=True).for_type(member))) for member in get_args(union)]

    def structure(value: Any, _: Any) -> Any:
        fitting = [member for member, validator in members if validator.accepts(value)]
        if type(value) is not str and type(value) in fitting:  # 3 stays an int in `float | int`
            return value
        for member in fitting[:-1]:
            try:
                return _structure(value, member)
            except ValueError:  # "soon" in `date | str`
                continue
        return _structure(value, fitting[-1])

    return structure


@cache
def _converter() -> "cattrs.Converter":
    with importing():
        import cattrs

    converter = cattrs.Converter(detailed_validation=False)
    for kind in (date, datetime, time):
        converter.register_structure_hook(kind, lambda value, cls: cls.fromisoformat(value))
    converter.register_structure_hook(UUID, lambda value, _: UUID(value))
    converter.register_structure_hook(Decimal, _decimal)
    converter.register_structure_hook_factory(is_record, _record_hook)
    converter.register_structure_hook_factory(is_union, _union_hook)
    return converter


def _structure(value: Any, hint: Any) -> Any:
    if hint in _SCALARS:
        return hint(value)  # the schema has passed it, so this only turns 3.0 into 3 or the reverse
    return None if value is None else _converter().structure(value, hint)


def _plain_types(hint: Any) -> tuple[type, ...]:
    """The types of a hint that is made of JSON's scalars alone, such as `str | None`. For another hint, none."""
    if get_origin(hint) is Annotated:
        hint = get_args(hint)[0]
    members = get_args(hint) if is_union(hint) else (hint,)
    return members if all(each in (*_SCALARS, NoneType) for each in members) else ()


class TypedFields:
    """Named, typed values: their schema, and the way from JSON to them."""

    def __init__(self, fields: tuple[Field, ...], local_names: dict[str, Any]) -> None:
        self._fields = {each.name: each for each in fields}
        self.schema = SchemaWriter(closed=False, local_names=local_names).for_fields(fields)
        self._required = {each.name for each in fields if each.required}
        self._plain = {each.name: _plain_types(each.hint) for each in fields}
        self._validator: Validator | None = None

    def _is_plain(self, args: dict[str, Any]) -> bool:
        """Whether each value is a scalar of exactly its field's type, so there is nothing to refuse, coerce or build.

        Most calls are so. A script whose calls all are never imports jsonschema or cattrs, and so starts sooner.
        """
        return self._required <= args.keys() and all(
            type(value) in self._plain.get(name, ()) for name, value in args.items()
        )

    def check(self, args: dict[str, Any]) -> dict[str, Any]:
        """As `Validator.check`, and also what only building can tell: that a date is one, or a class's own rules."""
        if self._is_plain(args):
            return args
        self._validator = self._validator or Validator(SchemaWriter(closed=True).for_fields(self._fields.values()))
        args = self._validator.check(args)
        self.build(args)
        return args

    def build(self, args: dict[str, Any]) -> dict[str, Any]:
        """cattrs alone would turn "false" into True, so `args` must have passed `check`."""
        if self._is_plain(args):
            return args
        built, problems = {}, []
        for name, value in args.items():
            try:
                built[name] = _structure(value, self._fields[name].hint)
            except Exception as error:
                problems.append(f"{name}: {describe(error)}")
        if problems:
            raise invalid(problems)
        return built


class TypedFunction(TypedFields):
    """A function as a tool's `execute`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._context_names: list[str] = []
        local_names = callers_names()
        super().__init__(tuple(self._read_parameters(local_names)), local_names)

    def _read_parameters(self, local_names: dict[str, Any]) -> list[Field]:
        fields = []
        preset = self.function.keywords if isinstance(self.function, partial) else {}
        for name, parameter in inspect.signature(self.function).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(
                    f"{name}: a model passes arguments by name, so a {parameter.kind.description} parameter cannot work"
                )
            if name in preset:  # the application fixed it, so the model must not override it
                continue
            if parameter.annotation is parameter.empty:
                hint: Any = RunContext if name == "run" else Any
            else:
                hint = resolve(parameter.annotation, _module_names(self.function), local_names)
            if _is_context(hint):
                self._context_names.append(name)
            else:
                fields.append(Field(name, hint, parameter.default is parameter.empty, parameter.default))
        return fields

    def __call__(self, args: dict[str, Any], run: RunContext | None = None) -> Any:
        contexts = {name: run or RunContext() for name in self._context_names}
        return self.function(**self.build(args), **contexts)


def _module_names(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    names: dict[str, Any] = getattr(function, "__globals__", None) or getattr(
        type(function).__call__, "__globals__", {}
    )
    return names


def _is_context(hint: Any) -> bool:
    if is_union(hint) or get_origin(hint) is Annotated:
        return any(map(_is_context, get_args(hint)))
    return (get_origin(hint) or hint) is RunContext
