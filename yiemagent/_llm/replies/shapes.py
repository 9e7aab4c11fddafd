"""Checks that a part of a reply has the expected JSON type. `what` names the part in the error."""

from typing import Any

from ..failures import BadReply
from ..formats.request import Json


def dump_sdk_object(value: Any) -> Any:
    """An SDK's object as a dict, and anything else as it is."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def as_dict(value: Any, what: str) -> Json:
    if not isinstance(value := dump_sdk_object(value), dict):
        raise BadReply(f"sent {what} that is not an object", value)
    return value


def as_list(value: Any, what: str) -> list[Any]:
    """A list as it is, null as an empty one, and a lone object as a list of one."""
    if value is None or isinstance(value, list | tuple):
        return list(value or ())
    if not isinstance(value, dict):
        raise BadReply(f"sent {what} that are not a list", value)
    return [value] if value else []


def as_text(value: Any, what: str = "text") -> str:
    if value is not None and not isinstance(value, str):
        raise BadReply(f"sent {what} that is not a string", value)
    return value or ""
