"""What the request formats share: converting a growing history once, and mending what servers would refuse."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from attrs import frozen

from ..._base.jsonable import from_json, refuse_nan, to_compact_json
from ...messages import AssistantMessage, Message, ToolResultMessage, calls_of, kept_of
from ...models import LLMModel, ToolSpec, derived
from ..kept import blocks_for, checksum, digest_of
from ..mends.applied import BOUND, Mends, note_for
from ..opaque import sources_of, with_opaque
from ..replies.draft import PAUSED
from .parts import is_media
from .request import Json, blocks_of, format_message, format_tool, text_in, well_formed
from .schemas import with_plain_top

_NO_IMAGE = "[An image was left out: this model does not take images.]"
# OpenAI refuses these options in a request without tools.
ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")


def to_bytes(value: Any) -> bytes:
    """`value` as JSON in UTF-8."""
    text = to_compact_json(value)
    try:
        return text.encode()
    except UnicodeEncodeError:  # A lone surrogate. Escaping it would only make the server's parser refuse it.
        return well_formed(text).encode()


@frozen
class Facts:
    """What only the message, from which an entry was made, can tell of it."""

    own: bool = False  # this model wrote it
    failed: bool = False  # it is a tool's error
    blocks: list[Json] | None = None  # the reply as it came, to be sent in place of the entry
    signed: bool = True  # its signed reasoning is still valid


class Encoder(ABC):
    """Builds the requests of one run to one model. A subclass supplies the format of its API.

    It converts each message once, into plain dicts that it keeps, so a later turn converts only what is new. If the
    history changes in any other way, the client starts a new encoder. Only the run's thread uses it.

    `origin` names the server and model, and `mends` says what they have refused.
    """

    def __init__(self, model: LLMModel, origin: str, mends: Mends) -> None:
        self.model = model
        self.origin = origin
        self.mends = mends
        self.history: tuple[Message, ...] = ()  # the messages converted so far
        # The files that this format cannot carry, each with its message. A note stands in their place.
        self.left_out: list[tuple[Message | None, Json]] = []
        # Some models take their signed reasoning back only behind the very request that it answered. For those, this
        # is a checksum of all that has been converted, and each reply keeps that of its own request.
        self.prefix: int | None = None
        self._messages: list[Json] = []
        # From a call's id in the history to its ids on the wire, until the call has its result.
        self._wire_ids: dict[str, list[str]] = {}
        self._used_ids: set[str] = set()

    def begin(self, system: Any, tools: list[Json]) -> None:
        """Note what stands ahead of the messages, before the first is converted."""
        if BOUND in self.mends:
            self.prefix = checksum([system, tools])

    def extend(self, messages: tuple[Message, ...]) -> None:
        """Convert what `messages` adds. They must begin with `history`."""
        self._add_messages(messages[len(self.history) :])
        self.history = messages

    def _add_messages(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._add_from(format_message(message) or {"role": "assistant", "content": None}, message)

    def add_entries(self, entries: list[Json], history: tuple[Message, ...]) -> None:
        """Convert the entries of a request that user code made, but for its system messages."""
        # A reply that holds only its provider's own work has no entry. It goes back ahead of the reply that followed
        # it, or else at the end.
        wordless: list[Message] = []
        wordless_before: dict[int, list[Message]] = {}
        last_said = ""
        for each in history:
            if isinstance(each, AssistantMessage) and not each.text.strip() and not calls_of(each):
                wordless.append(each)
            else:
                wordless_before[id(each)], wordless, last_said = wordless, [], each.text
        for entry, message in zip(entries, sources_of(entries, history), strict=True):
            if entry["role"] not in ("system", "developer"):
                self._add_messages(wordless_before.get(id(message), ()))
                self._add_from(entry, message)
        if wordless and entries and last_said in text_in(entries[-1].get("content")):  # else it is another question
            self._add_messages(wordless)

    def system_in(self, entries: list[Json]) -> Any:
        """The system prompt of a request that user code made."""
        system = [entry for entry in entries if entry["role"] in ("system", "developer")]
        blocks = [block for entry in system for block in blocks_of(entry["content"])]
        # A mark for the prompt cache can stand only on a block.
        return blocks if any("cache_control" in block for block in blocks) else self._joined(blocks)

    @staticmethod
    def _joined(blocks: list[Json]) -> str:
        return "\n\n".join(block["text"] for block in blocks)

    def _add_from(self, entry: Json, message: Message | None) -> None:
        facts = Facts(failed=isinstance(message, ToolResultMessage) and message.is_error)
        if isinstance(message, AssistantMessage) and message.origin == self.origin:
            kept = kept_of(message)
            is_in_place = self.prefix is None or kept.get("prefix", self.prefix) == self.prefix
            blocks = None if self.mends.rebuilds(message) else blocks_for(entry, kept)
            facts = Facts(own=True, blocks=blocks, signed=is_in_place and not self.mends.unsigns(message))
            entry = with_opaque(entry, message) if facts.signed else entry
        entry = self._sendable(self.mends.entry(entry, message, own=facts.own), message)
        if self.prefix is not None:
            self.prefix = digest_of(entry, self.prefix + facts.signed)
        self._add(entry, facts)
        if isinstance(message, AssistantMessage) and message.stop_reason == PAUSED and not facts.own and message.text:
            # Only the model that paused can go on from its own words. Any other needs a user to speak last.
            self._add({"role": "user", "content": "Go on."}, Facts())

    def _sendable(self, entry: Json, message: Message | None) -> Json:
        """`entry` with a note in place of each image or file that this model or this format does not take."""
        if entry["role"] == "assistant" or not isinstance(entry.get("content"), list | tuple):
            return entry
        parts = []
        for part in blocks_of(entry["content"]):
            if part.get("type") == "image_url" and "image" not in self.model.input:
                part = {"type": "text", "text": _NO_IMAGE}
            elif part.get("type") == "file" and message is not None and is_media(part) and not self._takes_file(part):
                self.left_out.append((message, part))
                part = note_for(part)
            parts.append(part)
        return entry | {"content": parts}

    def _takes_file(self, part: Json) -> bool:
        return True

    def tools(self, tools: Mapping[str, ToolSpec]) -> list[Json]:
        """The agent's tools in this API's form. Each is converted once and then shared, so do not change them."""
        if self.mends.reshapes_tools:
            return [self.tool(format_tool(tool)) for tool in tools.values()]
        return [derived(tool, self._convert_spec) for tool in tools.values()]

    def tool(self, tool: Json) -> Json:
        """A tool in this API's form, from OpenAI's. It leaves `tool` unchanged."""
        return self._convert(self.mends.tool(tool))

    @classmethod
    def _convert_spec(cls, tool: ToolSpec) -> Json:
        return cls._convert(format_tool(tool))

    @classmethod
    def _convert(cls, tool: Json) -> Json:
        if "function" not in tool:  # in the API's own form already
            return tool
        schema = with_plain_top(tool["function"].get("parameters") or {"type": "object", "properties": {}})
        return cls._function_tool(tool | {"function": tool["function"] | {"parameters": schema}})

    def _call_id(self, given: str, *, acceptable: bool) -> str:
        """The id for a call on the wire: `given` if the server would accept it, or else a replacement.

        A replacement is the same in each request, to keep the server's prompt cache warm.
        """
        wire_id = given
        while not acceptable:
            wire_id = hashlib.sha256(to_bytes([wire_id, len(self._used_ids)])).hexdigest()[:9]
            acceptable = wire_id not in self._used_ids
        self._used_ids.add(wire_id)
        self._wire_ids.setdefault(given, []).append(wire_id)
        return wire_id

    def _result_id(self, given: str) -> str:
        """The id on the wire of the call that a result answers."""
        return waiting.pop(0) if (waiting := self._wire_ids.get(given)) else given

    @staticmethod
    def _arguments(given: Any) -> tuple[str, Json]:
        """An earlier call's arguments, as text and as an object. llama.cpp answers 500 unless they are an object."""
        with suppress(ValueError):
            text = given if isinstance(given, str) else to_compact_json(given)
            if isinstance(value := from_json(text, parse_constant=refuse_nan), dict):
                return text, value
        return "{}", {}

    @staticmethod
    @abstractmethod
    def _function_tool(tool: Json) -> Json:
        """One of our own tools in this API's form, from OpenAI's. It leaves `tool` unchanged."""

    @abstractmethod
    def _add(self, entry: Json, facts: Facts) -> None:
        """Convert and keep an entry. An assistant's may be empty."""

    @abstractmethod
    def ask_for_schema(self, options: Json, schema: Json, *, strict: bool) -> None:
        """Add to `options` this API's own way of holding the answer to a schema."""

    @abstractmethod
    def request(self, system: Any, tools: list[Json], options: Json) -> Json:
        """The whole request. It shares the encoder's dicts, so serialise it before more messages are added."""
