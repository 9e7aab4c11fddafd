"""Python types as JSON Schema."""

import dataclasses
import enum
import sys
import typing
from collections import abc
from datetime import date, datetime, time
from decimal import Decimal
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin
from uuid import UUID
from weakref import WeakKeyDictionary

import attrs

from .._base.jsonable import to_jsonable

Schema = dict[str, Any]

_SCALARS: dict[Any, Schema] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    NoneType: {"type": "null"},
    date: {"type": "string", "format": "date"},
    datetime: {"type": "string", "format": "date-time"},
    time: {"type": "string", "format": "time"},
    UUID: {"type": "string", "format": "uuid"},
    Decimal: {"anyOf": [{"type": "number"}, {"type": "string"}]},
    Any: {},
}
_ARRAYS = {list, set, frozenset, tuple, abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet}
_OBJECTS = {dict, abc.Mapping, abc.MutableMapping}
_SUPPORTED = (
    "use str, int, float, bool, a date, UUID, Decimal, Literal, an enum, an attrs class, a dataclass, a TypedDict, "
    "or a list, dict or union of those"
)


@attrs.frozen
class Field:
    """A parameter of a function, or a field of a record."""

    name: str
    hint: Any
    required: bool
    default: Any = None


_fields: WeakKeyDictionary[type, tuple[Field, ...]] = WeakKeyDictionary()


def is_record(hint: Any) -> bool:
    return isinstance(hint, type) and (attrs.has(hint) or dataclasses.is_dataclass(hint) or _is_typed_dict(hint))


def _is_typed_dict(cls: type) -> bool:
    return issubclass(cls, dict) and hasattr(cls, "__required_keys__")  # typing_extensions has its own kind


def is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, UnionType)


