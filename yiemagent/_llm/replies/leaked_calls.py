"""Tool calls that a server without the right parser left in the text, in the notations of the common open models.

Each `_read_...` function takes the text and a position, and returns what it found and the position after it. A call
that is begun and cannot be read comes back with an error, so that the model is asked to make it again.
"""

import ast
import re
from collections.abc import Mapping
from typing import Any

from ..._base.jsonable import from_json, json_at, to_json
from ...models import ToolSpec
from .arguments import read_name
from .draft import DraftCall

# DeepSeek's mark inside its XML tags.
_DSML = "(?:｜｜DSML｜｜|｜DSML｜)?"
# What stands around a call or a list of calls. Models mix these up and leave some out, so any may pair with any.
_WRAPPERS = {
    "<tool_call>": "</tool_call>",  # Hermes, Qwen, GLM
    "<tool_calls>": "</tool_calls>",  # Hunyuan, Jamba
    "<longcat_tool_call>": "</longcat_tool_call>",
    "<|tool_call_start|>": "<|tool_call_end|>",  # LFM
    "<|python_start|>": "<|python_end|>",  # Llama 4
    "<|action_start|><|plugin|>": "<|action_end|>",  # InternLM
    "<function_call>": "</function_call>",
    "<function_calls>": "</function_calls>",
    "<minimax:tool_call>": "</minimax:tool_call>",
    "<seed:tool_call>": "</seed:tool_call>",
    "<TOOLCALL>": "</TOOLCALL>",  # Nemotron
    "[TOOL_CALLS]": "</s>",  # Mistral
    "[TOOL_REQUEST]": "[END_TOOL_REQUEST]",  # LM Studio
    "<|python_tag|>": "<|eom_id|>",  # Llama
    "<|tool_call|>": "<|/tool_call|>",  # Granite, Phi
    "<|tool_call>": "<tool_call|>",  # Gemma
    "<|channel|>commentary to=": "<|call|>",  # gpt-oss
    # The same, from a server that strips special tokens.
    "assistantcommentary to=": "<|call|>",
    "commentary to=": "<|call|>",
    "to=functions.": "<|call|>",
    "<|tool_calls_section_begin|>": "<|tool_calls_section_end|>",  # Kimi
    "<|tool_call_begin|>": "<|tool_call_end|>",
    "<｜tool▁calls▁begin｜>": "<｜tool▁calls▁end｜>",  # DeepSeek
    "<｜tool▁call▁begin｜>": "<｜tool▁call▁end｜>",
    "<｜DSML｜function_calls>": "</｜DSML｜function_calls>",
    "<｜DSML｜tool_calls>": "</｜DSML｜tool_calls>",
    "<｜｜DSML｜｜function_calls>": "</｜｜DSML｜｜function_calls>",
    "<｜｜DSML｜｜tool_calls>": "</｜｜DSML｜｜tool_calls>",
}
OPENERS = (*_WRAPPERS, "<function=", "<invoke name=", "<｜DSML｜invoke name=", "<｜｜DSML｜｜invoke name=")

# Parts of the patterns below.
_OPENER = "|".join(map(re.escape, _WRAPPERS))
_CLOSER = "|".join(map(re.escape, _WRAPPERS.values()))
_NAME = r"([\w.-]{1,128}+)"
_NAME_THEN_JSON = (
    rf"(?:function<｜tool▁sep｜>)?{_NAME}(?::\d+)?"
    r"(?:\s|\[ARGS\]|\[CALL_ID\]\w+|<\|\w+\|>|<｜tool▁sep｜>|```|json|code)*+(?=\{)"
)
_UNREADABLE = "the call is not complete, or not well formed"
_ANSWER_TOOL = "final_answer"  # on offer when the caller wants JSON back


