"""Requests in the form of OpenAI's chat completions, as the many servers that speak them accept them."""

import re
from typing import Any

from ..._base.jsonable import to_jsonable
from ...models import LLMModel
from ..failures import SHORT_IDS
from ..opaque import CALL_FIELDS, REASONING_FIELDS, SEALED_FIELDS
from .encoder import Encoder
from .request import Json, arrays_in, blocks_of, text_in

# OpenAI refuses these options in a request without tools.
_ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")
# Mistral's models, whose chat template demands short call ids on any server.
_MISTRAL = re.compile(r"(?i)(mis|mix|codes|devs|magis|minis|pix)tral")
_OPAQUE = frozenset((*REASONING_FIELDS, *SEALED_FIELDS))
# Mistral refuses a user message straight after a tool's, so this goes between them.
_BRIDGE = {"role": "assistant", "content": "Noted."}


class ChatEncoder(Encoder):
    """The encoder for chat completions.

    A tool's message cannot hold images in this API, so they wait and go into a user message after the last result.
    """

    def __init__(self, model: LLMModel, origin: str, refuses: frozenset[str]) -> None:
        super().__init__(model, origin, refuses)
        self._short_ids = SHORT_IDS in refuses or bool(_MISTRAL.search(origin))
        self._images: list[Json] = []  # from the current batch's results; only a user message may hold them

    @staticmethod
    def convert_tool(tool: Json) -> Json:
        """llama.cpp reads `"items": {}` as "objects only". With a description, it too allows any value."""
        tool = dict(to_jsonable(tool))  # a copy, as the caller may own the original
        for array in arrays_in(tool.get("function", {}).get("parameters")):
            if array.get("items") == {}:
                array["items"] = {"description": "Any value."}
        return tool

    def _add(self, entry: Json, *, own: bool, failed: bool) -> None:
        if entry["role"] == "tool":
            self._messages.append(self._result(entry))
            return
        message = self._assistant(entry, own) if entry["role"] == "assistant" else self._user(entry)
        if message is None:
            return
        if message["role"] == "user" and self._images:  # some templates refuse two user messages in a row
            message["content"] = self._images + blocks_of(message["content"])
            self._images = []
        if message["role"] == "user" and self._messages and self._messages[-1]["role"] == "tool":
            self._messages.append(_BRIDGE)
        self._messages += [*self._image_messages(), message]
        self._images = []

    def _image_messages(self) -> list[Json]:
        """The messages that show the model the images from the latest tool results."""
        return [_BRIDGE, {"role": "user", "content": self._images}] if self._images else []

    def _user(self, entry: Json) -> Json:
        return entry | {"content": _plain_if_text(self._viewable_blocks(entry.get("content")))}

    def _result(self, entry: Json) -> Json:
        blocks = self._viewable_blocks(entry.get("content"))
        call_id, text = self._result_id(entry["tool_call_id"]), text_in(blocks)
        if images := [block for block in blocks if block.get("type") != "text"]:
            self._images += [{"type": "text", "text": f"From the result of the tool call {call_id}:"}, *images]
            text = f"{text}\n[The result's images follow in the next user message.]".lstrip()
        return entry | {"tool_call_id": call_id, "content": text or "(no output)"}

    def _assistant(self, entry: Json, own: bool) -> Json | None:
        """An assistant's entry as servers take it, or None if it has neither text nor calls."""
        content, calls = entry.get("content"), entry.get("tool_calls")
        if not isinstance(content, str | None):
            unwanted = ("image_url", "thinking", "redacted_thinking") if "thinking" in self.refuses else ("image_url",)
            content = _plain_if_text([part for part in blocks_of(content) if part.get("type") not in unwanted]) or None
            # It holds blocks of thinking, which Mistral wants back and others may refuse.
            if isinstance(content, list):
                self.sent.add("thinking")
        if not calls and not entry.get("function_call") and not (content and text_in(content).strip()):
            return None
        message = self._without_refused(entry, _OPAQUE) | {"content": content}
        message.pop("tool_calls", None)
        if calls:
            message.pop("function_call", None)
            self._wire_ids.clear()
            message["tool_calls"] = [self._call(call, own) for call in calls]
        return message

    def _call(self, call: Json, own: bool) -> Json:
        given = call.get("id") or ""
        # Ids that this server made itself are trusted until it refuses one.
        if self._short_ids and (not own or SHORT_IDS in self.refuses):
            acceptable = len(given) == 9 and given.isascii() and given.isalnum() and given not in self._used_ids
        else:  # OpenAI takes 40 characters at most
            acceptable = own or (0 < len(given) <= 40 and given not in self._wire_ids)
        function = call["function"] | {"arguments": self._arguments(call["function"].get("arguments"))[0]}
        fixed = {"id": self._call_id(given, acceptable=acceptable), "type": "function", "function": function}
        return self._without_refused(call, CALL_FIELDS) | fixed

    def _without_refused(self, fields: Json, optional: Any) -> Json:
        """`fields` without nulls and refused names. Those that are `optional` are noted in `sent`."""
        kept = {name: value for name, value in fields.items() if value is not None and name not in self.refuses}
        self.sent.update(kept.keys() & optional)
        return kept

    def request(self, system: Any, tools: list[Json], options: Json) -> Json:
        if not tools:
            options = {name: value for name, value in options.items() if name not in _ONLY_WITH_TOOLS}
        if options.pop("stream", False):
            options["stream"] = True
            if "stream_options" not in self.refuses and "stream_options" not in options:
                # Without this, OpenAI reports no usage for a stream.
                options["stream_options"] = {"include_usage": True}
                self.sent.add("stream_options")
        else:
            options.pop("stream_options", None)
        opening = [{"role": "system", "content": system}] if system else []
        request = options | {"messages": [*opening, *self._messages, *self._image_messages()]}
        return request | {"tools": tools} if tools else request


def _plain_if_text(blocks: list[Json]) -> str | list[Json]:
    """Several servers take only a string, unless there is more than text to send."""
    return text_in(blocks) if all(block.get("type") == "text" and len(block) == 2 for block in blocks) else blocks
