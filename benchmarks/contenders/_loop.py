"""The floors' loop: no validation, retries, events or error handling."""

import json
from collections.abc import Callable
from typing import Any

from . import SYSTEM, Ask, Customer, Tool

SCHEMAS: dict[object, dict[str, Any]] = {int: {"type": "integer"}, str: {"type": "string"}, bool: {"type": "boolean"}}
SCHEMAS[list[int]] = {"type": "array", "items": SCHEMAS[int]}
SCHEMAS[Customer] = {"type": "object", "properties": {"name": SCHEMAS[str], "is_member": SCHEMAS[bool]}}
HEADERS = {"Authorization": "Bearer stub", "Content-Type": "application/json"}


def schema(tool: Tool) -> dict[str, Any]:
    summary, _, args = (tool.__doc__ or "").partition("Args:")
    docs = dict(line.strip().split(": ") for line in args.strip().splitlines())
    props = {name: {**SCHEMAS[tool.__annotations__[name]], "description": doc} for name, doc in docs.items()}
    params = {"type": "object", "properties": props, "required": list(props)}
    return {
        "type": "function",
        "function": {"name": tool.__name__, "description": summary.strip(), "parameters": params},
    }


def loop(post: Callable[[dict[str, Any]], Any], tools: list[Tool]) -> Ask:
    by_name, schemas = {t.__name__: t for t in tools}, [schema(t) for t in tools]

    def ask(prompt: str) -> str:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
        while True:
            reply = post({"model": "stub", "messages": messages, "tools": schemas})["choices"][0]["message"]
            messages.append(reply)
            if not reply.get("tool_calls"):
                return str(reply["content"])
            for call in reply["tool_calls"]:
                result = by_name[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})

    return ask
