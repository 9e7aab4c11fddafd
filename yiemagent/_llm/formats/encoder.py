"""What the request formats share: converting a growing history once, and mending what servers would refuse."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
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
    """Builds the requests of one run to one model. A subclass supplies the format of its API.

    It converts each message once, into plain dicts that it keeps, so a later turn converts only what is new. If the
    history changes in any other way, the client starts a new encoder. Only the run's thread uses it.

    `origin` names the server and model, and `refuses` holds the optional fields that the server has refused.
    """

    def __init__(self, model: LLMModel, origin: str, refuses: frozenset[str]) -> None:
        self.model = model
        self.origin = origin
        self.refuses = refuses
        self.history: tuple[Message, ...] = ()  # the messages converted so far
        self.sent: set[str] = set()  # the optional fields in the request, which the server may yet refuse
        self._messages: list[Json] = []
        # From a call's id in the history to its ids on the wire, until the call has its result.
        self._wire_ids: dict[str, list[str]] = {}
        self._used_ids: set[str] = set()

    def extend(self, messages: tuple[Message, ...]) -> None:
        """Convert what `messages` adds. They must begin with `history`."""
        for message in messages[len(self.history) :]:
            if entry := format_message(message):
                self._add_from(entry, message)
        self.history = messages

    def add_entries(self, entries: list[Json], history: tuple[Message, ...]) -> Any:
        """Convert the entries of a request that user code made, and return its system prompt."""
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
        """Add an entry, with what only `message`, from which it was made, can tell."""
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

    def _viewable_blocks(self, content: Any) -> list[Json]:
        """Content as blocks, with a note in place of each image if the model takes none."""
        blocks = blocks_of(content)
        if "image" in self.model.input:
            return blocks
        return [{"type": "text", "text": _NO_IMAGE} if block.get("type") == "image_url" else block for block in blocks]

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
    def convert_tool(tool: Json) -> Json:
        """A tool in this API's form, from OpenAI's. It leaves `tool` unchanged."""

    @abstractmethod
    def _add(self, entry: Json, *, own: bool, failed: bool) -> None:
        """Convert and keep an entry. `own` says that this model wrote it, and `failed` that it is a tool's error."""

    @abstractmethod
    def request(self, system: Any, tools: list[Json], options: Json) -> Json:
        """The whole request. It shares the encoder's dicts, so serialise it before more messages are added."""
