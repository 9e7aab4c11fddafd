"""The request that a plain `llm_call` gets: OpenAI's chat format, with content as blocks.

The encoders of the built-in clients start from this form too. An "entry" is one item of its list of messages.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..._base.jsonable import from_json, to_json
from ...messages import AgentToolCall, AssistantMessage, ImageContent, Message, TextContent, ToolResultMessage, calls_of
from ...models import ToolSpec, derived

Json = dict[str, Any]

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
# The keywords of JSON Schema that hold one schema, a list of schemas, or schemas by name.
_ONE_SCHEMA = ("items", "additionalProperties", "contains", "propertyNames", "unevaluatedProperties")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


def format_request(
    system_prompt: str, messages: Iterable[Message], tools: Mapping[str, ToolSpec] | Iterable[ToolSpec]
) -> Json:
    """The request for one turn, made of fresh objects. It has no opaque fields: see `with_opaque`."""
    formatted = [{"role": "system", "content": [_text_block(system_prompt)]}] if system_prompt else []
    formatted += [entry for message in messages if (entry := format_message(message))]
    request: Json = {"messages": formatted}
    specs = tools.values() if isinstance(tools, Mapping) else tools
    if offered := [format_tool(tool) for tool in specs]:
        request["tools"] = offered
    return request


def format_message(message: Message) -> Json | None:
    """A message as an entry. None for an assistant message that says nothing, which some servers refuse."""
    if isinstance(message, ToolResultMessage):
        blocks = _blocks(message)
        if message.decision is not None and (edited := message.decision.arguments) is not None:
            blocks.insert(
                0, {"type": "text", "text": f"[A person changed this call's arguments to: {to_json(edited)}]"}
            )
        return {"role": "tool", "tool_call_id": message.tool_call_id, "content": blocks}
    if calls := calls_of(message):
        tool_calls = [format_call(call) for call in calls]
        return {"role": "assistant", "content": message.text or None, "tool_calls": tool_calls}
    blocks = _blocks(message)
    if isinstance(message, AssistantMessage) and not any(block.get("text", "image").strip() for block in blocks):
        return None
    return {"role": message.role, "content": blocks}


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _blocks(message: Message) -> list[Json]:
    blocks = []
    for block in message.content:
        if isinstance(block, TextContent):
            blocks.append(_text_block(block.text))
        elif isinstance(block, ImageContent):
            url = block.url or f"data:{block.mime_type};base64,{block.data}"
            blocks.append({"type": "image_url", "image_url": {"url": url}})
    return blocks


def format_call(call: AgentToolCall) -> Json:
    # A name that the model made up stays in history, where it must not get every later request refused.
    name = _NOT_IN_A_NAME.sub("_", call.name)[:64] or "unknown"
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": to_json(call.arguments)}}


def format_tool(tool: ToolSpec) -> Json:
    """A fresh copy of the tool's definition. The tool keeps it as text, which no caller can change."""
    return dict(from_json(derived(tool, _tool_json)))


def _tool_json(tool: ToolSpec) -> str:
    schema = tool.input_schema  # a fresh copy
    schema.setdefault("type", "object")
    # At the top only: further down, empty `properties` make llama.cpp's grammar allow nothing but `{}`.
    schema.setdefault("properties", {})
    for array in arrays_in(schema):
        array.setdefault("items", {})  # OpenAI refuses an array without it
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return to_json({"type": "function", "function": function})


def arrays_in(root: Any) -> Iterator[Json]:
    """The parts of a schema that describe an array, and not those that only look so, such as a default value."""
    pending: list[Any] = [root]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        if "array" in kinds:
            yield schema
        for keyword, value in schema.items():
            if isinstance(value, list) and keyword in _SCHEMA_LISTS:
                pending += value
            elif isinstance(value, dict) and keyword in _SCHEMA_MAPS:
                pending += value.values()
            elif keyword in _ONE_SCHEMA:
                pending.append(value)


def blocks_of(content: Any) -> list[Any]:
    """A formatted message's content as a list, whichever way it was written."""
    if isinstance(content, str):
        return [_text_block(content)] if content else []
    return [_text_block(part) if isinstance(part, str) else part for part in content or ()]


def text_in(content: Any) -> str:
    """The text of an entry's content, without its images."""
    if isinstance(content, str):
        return content
    return "\n".join([block["text"] for block in blocks_of(content) if block.get("type") == "text"])


def well_formed(text: str) -> str:
    """`text` with split surrogate pairs joined and lone surrogates replaced, so that UTF-8 can hold it."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
