"""Anthropic's Messages API: the encoder of its requests, and then the readers of its replies."""

import re
from contextlib import suppress
from typing import Any

from attrs import define, field

from ..._base.jsonable import from_json, to_json, to_jsonable
from ..failures import BadReply
from ..replies.draft import PAUSED, Choice, Draft, as_dict, as_list, as_text, join_surrogates
from .chat_reply import read_block, read_finish
from .encoder import Encoder, Facts
from .options import respell_limit, set_inside, take_tool_choice
from .parts import is_text_file, split_data_url, text_of_file, url_of
from .request import Json, blocks_of
from .wire import Wire

_THINKING = ("thinking", "redacted_thinking")
# The blocks that a message's own fields can rebuild, in the order in which they do.
_PLAIN_BLOCKS = re.compile(r"(thinking |redacted_thinking )*(text )?(tool_use )*")
_PLAIN_FIELDS = frozenset(("type", "thinking", "signature", "data", "text", "id", "name", "input"))
# OpenAI's least efforts, which have no name here.
_EFFORTS = {"none": "low", "minimal": "low"}
_BLOCK_SIZE = 64  # so that a stream of endless empty blocks also meets the size cap
_DEFAULT_MAX_TOKENS = 8192
_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")


class AnthropicEncoder(Encoder):
    """The encoder for the Messages API.

    Neighbours of one role become one message, which puts a batch's results together and ahead of any prompt. The API
    refuses blank text and empty content, so the first is dropped and the second gets a placeholder.
    """

    @staticmethod
    def _function_tool(tool: Json) -> Json:
        function = tool["function"]
        described = {"description": function["description"]} if function.get("description") else {}
        cached = {"cache_control": tool["cache_control"]} if "cache_control" in tool else {}
        return {"name": function["name"], **described, "input_schema": function["parameters"], **cached}

    def _takes_file(self, part: Json) -> bool:
        return not url_of(part).startswith("data:") or split_data_url(url_of(part)[:200])[0] == "application/pdf"

    def _add(self, entry: Json, facts: Facts) -> None:
        role = "assistant" if entry["role"] == "assistant" else "user"
        if role == "assistant":
            blocks = self._assistant(entry, facts)
        elif entry["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": self._result_id(entry["tool_call_id"])}
            blocks = [
                result | {"content": self._blocks(entry, "(no output)")} | ({"is_error": True} if facts.failed else {})
            ]
        else:
            blocks = self._blocks(entry, "(empty message)")
        if not blocks:
            return
        if not self._messages and role == "assistant":  # the API wants a user to speak first
            self._add({"role": "user", "content": "(start of the conversation)"}, Facts())
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        self._messages[-1]["content"] += blocks

    def _blocks(self, entry: Json, if_empty: str) -> list[Json]:
        blocks = [_media(block) for block in blocks_of(entry.get("content")) if not _is_blank(block)]
        return blocks or [{"type": "text", "text": if_empty}]

    def _assistant(self, entry: Json, facts: Facts) -> list[Json]:
        calls = self._calls(entry)
        if facts.blocks is None:
            said = [part for part in blocks_of(entry.get("content")) if not _is_blank(part) and "image_url" not in part]
            is_silent = not calls and all(part.get("type") in _THINKING for part in said)
            return [] if is_silent else said + calls
        # Each call stays in its place, under the id and with the arguments that its result answers.
        ours = iter(calls)
        blocks = [block | next(ours, {}) if block.get("type") == "tool_use" else block for block in facts.blocks]
        return [block for block in blocks if not _is_blank(block) and (facts.signed or block["type"] not in _THINKING)]

    def _calls(self, entry: Json) -> list[Json]:
        blocks = []
        self._wire_ids.clear()
        for call in entry.get("tool_calls") or ():
            given, function = call.get("id") or "", call["function"]
            # Ids must differ across the whole conversation here.
            call_id = self._call_id(given, acceptable=bool(_VALID_ID.fullmatch(given)) and given not in self._used_ids)
            arguments = self._arguments(function.get("arguments"))[1]
            blocks.append({"type": "tool_use", "id": call_id, "name": function["name"], "input": arguments})
        return blocks

    def ask_for_schema(self, options: Json, schema: Json, *, strict: bool) -> None:
        set_inside(options, "output_config", format={"type": "json_schema", "schema": schema})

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
        respell_limit(options, "max_tokens")
        options.setdefault("max_tokens", self.model.max_tokens or _DEFAULT_MAX_TOKENS + budget)
        effort = options.pop("reasoning_effort", None)
        if effort and not self.mends.leaves_out("effort"):
            set_inside(options, "output_config", effort=_EFFORTS.get(effort, effort))
        choice = _tool_choice(take_tool_choice(options))
        if options.pop("parallel_tool_calls", True) is False and choice != {"type": "none"}:
            choice = (choice or {"type": "auto"}) | {"disable_parallel_tool_use": True}
        return options | {"tool_choice": choice} if choice and has_tools else options


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, str):
        return {"type": "any" if choice == "required" else choice}
    if isinstance(choice, dict) and choice.get("type") == "function":
        return {"type": "tool", "name": choice["name"]}
    return choice


