"""Requests as bytes that the common servers accept. An encoder takes messages one by one, and encodes each once."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from ..._base.jsonable import from_json, refuse_nan, to_compact_json
from ...messages import AssistantMessage, Message, ToolResultMessage
from ...models import LLMModel, ToolSpec, derived
from ..opaque import sources_of, with_opaque
from .request import Json, blocks_of, format_message, format_tool, well_formed

_NO_IMAGE = "[An image was left out: this model does not take images.]"


def to_bytes(value: Any) -> bytes:
    """`value` as JSON in UTF-8."""
    text = to_compact_json(value)
    try:
        return text.encode()
    except UnicodeEncodeError:  # A lone surrogate. Escaping it would only make the server's parser refuse it.
        return well_formed(text).encode()


class Encoder(ABC):
    """The messages of a request to one model, which grow as a run goes on."""

    def __init__(self, model: LLMModel, origin: str, refuses: frozenset[str]) -> None:
        self.model = model
        self.origin = origin
        self.refuses = refuses
        self.history: tuple[Message, ...] = ()
        self.sent: set[str] = set()  # the names of optional fields in what was encoded
        self._messages: list[Json] = []
        self._wire_ids: dict[
            str, list[str]
        ] = {}  # from a call's id in the history to its ids on the wire, until answered
        self._used_ids: set[str] = set()

    def extend(self, messages: tuple[Message, ...]) -> bool:
        """Encode what `messages` adds. False if they do not begin with those that were encoded before."""
        known = len(self.history)
        if messages[:known] != self.history:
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

    def tools(self, tools: Mapping[str, ToolSpec]) -> list[Json]:
        """The agent's tools in this API's form. Each is converted once and then shared, so do not change them."""
        return [derived(tool, self._convert_spec) for tool in tools.values()]

    @classmethod
    def _convert_spec(cls, tool: ToolSpec) -> Json:
        return cls.convert_tool(format_tool(tool))

    def _call_id(self, given: str, *, acceptable: bool) -> str:
        """The id for a call on the wire. A replacement is the same in each request, to keep prompt caches warm."""
        wire_id = given
        while not acceptable:
            wire_id = hashlib.sha256(to_bytes([wire_id, len(self._used_ids)])).hexdigest()[:9]
            acceptable = wire_id not in self._used_ids
        self._used_ids.add(wire_id)
        self._wire_ids.setdefault(given, []).append(wire_id)
        return wire_id

    def _result_id(self, given: str) -> str:
        return waiting.pop(0) if (waiting := self._wire_ids.get(given)) else given

    def _viewable_blocks(self, content: Any) -> list[Json]:
        blocks = blocks_of(content)
        if "image" in self.model.input:
            return blocks
        return [{"type": "text", "text": _NO_IMAGE} if block.get("type") == "image_url" else block for block in blocks]

    @staticmethod
    def _arguments(given: Any) -> tuple[str, Json]:
        """A replayed call's arguments as text and as an object. Servers parse them, and fail on any but an object."""
        try:
            text = given if isinstance(given, str) else to_compact_json(given)
            if isinstance(value := from_json(text, parse_constant=refuse_nan), dict):
                return text, value
        except ValueError:
            pass
        return "{}", {}

    @staticmethod
    @abstractmethod
    def convert_tool(tool: Json) -> Json:
        """A formatted tool in this wire's form."""

    @abstractmethod
    def _add(self, entry: Json, *, own: bool, failed: bool) -> None:
        """Encode a formatted message. `own`: this model wrote it. `failed`: it is the result of a failed call."""

    @abstractmethod
    def request(self, system: Any, tools: list[Json], options: Json) -> Json:
        """The whole request, with `tools` from `tools` or `given_tools`. Messages can still be added after it."""
