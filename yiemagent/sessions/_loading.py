"""Loading a conversation at the cost of what it keeps in memory, and not of all that ever happened in it.

The records are the truth. Three kinds of value are derived from them, and saved when a holder lets go:

- "snapshot": the conversation's state after some number of records. Loading applies only the records after those.
- "request:NAME": what is remembered of an old `request_id` whose messages have left memory. These would make a snapshot
  grow for ever, so each is a value of its own, and is read only when its id comes again.
- "info": what a list of conversations shows.

Each is sealed with a checksum. One that is missing, damaged, or made from other records or by another release is not
used: the records are then replayed from the first, and the values are saved anew.
"""

import hashlib
import zlib
from contextlib import suppress
from typing import Any

from attrs import evolve, fields, frozen
from cattrs.gen import make_dict_unstructure_fn, override

from .._base.jsonable import from_json
from .._run.conversation import ConversationState, Request
from .._run.steps import Step
from ..history import converter
from ..messages import Message, calls_of
from ..models import NO_USAGE, LLMUsage
from ..version import __version__
from ._backend import Backend
from ._records import decode_all, replay, to_stored_json
from .extended import Derived, ExtendedStore, Loaded

_LARGEST_SNAPSHOT = 2**24  # characters; past this, the records alone are read, so that no one value is huge
_NOT_IN_A_SNAPSHOT = ("session_id", "stored_id", "staged", "staged_in", "open_calls", "max_requests", "recalled")
_FORMAT = f"{__version__} {[each.name for each in fields(ConversationState)]}"

_omitted: Any = {name: override(omit=True) for name in _NOT_IN_A_SNAPSHOT}
_unstructure_state = make_dict_unstructure_fn(ConversationState, converter, **_omitted)


@frozen
class Info:
    preview: str = ""
    usage: LLMUsage = NO_USAGE
    cost: float | None = None


def name_of(request_id: str) -> str:
    """A request id may hold any characters, and a database may not."""
    return hashlib.sha256(request_id.encode(errors="surrogatepass")).hexdigest()[:40]


def _checksum(text: str, context: str) -> str:
    return f"{zlib.crc32(f'{context}{text}'.encode(errors='replace')):08x}"


def _seal(data: Any, context: str = "") -> str:
    text = to_stored_json(data)
    return _checksum(text, context) + text


def unseal(value: str | None, cls: Any, context: str = "") -> Any:
    """The value as a `cls`, or None if it cannot be trusted."""
    if isinstance(value, str) and value[:8] == _checksum(value[8:], context):
        with suppress(Exception):  # another release wrote it, in another shape
            return converter.structure(from_json(value[8:]), cls)
    return None


class Loader:
    """Loads one conversation, and later works out the derived values that are worth saving for it."""

    def __init__(self, backend: Backend, stored_id: str, shown_id: str) -> None:
        self.last_record = ""  # whoever appends a record puts it here
        self._backend = backend
        self._empty = ConversationState(shown_id, stored_id=stored_id, max_requests=None)
        self._id = stored_id
        self._snapshot = self._empty

    def load(self, fetched: Loaded | None = None) -> ConversationState:
        extended = self._backend.extended()
        loaded = fetched or (extended.load(self._id) if extended else self._all_records())
        snapshot, records = loaded.snapshot, loaded.records
        if snapshot is not None:
            state = unseal(snapshot, ConversationState, _FORMAT + records[0]) if records else None
            if state is None:
                return self.load(self._all_records())
            own = {name: getattr(self._empty, name) for name in _NOT_IN_A_SNAPSHOT}
            own["open_calls"] = calls_of(state.messages[-1]) if state.messages else ()
            self._snapshot = evolve(state, **own)
        self.last_record = records[-1] if records else ""
        return replay(self._snapshot, records if snapshot is None else records[1:])

    def _all_records(self) -> Loaded:
        return Loaded(None, self._backend.store.read(self._id))

    def whole(self) -> ConversationState:
        """With the messages that the agent has dropped from its memory."""
        return replay(self._empty, self._all_records().records, whole=True)

    def recall(self, state: ConversationState, request_id: str) -> None:
        """Make sure that `state` knows this request, if the conversation has ever had it."""
        if not self._snapshot.has_old_requests or state.request(request_id):
            return
        name = f"request:{name_of(request_id)}"
        values = self._backend.require("Loading").read_derived(self._id, [name, "info"])
        if request := unseal(values.get(name), Request, name):
            state.recalled[request_id] = request
        elif name in values or "info" not in values:  # it is damaged, or the values were removed since the load
            old = replay(self._empty, self._all_records().records).requests
            state.recalled.update({key: evolve(each, end=0) for key, each in old.items() if key not in state.requests})
            self._snapshot = self._empty

    def derive(self, state: ConversationState) -> Derived | None:
        """For a state all of whose steps are saved."""
        if not state.step_count:
            return None
        values = {"info": _seal(converter.unstructure(Info(state.preview, state.usage, state.cost)))}
        # A snapshot costs about as much to write as to read, so it is renewed once a fair share of a load is wasted.
        kept = len(state.messages)
        wasted = state.step_count - self._snapshot.step_count + max(len(self._snapshot.messages) - kept, 0)
        if wasted >= 8 + kept // 8 or (state.recalled and self._snapshot is self._empty):
            values |= self._snapshot_values(state)
        return Derived(values, state.step_count, self.last_record, needs_snapshot=self._snapshot is not self._empty)

    def _snapshot_values(self, state: ConversationState) -> dict[str, str]:
        values, recent = {}, {}
        for request_id, request in (state.recalled | state.requests).items():
            has_messages = request.answer is not None and request.end > max(request.answer.first, state.forgotten)
            if has_messages or request_id in state.unanswered:
                recent[request_id] = request
            else:
                name = f"request:{name_of(request_id)}"
                values[name] = _seal(converter.unstructure(evolve(request, end=0)), name)
        kept = evolve(state, requests=recent, has_old_requests=state.has_old_requests or bool(values))
        snapshot = _seal(_unstructure_state(kept), _FORMAT + self.last_record)
        return values | {"snapshot": snapshot} if len(snapshot) <= _LARGEST_SNAPSHOT else {}

    def last_messages(self, store: ExtendedStore, count: int) -> tuple[Message, ...]:
        """The end of the whole history, from as few of the last records as hold it."""
        wanted = 2 * count + 8
        while True:
            first, records = store.read_last(self._id, min(wanted, 2**31))
            steps = list(decode_all(self._empty.session_id, records, first, whole=True))
            skipped, position = _known_place(steps) if first else (0, 0)
            messages = evolve(self._empty, forgotten=position).after(steps[skipped:]).messages
            if len(messages) >= count or not first:
                return messages[max(len(messages) - count, 0) :]
            wanted *= 4


def _known_place(steps: list[Step]) -> tuple[int, int]:
    """The first step at which a replay can begin, and the position in the conversation that it begins at.

    Steps hold no positions, except that an answer gives that of its run's first message.
    """
    began = None
    for at, step in enumerate(steps):
        if step.begin is not None or step.rewind_to is not None:
            began = at if step.begin is not None and not step.begin.resumed else None
        if step.answer is not None:
            if began is not None:
                return began, step.answer.first
            began = None
    return len(steps), 0