def read_leaked(text: str, start: int, tools: Mapping[str, ToolSpec]) -> tuple[list[DraftCall], int]:
    """The calls written at `start`, where one of `OPENERS` stands, and where they end. None there: an empty list."""
    at = _skip(rf"(?:(?:{_OPENER})\s*){{1,2}}", text, start)
    if fenced := text.startswith("```", at):
        at = _skip(r"```\w*\s*", text, at)
    if head := re.compile(rf"<function={_NAME}>").match(text, at):
        # Qwen and Llama: <function=NAME>
        calls, end = _read_function(text, head.end(), read_name(head[1], tools), tools)
    elif head := re.compile(rf'<({_DSML})invoke name="{_NAME}">').match(text, at):
        # MiniMax and DeepSeek: <invoke name="NAME">
        pair, name = rf'<{head[1]}parameter name="([^"<>]*)"[^<>]*>', read_name(head[2], tools)
        calls, end = _read_pairs(text, head.end(), name, tools, pair, f"</{head[1]}parameter>", f"</{head[1]}invoke>")
    elif head := re.compile(rf"call:{_NAME}(?=\{{)").match(text, at):
        # Gemma: call:NAME{...}
        calls, end = _read_gemma(text, head.end(), head[1])
    elif head := re.compile(_NAME_THEN_JSON).match(text, at):
        # Mistral, Kimi, DeepSeek and gpt-oss: the name, some tokens, and then JSON
        calls, end = _read_named(text, head.end(), head[1])
        fenced = fenced or "```" in head[0]
    elif head := re.compile(rf"{_NAME}\s*(?=<arg_key>|</tool_call>)").match(text, at):
        # GLM: the name, and then keys and values in tags
        pair = r"<arg_key>([^<>]*)</arg_key>\s*<arg_value>"
        calls, end = _read_pairs(text, head.end(), head[1], tools, pair, "</arg_value>", "</tool_call>")
    elif re.compile(rf"\[?\s*{_NAME}\(").match(text, at):
        # LFM and Llama: [NAME(key="value"), ...]
        calls, end = _read_python(text, at)
    else:
        calls, end = _read_objects(text, at)
    if not calls:
        return [], end if end > at else start
    for call in calls:
        call.name = read_name(call.name, tools)
    end = _skip(r"\s*```", text, end) if fenced else end
    # The space before a next call goes too, or its indent would make it look like a block of code.
    return calls, _skip(rf"(?:\s*+(?:{_CLOSER}))*+(?:\s++(?=<{_DSML}invoke))?", text, end)


def may_be_bare(text: str, tools: Mapping[str, ToolSpec]) -> bool | None:
    """Whether a reply that begins with `text` may be a call with no opener. None if it is too early to say."""
    start = "".join(text[:200].split())
    heads = [f'{{"name":"{name}"' for name in tools]
    if start.startswith(tuple(heads)):
        return True
    return None if len(text) < 200 and any(head.startswith(start) for head in heads) else False


def read_bare(text: str, tools: Mapping[str, ToolSpec]) -> tuple[list[DraftCall], int]:
    """Calls with no opener, as Llama and Qwen write them. They must be the whole text, or end in a closing tag."""
    calls, at = [], 0
    while at < len(text):
        value, end = _read_json(text, at)
        if not isinstance(value, dict) or value.keys() not in ({"name", "arguments"}, {"name", "parameters"}):
            return [], 0
        calls.append(DraftCall(name=str(value["name"]), arguments=value.get("arguments", value.get("parameters"))))
        if (closed := _skip(rf"\s*(?:{_CLOSER})", text, end)) > end:
            return calls, closed
        at = _skip(r"[\s;]*", text, end)
    # A caller who asked for JSON may have asked for a plan of calls, which is an answer and must not run.
    return ([], 0) if _ANSWER_TOOL in tools and calls[0].name != _ANSWER_TOOL else (calls, at)


def _skip(pattern: str, text: str, at: int) -> int:
    """The position after `pattern` if it matches at `at`, or else `at`."""
    return match.end() if (match := re.compile(pattern).match(text, at)) else at


def _end_of_broken(text: str, at: int) -> int:
    """Where an unreadable call ends: after a closing tag, before the next call, or with the text."""
    closer = re.compile(f"{_CLOSER}|(?={_OPENER})").search(text, at)
    return closer.end() if closer else len(text)


def _read_json(text: str, at: int) -> tuple[Any, int]:
    try:
        return json_at(text, at, strict=False)
    except ValueError:
        return None, _end_of_broken(text, at)


