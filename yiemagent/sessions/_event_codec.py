"""Events and errors as JSON, so that another process gets them back as the same classes.

A class is looked up among those that the reading process has loaded. Stored text never causes an import.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import attrs

from .._base.jsonable import to_jsonable_or_repr
from ..errors import AgentError
from ..events import Event, with_cursor
from ..history import converter, dump_messages, load_messages
from ..messages import Content
from ..models import LLMUsage
from ..results import AgentToolResult, PendingCall, Response


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _subclasses(base: Any) -> Iterator[type]:
    yield base
    for each in base.__subclasses__():
        yield from _subclasses(each)


def _loaded(base: type) -> dict[str, Any]:
    """Of two classes with one name the later wins: attrs replaces a class when it gives it slots."""
    return {_name(each): each for each in _subclasses(base)}


def _fields(value: Any, *left_out: str) -> dict[str, Any]:
    names = [each.name for each in attrs.fields(type(value)) if not each.name.startswith("_")]
    return {name: dump(getattr(value, name)) for name in names if name not in left_out}


def dump(value: Any) -> list[Any]:
    """A value as its kind and its JSON. What is none of the library's own comes back as that plain JSON."""
    if isinstance(value, Event):
        return ["event", [_name(type(value)), _fields(value, "session_id")]]
    if isinstance(value, AgentError):
        facts = {name: dump(part) for name, part in vars(value).items() if not name.startswith("_")}
        return ["error", [[_name(each) for each in type(value).__mro__], str(value), facts]]
    if isinstance(value, Response):
        facts = {name: dump(getattr(value, name)) for name in ("stop_reason", "usage", "cost", "run_id", "output")}
        pending = [converter.unstructure(each) for each in value.pending]
        return ["response", [value.text, dump_messages(value.messages), pending, facts]]
    if isinstance(value, AgentToolResult):
        facts = {name: dump(getattr(value, name)) for name in ("details", "usage", "terminate", "is_error", "cost")}
        return ["result", [[converter.unstructure(block) for block in value.content], facts]]
    if isinstance(value, LLMUsage):
        return ["usage", converter.unstructure(value)]
    return ["json", value if isinstance(value, str) else to_jsonable_or_repr(value)]


def load(dumped: list[Any], session_id: str) -> Any:
    """`session_id` is the conversation's id as the reader knows it."""

    def each(parts: dict[str, Any]) -> dict[str, Any]:
        return {name: load(part, session_id) for name, part in parts.items()}

    match dumped:
        case ["event", [name, parts]]:
            return _event(name, each(parts) | {"session_id": session_id})
        case ["error", [names, message, facts]]:
            known = _loaded(AgentError)
            cls = next(known[name] for name in names if name in known)
            error = cls.__new__(cls)  # a subclass's own arguments are unknown, so its `__init__` is not called
            error.args = (message,)
            vars(error).update(each(facts))
            return error
        case ["response", [text, messages, pending, facts]]:
            calls = [attrs.evolve(converter.structure(call, PendingCall), session_id=session_id) for call in pending]
            return Response(text, messages=load_messages(messages), pending=calls, **each(facts))
        case ["result", [content, facts]]:
            return AgentToolResult(converter.structure(content, tuple[Content, ...]), **each(facts))
        case ["usage", usage]:
            return converter.structure(usage, LLMUsage)
    return dumped[1]


def load_event(dumped: list[Any], session_id: str, number: int) -> Event:
    return with_cursor(load(dumped, session_id), str(number))


def _event(name: str, parts: dict[str, Any]) -> Event:
    cls = _event_class(name, tuple(parts))
    event: Event = object.__new__(cls)  # validators of the application's might refuse a value that is now JSON
    for each in attrs.fields(cls):
        object.__setattr__(event, each.name, parts.get(each.name))
    return event


@lru_cache(maxsize=256)
def _event_class(name: str, field_names: tuple[str, ...]) -> Any:
    """For an event of the application's that this process has not loaded, a class with the same name and fields."""
    own = [each for each in field_names if each not in attrs.fields_dict(Event)]
    short_name = name.replace(":", ".").rpartition(".")[2]
    return _loaded(Event).get(name) or attrs.make_class(short_name, own, bases=(Event,), frozen=True)