def _is_blank(block: Json) -> bool:
    return block.get("type") == "text" and not (block.get("text") or "").strip()


def _media(block: Json) -> Json:
    """An image or a file in Anthropic's form, and any other block as it is."""
    if block.get("type") not in ("image_url", "file") or block["type"] not in block:
        return block
    url = url_of(block)
    if is_text_file(block):
        source = {"type": "text", "media_type": "text/plain", "data": text_of_file(block)}
    elif url.startswith("data:"):
        media_type, data = split_data_url(url)
        source = {"type": "base64", "media_type": media_type, "data": data}
    else:
        source = {"type": "url", "url": url} if url else {"type": "file", "file_id": block["file"]["file_id"]}
    cached = {"cache_control": block["cache_control"]} if "cache_control" in block else {}
    if block["type"] == "image_url":
        return {"type": "image", "source": source, **cached}
    titled = {"title": block["file"]["filename"]} if block["file"].get("filename") else {}
    return {"type": "document", "source": source, **titled, **cached}


@define
class _Block:
    """A block of a reply, and the pieces by which a stream has added to each of its fields."""

    start: Json
    pieces: dict[str, list[Any]] = field(factory=dict)

    def whole(self) -> Json:
        block = dict(self.start)
        for name, pieces in self.pieces.items():
            if name == "citation":
                block["citations"] = [*as_list(block.get("citations"), "citations"), *pieces]
            elif name == "partial_json":
                with suppress(ValueError):  # it was cut off
                    block["input"] = from_json(join_surrogates("".join(pieces)))
            else:
                block[name] = join_surrogates(as_text(block.get(name)) + "".join(pieces))
        return block


@define
class _Progress:
    blocks: list[_Block] = field(factory=list)
    by_index: dict[int | None, _Block] = field(factory=dict)
    after_hosted: bool = False  # the provider has run a tool since the last text


def _progress(choice: Choice) -> _Progress:
    choice.progress = choice.progress or _Progress()
    progress: _Progress = choice.progress
    return progress


def _read_reply(reply: Json, draft: Draft) -> None:
    draft.read_envelope(reply)
    if "content" not in reply:
        raise BadReply("returned something that is not a chat reply", reply)
    choice = draft.choice()
    _read_stop(reply, choice)
    content = reply["content"]
    for block in [content] if isinstance(content, str) else as_list(content, "content blocks"):
        _start_block({"type": "text", "text": block} if isinstance(block, str) else block, choice)


def _read_stop(given: Json, choice: Choice) -> None:
    read_finish(given, choice)
    if choice.finish == "compaction":
        choice.finish = PAUSED
    if isinstance(details := given.get("stop_details"), dict):
        choice.why = ": ".join(str(details[name]) for name in ("category", "explanation") if details.get(name))


