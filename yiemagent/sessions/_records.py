"""The stored form of a conversation: one line of JSON for each step.

Release 0.9 reads version 1, and refuses a record with a key that it does not know. During a rolling deploy its workers
share conversations with ours, so a record is version 2 only if it has a field that `_base/added.py` calls essential.

Any other new field, such as a count of reasoning tokens, goes where 0.9 does not look. The record then opens with a
first "version" key, which holds a list of each such field's path and value:

    {"version":[[["usage","reasoning_tokens"],64]],"version":1,"index":7,"usage":{...}}

Of two equal keys, a JSON reader keeps the last. So 0.9 sees an ordinary record, and we read the list first.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any

from attrs import evolve, fields, has
from cattrs.gen import make_dict_unstructure_fn

from .._base.added import ADDED, ESSENTIAL
from .._base.jsonable import from_json, json_at, to_compact_json
from .._run.conversation import ConversationState
from .._run.steps import Step
from ..errors import describe
from ..history import FREE_FORM, converter
from .store import StoreError

RECORD_VERSION = 2
_NEW_FIELDS = '{"version":'

_unstructure = make_dict_unstructure_fn(Step, converter, _cattrs_omit_if_default=True)


def to_stored_json(value: Any) -> str:
    """ASCII, so that NUL and lone surrogates pass through any database."""
    return to_compact_json(value, ensure_ascii=True, allow_nan=True)


def encode(step: Step, index: int) -> str:
    data = _unstructure(step)
    added = list(_added_fields(step, data, []))
    if any(is_essential for _, is_essential in added):
        return to_stored_json({"version": RECORD_VERSION, "index": index, **data})
    moved = [(path, _holder(data, path).pop(path[-1])) for path, _ in added]
    record = to_stored_json({"version": 1, "index": index, **data})
    return f"{_NEW_FIELDS}{to_stored_json(moved)},{record.removeprefix('{')}" if moved else record


def _added_fields(value: Any, data: Any, path: list[Any]) -> Iterator[tuple[list[Any], bool]]:
    """The path of each new field in `data`, which is `value` as JSON, and whether it is essential. Inner ones first."""
    if isinstance(value, tuple | dict):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _added_fields(part, data[key], [*path, key])
        return
    cls: Any = type(value)
    for name, may_nest, added in _fields_to_look_at(cls):
        if may_nest and data.get(name):
            yield from _added_fields(getattr(value, name), data[name], [*path, name])
        if added and name in data:
            yield [*path, name], added == ESSENTIAL[ADDED]


@cache
def _fields_to_look_at(cls: Any) -> list[tuple[str, bool, str | None]]:
    """Those that are new or may hold new ones: each one's name, whether it may hold some, and how it was added."""
    flat = (*FREE_FORM, str, int, bool, datetime, str | None, int | None, float | None)
    found = [(each.name, each.type not in flat, each.metadata.get(ADDED)) for each in (fields(cls) if has(cls) else ())]
    return [(name, may_nest, added) for name, may_nest, added in found if may_nest or added]


def _holder(data: Any, path: list[Any]) -> Any:
    for key in path[:-1]:
        data = data[key]
    return data


def record_data(record: str) -> dict[str, Any]:
    """A record as a dict, with each of its fields in its place."""
    data: dict[str, Any] = from_json(record)
    if record.startswith(_NEW_FIELDS + "["):
        for path, value in reversed(json_at(record, len(_NEW_FIELDS))[0]):
            _holder(data, path)[path[-1]] = value
    return data


class UnreadableError(StoreError):
    """The store answered, but with a record that this release cannot read. Trying again will not help."""


@contextmanager
def reading(session_id: str | None, index: Callable[[], int]) -> Iterator[None]:
    """Whatever goes wrong in this block is the fault of the record whose number `index` then gives."""
    try:
        yield
    except UnreadableError:
        raise
    except Exception as error:
        advice = "Nothing was changed. Restore it from a backup, or delete the conversation."
        damage = f"Record {index()} of conversation {session_id!r} is damaged ({describe(error):.200})"
        raise UnreadableError(f"{damage}. {advice}") from error


def _decode(session_id: str | None, record: str, index: int) -> Step:
    data = record_data(record)
    if (version := data.pop("version")) > RECORD_VERSION:
        raise UnreadableError(
            f"Record {index} of conversation {session_id!r} has format version {version}, and this release reads up to "
            f"{RECORD_VERSION}: a newer yiemagent wrote it, so upgrade. Nothing was changed."
        )
    if data.pop("index") != index:
        raise LookupError("a record is missing")
    return converter.structure(data, Step)


def decode_all(session_id: str | None, records: Iterable[str], first: int, *, whole: bool = False) -> Iterator[Step]:
    """The steps of records that are numbered from `first`. With `whole`, none of them drops messages from memory."""
    index = first
    with reading(session_id, lambda: index):
        for record in records:
            step = _decode(session_id, record, index)
            yield evolve(step, forget_to=None) if whole and step.forget_to else step
            index += 1


def replay(state: ConversationState, records: Iterable[str], *, whole: bool = False) -> ConversationState:
    """The state after the records that follow `state`."""
    index = state.step_count

    def steps() -> Iterator[Step]:
        nonlocal index
        for step in decode_all(state.session_id, records, index, whole=whole):
            yield step
            index += 1

    with reading(state.session_id, lambda: index):  # a record that reads well may still not fit those before it
        return state.after(steps())