def _read_named(text: str, at: int, name: str) -> tuple[list[DraftCall], int]:
    arguments, end = _read_json(text, at)
    return [DraftCall(name=name, arguments=arguments, error=_UNREADABLE if arguments is None else None)], end


def _read_gemma(text: str, at: int, name: str) -> tuple[list[DraftCall], int]:
    """JSON but for its bare keys, and a token of its own for the quotation mark."""
    end = _skip(r'(?s)(?:<\|"\|>.*?(?:<\|"\|>|\Z)|[^<])*+', text, at)
    parts = text[at:end].split('<|"|>')  # the odd ones are the insides of strings
    parts[1::2] = map(to_json, parts[1::2])
    parts[::2] = [re.sub(r"(?<=[{,])\s*+([\w-]++):", r'"\1":', part) for part in parts[::2]]
    return [DraftCall(name=name, arguments="".join(parts))], end


def _read_python(text: str, at: int) -> tuple[list[DraftCall], int]:
    """Calls as Python writes them, with literals for values. The text is only parsed, and never run."""
    closer = re.compile(f"{_CLOSER}|{_OPENER}").search(text, at)
    end = closer.start() if closer else len(text)
    try:
        tree = ast.parse(text[at:end].strip(), mode="eval").body
        return [_python_call(node) for node in (tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree])], end
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        name = text[at:end].partition("(")[0].lstrip("[").strip()
        return [DraftCall(name=name, error=_UNREADABLE)], end


def _python_call(node: ast.expr) -> DraftCall:
    if not isinstance(node, ast.Call):
        raise ValueError("not a call")
    name = ast.unparse(node.func)
    if node.args or any(keyword.arg is None for keyword in node.keywords):
        return DraftCall(name=name, error="each must be given with its parameter's name")
    arguments = {keyword.arg: ast.literal_eval(_JsonWords().visit(keyword.value)) for keyword in node.keywords}
    return DraftCall(name=name, arguments=arguments)


class _JsonWords(ast.NodeTransformer):
    """Reads JSON's `true`, `false` and `null`, which models mix into Python. Any other name raises `ValueError`."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(from_json(node.id))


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
    if not text.startswith("{", at := _skip(r"\s*", text, at)):
        return _read_pairs(text, at, name, tools, r"<parameter=([^<>]*)>", "</parameter>", "</function>")
    calls, end = _read_named(text, at, name)
    return calls, _skip(r"\s*</function>", text, end)


def _read_pairs(
    text: str, at: int, name: str, tools: Mapping[str, ToolSpec], key: str, value_end: str, call_end: str
) -> tuple[list[DraftCall], int]:
    """Arguments as XML elements. The pattern `key` opens one and captures its name, and `value_end` closes it."""
    schema = tools[name].input_schema if name in tools else {}
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    arguments = {}
    pattern = re.compile(rf"\s*{key}")
    while (pair := pattern.match(text, at)) and (end := text.find(value_end, pair.end())) >= 0:
        value = re.sub(r"\A\r?\n|\r?\n\Z", "", text[pair.end() : end])
        if re.search(key, value):  # a closing tag is missing, so the value ran into the next
            break
        arguments[pair[1].strip()] = _as_schema_type(value, _types_allowed(properties.get(pair[1].strip()), schema))
        at = end + len(value_end)
    if not text.startswith(call_end, at := _skip(r"\s*", text, at)):
        return [DraftCall(name=name, error=_UNREADABLE)], _end_of_broken(text, at)
    return [DraftCall(name=name, arguments=arguments)], at + len(call_end)


def _as_schema_type(value: str, types: set[str]) -> Any:
    """XML has no types, so the schema decides whether 2015 is a number."""
    if "null" in types and value.strip() in ("null", "None"):
        return None
    if "string" in types:
        return value
    try:
        return from_json({"True": "true", "False": "false"}.get(value.strip(), value), strict=False)
    except ValueError:
        return value


def _types_allowed(schema: Any, root: dict[str, Any], depth: int = 4) -> set[str]:
    """The JSON types that a parameter's schema allows, through unions and references into `root`."""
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
    return types.union(*(_types_allowed(part, root, depth - 1) for part in parts))