def _start_block(given: Any, choice: Choice) -> _Block:
    block, progress = {"type": "text"} | to_jsonable(as_dict(given, "a content block")), _progress(choice)
    if block["type"] in _THINKING:
        choice.say(as_text(block.get("thinking"), "reasoning"), reasoning=True)
    elif block["type"] in ("text", "tool_use"):
        if block["type"] == "text" and progress.after_hosted and choice.has_text:
            choice.say("\n\n")  # other neighbours are one sentence, parted at its citations
        progress.after_hosted = False
        read_block(block, choice)
    elif str(block["type"]).endswith(("_tool_use", "_tool_result", "compaction")):
        choice.hosted = progress.after_hosted = True
    progress.blocks.append(_Block(block))
    return progress.blocks[-1]


def _read_event(event: Json, draft: Draft) -> None:
    """Read one event of a stream, in which each block starts, grows by deltas, and stops."""
    draft.read_envelope(event)
    choice, kind = draft.choice(), event.get("type")
    index = event.get("index") if isinstance(event.get("index"), int) else None
    if kind == "message_start":
        _read_reply({"content": []} | as_dict(event.get("message"), "a message"), draft)
    elif kind == "message_delta":
        _read_stop(as_dict(event.get("delta") or {}, "a delta"), choice)
    elif kind == "content_block_start":
        block = _progress(choice).by_index[index] = _start_block(event.get("content_block"), choice)
        draft.grow(_BLOCK_SIZE + len(to_json(block.start)))
        if block.start["type"] == "tool_use":
            choice.by_index[index] = choice.calls[-1]
    elif kind == "content_block_delta":
        _read_delta(as_dict(event.get("delta"), "a delta"), index, draft)


def _read_delta(delta: Json, index: int | None, draft: Draft) -> None:
    choice = draft.choice()
    choice.say(as_text(delta.get("text")))
    choice.say(as_text(delta.get("thinking"), "reasoning"), reasoning=True)
    if (text := as_text(delta.get("partial_json"), "arguments")) and index in choice.by_index:
        choice.by_index[index].fragments.parts.append(text)
    if block := _progress(choice).by_index.get(index):
        # Whatever its kind, a delta adds to the block's field of the same name.
        for name, piece in delta.items():
            if name != "type" and piece and (isinstance(piece, str) or name == "citation"):
                block.pieces.setdefault(name, []).append(piece)
                draft.grow(0 if name in ("text", "thinking") else len(str(piece)))  # the reader counts those two


def _finish(draft: Draft) -> None:
    choice = draft.choice()
    blocks = [block.whole() for block in _progress(choice).blocks]
    for block in blocks:
        choice.cite(block.get("citations"))
        if block["type"] in _THINKING:
            choice.keep("content", {name: value for name, value in block.items() if value is not None})
    is_in_order = _PLAIN_BLOCKS.fullmatch("".join(f"{block['type']} " for block in blocks))
    if not is_in_order or any(block[name] for block in blocks for name in block.keys() - _PLAIN_FIELDS):
        choice.blocks = blocks


def _ends_reply(event: Any) -> bool:
    return isinstance(event.get("delta"), dict) and bool(event["delta"].get("stop_reason"))


def _recognises(given: Json) -> bool:
    kind = given.get("type")
    if kind == "message":
        return "stop_reason" in given and isinstance(given.get("content"), list)
    return isinstance(kind, str) and kind.startswith(("message_", "content_block_"))


ANTHROPIC = Wire(
    api="anthropic",
    provider="anthropic",
    encoder=AnthropicEncoder,
    read_reply=_read_reply,
    read_chunk=_read_event,
    finish=_finish,
    ends_reply=_ends_reply,
    last_events=("message_stop",),
    recognises=_recognises,
)
