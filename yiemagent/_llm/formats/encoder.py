"""Requests as bytes that the common servers accept. An encoder takes messages one by one, and encodes each once."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from ..._base.jsonable import to_json
from ...messages import AssistantMessage, Message, ToolResultMessage
from ...models import LLMModel, ToolSpec, derived
from ..opaque import sources_of, with_opaque
from .request import Json, blocks_of, format_message, tool_json, well_formed

_NO_IMAGE = "[An image was left out: this model does not take images.]"

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_decode = json.JSONDecoder(parse_constant=int).decode  # which raises for NaN and Infinity


def to_bytes(value: Any) -> bytes:
    try:
        text = _encode(value)
    except TypeError:
        text = to_json(value)
    try:
        return text.encode()
    except UnicodeEncodeError:  # and escaping a lone surrogate would only make the server's parser refuse it
        return well_formed(text).encode()


class Encoder(ABC):
    """The messages of a request to one model, which grow as a run goes on."""

    def __init__(self, model: LLMModel, origin: str, refuses: frozenset[str]) -> None:
        self.model = model
        self.origin = origin
        self.refuses = refuses
        self.history: tuple[Message, ...] = ()
        self.sent: set[str] = set()  # the names of optional fields in what was encoded
        self._encoded = bytearray()
        self._ids: dict[str, list[str]] = {}  # the wire's ids for the calls that await their results
        self._used_ids: set[str] = set()
        self._tools: tuple[tuple[ToolSpec, ...], bytes] = ((), b"")

    def extend(self, messages: tuple[Message, ...]) -> bool:
        """Encode what `messages` adds. False if they do not begin with those that were encoded before."""
        known = len(self.history)
        if messages[:known] != self.history:  # tuples compare by identity first, so this is no pass in Python
            return False
        for message in messages[known:]:
            if entry := format_message(message):
                self._add_from(entry, message)
        self.history = messages
        return True

    def add_entries(self, entries: list[Json], history: tuple[Message, ...]) -> Any:
        """Encode the messages of a request that user code made, and return its system prompt."""
        system = []
        for entry, message in zip(entries, sources_of(entries, history), strict=True):
            if entry["role"] in ("system", "developer"):
                system += blocks_of(entry["content"])
            else:
                self._add_from(entry, message)
        return self._system_from(system)

    def _system_from(self, blocks: list[Json]) -> Any:
        return "\n\n".join(block["text"] for block in blocks)

    def _add_from(self, entry: Json, message: Message | None) -> None:
        own = isinstance(message, AssistantMessage) and message.origin == self.origin
        if own and isinstance(message, AssistantMessage):
            entry = with_opaque(entry, message)
        self._add(entry, own=own, failed=isinstance(message, ToolResultMessage) and message.is_error)

    def tools(self, tools: Mapping[str, ToolSpec]) -> bytes:
        offered = tuple(tools.values())
        if offered != self._tools[0]:
            self._tools = offered, b",".join([derived(tool, self._tool_bytes) for tool in offered])
        return self._tools[1]

    def given_tools(self, tools: list[Json]) -> bytes:
        return b",".join([to_bytes(self._tool(tool)) for tool in tools])

    @classmethod
    def _tool_bytes(cls, tool: ToolSpec) -> bytes:
        return to_bytes(cls._tool(json.loads(derived(tool, tool_json))))

    def _call_id(self, given: str, *, acceptable: bool) -> str:
        """The id for a call on the wire. A replacement is the same in each request, to keep prompt caches warm."""
        wire_id = given
        while not acceptable:
            wire_id = hashlib.sha256(to_bytes([wire_id, len(self._used_ids)])).hexdigest()[:9]
            acceptable = wire_id not in self._used_ids
        self._used_ids.add(wire_id)
        self._ids.setdefault(given, []).append(wire_id)
        return wire_id

    def _result_id(self, given: str) -> str:
        return waiting.pop(0) if (waiting := self._ids.get(given)) else given

    def _visible(self, content: Any) -> list[Json]:
        blocks = blocks_of(content)
        if "image" in self.model.input:
            return blocks
        return [{"type": "text", "text": _NO_IMAGE} if block.get("type") == "image_url" else block for block in blocks]

    @staticmethod
    def _arguments(given: Any) -> tuple[str, Json]:
        """A replayed call's arguments as text and as an object. Servers parse them, and fail on any but an object."""
        try:
            text = given if isinstance(given, str) else _encode(given)
            if isinstance(value := _decode(text), dict):
                return text, value
        except (ValueError, RecursionError):
            pass
        return "{}", {}

    @staticmethod
    @abstractmethod
    def _tool(tool: Json) -> Json:
        """A formatted tool in this wire's form."""

    @abstractmethod
    def _add(self, entry: Json, *, own: bool, failed: bool) -> None:
        """Encode a formatted message. `own`: this model wrote it. `failed`: it is the result of a failed call."""

    @abstractmethod
    def body(self, system: Any, tools: bytes, options: Json) -> bytes:
        """The whole request, with `tools` from `tools` or `given_tools`. Messages can still be added after it."""
