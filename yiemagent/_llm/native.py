"""Asks for a run's `output_type` through the provider's own schema option, in place of the answer's tool."""

from typing import Any

from attrs import evolve

from .._base.jsonable import to_json
from ..messages import UserMessage
from .attempt import AnswerTool, Attempt
from .formats.request import Json, blocks_of

_REMINDER = "Answer with the JSON alone."


def without_answer_tool(attempt: Attempt, answer: AnswerTool) -> tuple[Attempt, Json] | None:
    """A copy of the attempt that asks for JSON and offers no tool for it, and the schema. None if it offers none."""
    if answer.name not in attempt.tools:
        return None
    schema = attempt.tools[answer.name].input_schema
    # Local servers hold the model to the schema, and do not show it.
    instruction = f"Give your final answer as JSON that fits this schema, with no other text: {to_json(schema)}"

    def reworded(text: str) -> str:
        return text.replace(answer.instruction, instruction).replace(answer.reminder, _REMINDER)

    request = attempt.request
    if request is not None:
        tools = [tool for tool in request.get("tools", ()) if tool.get("function", tool).get("name") != answer.name]
        if len(tools) == len(request.get("tools", ())):
            return None
        entries = list(request["messages"])
        for at, entry in enumerate(entries):
            if entry["role"] in ("system", "developer") or (answer.after_prose and entry["role"] == "user"):
                parts: list[Any] = blocks_of(entry["content"])
                parts = [part | {"text": reworded(part["text"])} if "text" in part else part for part in parts]
                entries[at] = entry | {"content": parts}
        request = request | {"tools": tools, "messages": entries}
    messages = tuple(
        evolve(message, content=reworded(message.text))
        if answer.after_prose and isinstance(message, UserMessage) and message.text.endswith(answer.reminder)
        else message
        for message in attempt.messages
    )
    offered = {name: tool for name, tool in attempt.tools.items() if name != answer.name}
    prompt = reworded(attempt.system_prompt)
    return evolve(attempt, system_prompt=prompt, messages=messages, tools=offered, request=request), schema
