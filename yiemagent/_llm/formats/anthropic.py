"""Requests in the form of Anthropic's Messages API."""

import re
from typing import Any

from .encoder import Encoder
from .request import Json, blocks_of

_DEFAULT_MAX_TOKENS = 8192
_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")


class AnthropicEncoder(Encoder):
    """The encoder for the Messages API.

    Neighbours of one role become one message, which puts a batch's results together and ahead of any prompt. The API
    refuses blank text and empty content, so the first is dropped and the second gets a placeholder.
    """

    @staticmethod
    def convert_tool(tool: Json) -> Json:
        if "function" not in tool:  # already in Anthropic's form
            return tool
        function = tool["function"]
        described = {"description": function["description"]} if function.get("description") else {}
        schema = function.get("parameters") or {"type": "object", "properties": {}}
        cached = {"cache_control": tool["cache_control"]} if "cache_control" in tool else {}
        return {"name": function["name"], **described, "input_schema": schema, **cached}

    def _system_from(self, blocks: list[Json]) -> Any:
        # A mark for the prompt cache can stand only on a block.
        return blocks if any("cache_control" in block for block in blocks) else super()._system_from(blocks)

    def _add(self, entry: Json, *, own: bool, failed: bool) -> None:
        role = "assistant" if entry["role"] == "assistant" else "user"
        if role == "assistant":
            blocks = self._assistant(entry)
        elif entry["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": self._result_id(entry["tool_call_id"])}
            blocks = [result | {"content": self._blocks(entry, "(no output)")} | ({"is_error": True} if failed else {})]
        else:
            blocks = self._blocks(entry, "(empty message)")
        if not blocks:
            return
        if not self._messages and role == "assistant":  # the API wants a user to speak first
            self._add({"role": "user", "content": "(start of the conversation)"}, own=False, failed=False)
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        self._messages[-1]["content"] += blocks

    def _blocks(self, entry: Json, if_empty: str) -> list[Json]:
        blocks = [_image(block) for block in self._viewable_blocks(entry.get("content")) if not _is_blank(block)]
        return blocks or [{"type": "text", "text": if_empty}]

    def _assistant(self, entry: Json) -> list[Json]:
        blocks = [part for part in blocks_of(entry.get("content")) if not _is_blank(part) and "image_url" not in part]
        self._wire_ids.clear()
        for call in entry.get("tool_calls") or ():
            given, function = call.get("id") or "", call["function"]
            # Ids must differ across the whole conversation here.
            call_id = self._call_id(given, acceptable=bool(_VALID_ID.fullmatch(given)) and given not in self._used_ids)
            arguments = self._arguments(function.get("arguments"))[1]
            blocks.append({"type": "tool_use", "id": call_id, "name": function["name"], "input": arguments})
        return blocks

    def request(self, system: Any, tools: list[Json], options: Json) -> Json:
        request = self._translate(options, has_tools=bool(tools))
        if system:
            request.setdefault("system", system)
        request["messages"] = self._messages
        return request | {"tools": tools} if tools else request

    def _translate(self, options: Json, *, has_tools: bool) -> Json:
        """Take OpenAI's spellings too, so that one run's options suit every member of a `Fallback`."""
        options.pop("stream_options", None)
        if not options.get("stream"):
            options.pop("stream", None)
        if (stop := options.pop("stop", None)) is not None:
            options.setdefault("stop_sequences", [stop] if isinstance(stop, str) else stop)
        budget = options["thinking"].get("budget_tokens", 0) if isinstance(options.get("thinking"), dict) else 0
        limit = options.pop("max_completion_tokens", None) or self.model.max_tokens or _DEFAULT_MAX_TOKENS + budget
        options.setdefault("max_tokens", limit)
        choice = _tool_choice(options.pop("tool_choice", None))
        if options.pop("parallel_tool_calls", True) is False and choice != {"type": "none"}:
            choice = (choice or {"type": "auto"}) | {"disable_parallel_tool_use": True}
        return options | {"tool_choice": choice} if choice and has_tools else options


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, str):
        return {"type": "any" if choice == "required" else choice}
    if isinstance(choice, dict) and choice.get("type") == "function":
        return {"type": "tool", "name": choice["function"]["name"]}
    return choice


def _is_blank(block: Json) -> bool:
    return block.get("type") == "text" and not block["text"].strip()


def _image(block: Json) -> Json:
    """An image block in Anthropic's form, and any other block as it is."""
    if block.get("type") != "image_url":
        return block
    url = block["image_url"] if isinstance(block["image_url"], str) else block["image_url"]["url"]
    if not url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    head, _, data = url.partition(",")
    kind = head.removeprefix("data:").partition(";")[0].lower().replace("image/jpg", "image/jpeg")
    return {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}
