"""Tool calls that a server without the right parser left in the text, in the notations of the common open models."""

import re
from collections.abc import Mapping
from typing import Any

from ..models import ToolSpec
from .arguments import DECODER, read_name
from .draft import DraftCall

OPENERS = ("<tool_call>", "<function=", "[TOOL_CALLS]", "<|python_tag|>")

_SPACE = re.compile(r"\s*")
_CLOSER = re.compile(r"\s*(?:</tool_call>|<\|eom_id\|>)")
_NAME = r"([\w.-]{1,128})"
_UNREADABLE = "the call is not complete, or not well formed"


def read_leaked(text: str, start: int, tools: Mapping[str, ToolSpec]) -> tuple[list[DraftCall], int]:
    """The calls written at `start`, where one of `OPENERS` stands, and where they end. None there: an empty list."""
    opener = next(opener for opener in OPENERS if text.startswith(opener, start))
    at = start if opener == "<function=" else _skip_space(text, start + len(opener))
    if head := re.compile(rf"<function={_NAME}>").match(text, at):
        calls, end = _read_function(text, head.end(), read_name(head[1], tools), tools)
    elif head := re.compile(rf"{_NAME}\s*(?:\[ARGS\]\s*)?(?=\{{)").match(text, at):
        arguments, end = _read_json(text, head.end())
        calls = [DraftCall(name=head[1], arguments=arguments, error=_UNREADABLE if arguments is None else None)]
    elif head := re.compile(rf"{_NAME}\s*(?=<arg_key>|</tool_call>)").match(text, at):
        pair = r"\s*<arg_key>([^<>]*)</arg_key>\s*<arg_value>"
        call, end = _read_pairs(text, head.end(), head[1], tools, pair, "</arg_value>", "</tool_call>")
        calls = [call]
    else:
        calls, end = _read_objects(text, at)
    for call in calls:
        call.name = read_name(call.name, tools)
    closer = _CLOSER.match(text, end)
    return calls, closer.end() if closer else end


def _skip_space(text: str, at: int) -> int:
    return match.end() if (match := _SPACE.match(text, at)) else at


def _end_of_broken(text: str, at: int) -> int:
    closer = re.compile("</tool_call>|(?=<tool_call>)").search(text, at)
    return closer.end() if closer else len(text)


def _read_json(text: str, at: int) -> tuple[Any, int]:
    try:
        return DECODER.raw_decode(text, at)
    except (ValueError, RecursionError):
        return None, _end_of_broken(text, at)


def _read_objects(text: str, at: int) -> tuple[list[DraftCall], int]:
    """Hermes, Llama and Mistral: an object with a name and arguments, or a list of them."""
    if not text.startswith(("{", "["), at):
        return [], at
    value, end = _read_json(text, at)
    if value is None:
        named = re.compile(rf"""["']name["']\s*:\s*["']{_NAME}["']""").search(text, at, end)
        return ([DraftCall(name=named[1], error=_UNREADABLE)], end) if named else ([], end)
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            return [], end
        key = next((key for key in ("arguments", "parameters", "args", "input") if key in item), None)
        stray = key is None and item.keys() - {"name", "id", "type"}
        error = 'they must be an object under the key "arguments"' if stray else None
        calls.append(DraftCall(name=item["name"], arguments=item.get(key), error=error))
    return calls, end


def _read_function(text: str, at: int, name: str, tools: Mapping[str, ToolSpec]) -> tuple[list[DraftCall], int]:
    """Qwen's `<parameter=NAME>` elements, or Llama's JSON object, up to `</function>`."""
    if not text.startswith("{", _skip_space(text, at)):
        call, end = _read_pairs(text, at, name, tools, r"\s*<parameter=([^<>]*)>", "</parameter>", "</function>")
        return [call], end
    arguments, end = _read_json(text, _skip_space(text, at))
    if text.startswith("</function>", after := _skip_space(text, end)):
        end = after + len("</function>")
    return [DraftCall(name=name, arguments=arguments, error=_UNREADABLE if arguments is None else None)], end


def _read_pairs(
    text: str, at: int, name: str, tools: Mapping[str, ToolSpec], key: str, value_end: str, call_end: str
) -> tuple[DraftCall, int]:
    schema = tools[name].input_schema if name in tools else {}
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    arguments = {}
    pattern = re.compile(key)
    while (pair := pattern.match(text, at)) and (end := text.find(value_end, pair.end())) >= 0:
        value = re.sub(r"\A\r?\n|\r?\n\Z", "", text[pair.end() : end])
        if re.search(key.removeprefix(r"\s*"), value):  # a closing tag is missing, so the value ran into the next
            break
        arguments[pair[1].strip()] = _typed(value, _types(properties.get(pair[1].strip()), schema))
        at = end + len(value_end)
    if not text.startswith(call_end, at := _skip_space(text, at)):
        return DraftCall(name=name, error=_UNREADABLE), _end_of_broken(text, at)
    return DraftCall(name=name, arguments=arguments), at + len(call_end)


def _typed(value: str, types: set[str]) -> Any:
    """XML has no types, so the schema decides whether 2015 is a number."""
    if "null" in types and value.strip() in ("null", "None"):
        return None
    if "string" in types:
        return value
    try:
        return DECODER.decode({"True": "true", "False": "false"}.get(value.strip(), value))
    except (ValueError, RecursionError):
        return value


def _types(schema: Any, root: dict[str, Any], depth: int = 4) -> set[str]:
    if not isinstance(schema, dict) or not depth:
        return set()
    kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    types = {kind for kind in kinds if isinstance(kind, str)}
    values = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    if all(isinstance(value, str) for value in values):
        types.add("string")
    parts = [part for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for part in schema[key]]
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/"):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        parts.append(target)
    return types.union(*(_types(part, root, depth - 1) for part in parts))
