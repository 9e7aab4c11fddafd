"""Reshapes JSON schemas for servers that take only some of the standard.

What is sent may allow more than the schema did. That is safe, as arguments and answers are checked against the whole.
"""

from collections.abc import Iterator
from typing import Any

from ..._base.jsonable import to_json, to_jsonable

Json = dict[str, Any]

# The keywords that hold one schema, a list of schemas, or schemas by name.
_ONE_SCHEMA = ("items", "additionalProperties", "contains", "propertyNames", "unevaluatedProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
# OpenAI and Anthropic refuse these at the top of a tool's schema.
_NOT_AT_THE_TOP = frozenset(("anyOf", "oneOf", "allOf", "not", "enum", "const", "$ref"))
_BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "pattern", "format"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
)
_TYPES = ("object", "array", "string", "number", "integer", "boolean")
_MAX_REFERENCES = 200  # followed in one schema, which a few nested ones could otherwise blow up
_MAX_DEPTH = 10


def schemas_in(root: Any) -> Iterator[Json]:
    """A schema and those inside it, and not what only looks like one, such as a default value."""
    pending: list[Any] = [root]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        yield schema
        for keyword, value in schema.items():
            if isinstance(value, list) and keyword in _SCHEMA_LISTS:
                pending += value
            elif isinstance(value, dict) and keyword in _SCHEMA_MAPS:
                pending += value.values()
            elif keyword in _ONE_SCHEMA:
                pending.append(value)


def _types_of(schema: Json) -> list[Any]:
    return _list(schema.get("type")) or [schema.get("type")]


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def arrays_in(root: Any) -> Iterator[Json]:
    return (schema for schema in schemas_in(root) if "array" in _types_of(schema))


class _References:
    """Follows a bounded number of one schema's local references."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._left = _MAX_REFERENCES

    def resolved(self, schema: Any) -> Json:
        own = dict(_dict(schema))
        reference = own.pop("$ref", None)
        if not isinstance(reference, str) or not reference.startswith("#") or self._left <= 0:
            return own
        self._left -= 1
        target = self._root
        for step in reference.split("/")[1:]:
            target = _dict(target.get(step.replace("~1", "/").replace("~0", "~")))
        return self.resolved(target) | own


def with_plain_top(schema: Json) -> Json:
    """`schema` as one object that has the properties of all its alternatives."""
    if _NOT_AT_THE_TOP.isdisjoint(schema) and schema.get("type") == "object":
        return schema
    return _merged(schema, _References(schema), _MAX_DEPTH)


def _merged(given: Any, references: _References, depth: int) -> Json:
    schema = references.resolved(given)
    merged = {keyword: value for keyword, value in schema.items() if keyword not in _NOT_AT_THE_TOP}
    forms = {name: [each] for name, each in _dict(schema.get("properties")).items()}
    own, required = set(forms), list(_list(schema.get("required")))
    for keyword in ("allOf", "anyOf", "oneOf") if depth else ():
        parts = [_merged(part, references, depth - 1) for part in _list(schema.get(keyword))]
        for part in parts:
            for name, each in part["properties"].items():
                if name not in own and each not in forms.setdefault(name, []):
                    forms[name].append(each)
        demands = [_list(part.get("required")) for part in parts]
        holds = any if keyword == "allOf" else all
        required += [name for names in demands for name in names if holds(name in each for each in demands)]
        if keyword != "allOf" and any(demands):
            choices = " or ".join(map(to_json, demands))
            merged["description"] = f"{merged.get('description', '')} Give {choices}.".lstrip()
    properties = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}
    merged |= {"type": "object", "properties": properties}
    return merged | {"required": list(dict.fromkeys(map(str, required)))} if required else merged


def simplified(schema: Json) -> Json:
    """`schema` in the few keywords that every server takes. Bounds and patterns go."""
    return {"properties": {}} | _simplified(with_plain_top(schema), _References(schema), _MAX_DEPTH)


def _simplified(given: Any, references: _References, depth: int) -> Json:
    schema = references.resolved(given)
    # Of several alternatives, the model is shown the first.
    parts = [part for keyword in ("allOf", "anyOf", "oneOf") for part in _list(schema.get(keyword))]
    schema = next((references.resolved(part) for part in parts if _dict(part).get("type") != "null"), {}) | schema
    implied = "object" if "properties" in schema else "array" if "items" in schema else "string"
    simple: Json = {"type": next((kind for kind in _types_of(schema) if kind in _TYPES), implied)}
    if isinstance(schema.get("description"), str):
        simple["description"] = schema["description"]
    values = [schema["const"]] if "const" in schema else _list(schema.get("enum"))
    if values and all(isinstance(value, str) for value in values):
        simple["enum"] = values
    if simple["type"] == "array":
        simple["items"] = _simplified(schema.get("items") if depth > 0 else {}, references, depth - 1)
    if simple["type"] == "object" and depth > 0 and (properties := _dict(schema.get("properties"))):
        simple["properties"] = {name: _simplified(each, references, depth - 1) for name, each in properties.items()}
        simple["required"] = [name for name in properties if name in _list(schema.get("required"))]
    return simple


def for_native_output(given: Json) -> tuple[Json, bool]:
    """A schema as the providers' own output options want it, and whether OpenAI can hold a model to it strictly."""
    root = to_jsonable(given)
    strict = True
    for schema in schemas_in(root):
        if "oneOf" in schema:
            schema["anyOf"] = schema.pop("oneOf")
        if bounds := {keyword: schema.pop(keyword) for keyword in _BOUNDS if keyword in schema}:
            schema["description"] = f"{schema.get('description', '')} {to_json(bounds)}".lstrip()
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        if "object" in _types_of(schema):
            all_required = set(_dict(schema.get("properties"))) <= set(_list(schema.get("required")))
            strict = strict and all_required and schema.get("additionalProperties") is False
        is_typed = not {"type", "anyOf", "$ref", "enum", "const"}.isdisjoint(schema)
        strict = strict and is_typed and {"allOf", "prefixItems", "default"}.isdisjoint(schema)
    return root, strict
