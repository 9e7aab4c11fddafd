"""Plain JSON from application values, and JSON fields that their readers cannot alter."""

import base64
import json
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from pathlib import PurePath
from typing import TYPE_CHECKING, Any
from uuid import UUID

from .fork import importing

if TYPE_CHECKING:
    import cattrs


@cache
def _converter() -> "cattrs.BaseConverter":
    """Our own, so that an application's hooks on cattrs' global converter change nothing here."""
    with importing():
        import cattrs

    converter = cattrs.BaseConverter()
    for kind in (date, time):
        converter.register_unstructure_hook(kind, lambda value: value.isoformat())
    for other in (Decimal, UUID, PurePath, timedelta):
        converter.register_unstructure_hook(other, str)
    converter.register_unstructure_hook(bytes, lambda value: base64.b64encode(value).decode())
    return converter


def _simplify(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(value, key=repr)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    simpler = _converter().unstructure(value)
    if type(simpler) is type(value):
        raise TypeError(f"a value of type {type(value).__name__} cannot be turned into JSON")
    return simpler


_encode = json.JSONEncoder(ensure_ascii=False, default=_simplify).encode


def to_json(value: Any) -> str:
    """JSON text for anything that cattrs can take apart. Raises `TypeError` or `ValueError` for the rest."""
    try:
        return _encode(value)
    except TypeError:
        return _encode(_converter().unstructure(value))  # keys such as dates never reach `default`


def to_jsonable(value: Any) -> Any:
    """A copy made of dicts, lists and scalars alone."""
    return json.loads(to_json(value))


def to_jsonable_or_repr(value: Any) -> Any:
    """For side information, whose form must not fail the work that it describes."""
    try:
        return to_jsonable(value)
    except Exception:
        return f"<{type(value).__name__}>"


def nests_deeper(value: Any, levels: int) -> bool:
    """Whether dicts and lists are nested more than `levels` deep. It uses no recursion, so any depth is safe."""
    layer = [value]
    for _ in range(levels + 1):
        containers = [each.values() if isinstance(each, dict) else each for each in layer if isinstance(each, _NESTS)]
        if not containers:
            return False
        layer = [part for container in containers for part in container]
    return True


_NESTS = (dict, list, tuple)