def callers_names() -> dict[str, Any]:
    """The local names of the code that called the library, to which string annotations may refer."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "yiemagent":
        frame = frame.f_back
    return {} if frame is None or frame.f_locals is frame.f_globals else dict(frame.f_locals)


def resolve(hint: Any, module_names: dict[str, Any], local_names: dict[str, Any]) -> Any:
    """Evaluate a string annotation, at any depth."""
    if type(hint) is type:
        return hint
    types = {name: each for name, each in local_names.items() if name not in module_names or isinstance(each, type)}
    try:
        holder = SimpleNamespace(__annotations__={"it": hint})
        return typing.get_type_hints(holder, module_names, types, include_extras=True)["it"]
    except (NameError, AttributeError, SyntaxError) as error:
        raise TypeError(f"the annotation {hint!r} cannot be resolved ({error}); import it at run time") from error


def fields_of(cls: type, local_names: dict[str, Any] | None = None) -> tuple[Field, ...]:
    if cls not in _fields:
        _fields[cls] = tuple(_read_fields(cls, {**(local_names or {}), cls.__name__: cls}))
    return _fields[cls]


def _read_fields(cls: Any, local_names: dict[str, Any]) -> abc.Iterator[Field]:
    def hint_of(name: str, hint: Any) -> Any:
        owner = next((base for base in cls.__mro__ if name in getattr(base, "__annotations__", ())), cls)
        module = sys.modules.get(getattr(hint, "__forward_module__", None) or owner.__module__)
        nested = {key: each for key, each in vars(owner).items() if isinstance(each, type)}
        return resolve(hint, vars(module) if module else {}, local_names | nested)

    if attrs.has(cls):
        for attribute in attrs.fields(cls):
            if attribute.init:
                hint = hint_of(attribute.name, Any if attribute.type is None else attribute.type)
                yield Field(attribute.alias, hint, attribute.default is attrs.NOTHING, attribute.default)
    elif dataclasses.is_dataclass(cls):
        for each in dataclasses.fields(cls):
            if each.init:
                required = each.default is dataclasses.MISSING and each.default_factory is dataclasses.MISSING
                yield Field(each.name, hint_of(each.name, each.type), required, each.default)
    else:
        for name, written in cls.__annotations__.items():
            hint = hint_of(name, written)
            if get_origin(hint) in (Required, NotRequired):  # as strings, `__required_keys__` does not see these
                yield Field(name, get_args(hint)[0], get_origin(hint) is Required)
            else:
                yield Field(name, hint, name in cls.__required_keys__)


class SchemaWriter:
    """The writer of one schema.

    Arguments are checked against a `closed` schema, which refuses unknown keys. A model is shown one that is not
    closed, because more servers accept that.
    """

    def __init__(self, *, closed: bool, local_names: dict[str, Any] | None = None) -> None:
        self._closed = closed
        self._local_names = local_names
        self._enclosing_records: list[type] = []
        self._recursive: dict[type, str] = {}
        self._definitions: dict[str, Schema] = {}

    def for_fields(self, fields: abc.Iterable[Field]) -> Schema:
        return self._with_definitions(self._object(fields))

    def for_type(self, hint: Any) -> Schema:
        return self._with_definitions(self._schema(hint))

    def _with_definitions(self, schema: Schema) -> Schema:
        return schema | {"$defs": self._definitions} if self._definitions else schema

    def _object(self, fields: abc.Iterable[Field]) -> Schema:
        properties, required = {}, []
        for each in fields:
            try:
                properties[each.name] = self._schema(each.hint)
            except TypeError as error:
                raise TypeError(f"{each.name}: {error}") from None
            if each.required:
                required.append(each.name)
            elif isinstance(each.default, str | int | float | enum.Enum) and each.default is not attrs.NOTHING:
                default = to_jsonable(each.default)
                if not isinstance(default, float) or abs(default) < float("inf"):
                    properties[each.name] = properties[each.name] | {"default": default}
        schema: Schema = {"type": "object", "properties": properties}
        closing = {"additionalProperties": False} if self._closed else {}
        return schema | ({"required": required} if required else {}) | closing

    def _schema(self, hint: Any) -> Schema:
        hint = NoneType if hint is None else hint
        origin, parts = get_origin(hint) or hint, get_args(hint)
        if origin is Annotated:
            texts = [part for part in parts[1:] if isinstance(part, str)]
            return self._schema(parts[0]) | ({"description": " ".join(texts)} if texts else {})
        if origin is Literal:
            return _choices(parts)
        if is_union(hint):
            return {"anyOf": [self._schema(part) for part in parts]}
        if isinstance(hint, typing.NewType):
            return self._schema(hint.__supertype__)
        if type(hint).__name__ == "TypeAliasType":
            return self._schema(hint.__value__)
        if isinstance(origin, type):
            if origin in _SCALARS:
                return _SCALARS[origin]
            if origin in _ARRAYS:
                return self._array(origin, parts)
            if origin in _OBJECTS:
                return self._mapping(parts)
            if issubclass(origin, enum.Enum):
                return _choices(tuple(origin))
            if is_record(hint):
                return self._record(hint)
        raise TypeError(f"the type {getattr(hint, '__name__', hint)} is not supported; {_SUPPORTED}")

    def _array(self, origin: type, parts: tuple[Any, ...]) -> Schema:
        if origin is not tuple or not parts or parts[-1] is ...:
            return {"type": "array", "items": self._schema(parts[0] if parts else Any)}
        each = [self._schema(part) for part in parts]
        items = {"items": each[0]} if each.count(each[0]) == len(each) else {"prefixItems": each, "items": {}}
        return {"type": "array", **items, "minItems": len(each), "maxItems": len(each)}

    def _mapping(self, parts: tuple[Any, ...]) -> Schema:
        keys, values = (self._schema(part) for part in parts or (str, Any))
        if keys.get("type") == "integer" and "enum" not in keys:
            keys = {"pattern": "^(0|-?[1-9][0-9]*)$"}
        elif keys.get("type", "string") != "string" or "anyOf" in keys:
            raise TypeError("a dict's keys must be strings or integers, as JSON has no others")
        names = {"propertyNames": keys} if keys.keys() & {"enum", "pattern"} else {}
        return {"type": "object", "additionalProperties": values or True, **names}

    def _record(self, cls: type) -> Schema:
        if cls in self._enclosing_records:
            self._recursive.setdefault(cls, f"{cls.__name__}{len(self._recursive) or ''}")
            return {"$ref": f"#/$defs/{self._recursive[cls]}"}
        self._enclosing_records.append(cls)
        schema = self._object(fields_of(cls, self._local_names))
        self._enclosing_records.pop()
        if cls in self._recursive:
            self._definitions[self._recursive[cls]] = schema
        return schema


def _choices(values: tuple[Any, ...]) -> Schema:
    plain = [value.value if isinstance(value, enum.Enum) else value for value in values]
    kinds = {type(value) for value in plain}
    if not plain or not kinds <= {str, int, float, bool, NoneType}:
        raise TypeError("a Literal or an enum needs values, and they must be strings, numbers or booleans")
    return (_SCALARS[kinds.pop()] if len(kinds) == 1 else {}) | {"enum": plain}
