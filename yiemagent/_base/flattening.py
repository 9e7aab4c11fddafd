"""Plain data from what tools return: rows, tables, arrays, querysets, lazy strings and iterators.

A value is known by what it can do, so no library is imported, and one that we never heard of works too. An object that
follows none of these protocols is refused, and never taken apart: its attributes may be private.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from typing import Any

import attrs

# Reading an iterable stops when the result has about this many characters. It may have no end.
MOST_CHARS = 2_000_000
_CHARS_PER_VALUE = 8
_SCALARS = (str, int, float, type(None))


class OneShotError(TypeError):
    """The value holds an iterator, which can be read only once."""


def _can(value: Any, *names: str) -> bool:
    return all(hasattr(value, name) for name in names)


def is_like_text(value: Any) -> bool:
    """Whether it stands for a string without being one, as a lazy translation does."""
    return not issubclass(type(value), str | type) and _can(value, "casefold", "startswith", "encode")


class Flattener:
    """Turns one value into dicts, lists and scalars. `simplify` does one step for dates, enums and the like."""

    def __init__(self, simplify: Callable[[Any], Any], *, drain: bool = False, keep: Any = ()) -> None:
        self._simplify = simplify
        self._drain = drain
        self._keep = keep
        self._chars_left = MOST_CHARS

    def flatten(self, value: Any) -> Any:
        self._chars_left -= _CHARS_PER_VALUE + (len(value) if type(value) is str else 0)
        if issubclass(type(value), _SCALARS) or isinstance(value, self._keep):
            return value
        if isinstance(value, list | tuple):
            return [self.flatten(item) for item in value]
        if isinstance(value, Mapping):
            return self._pairs(value.items())
        if isinstance(value, _Row):
            return self._pairs(value.pairs)
        if isinstance(value, type):
            raise _no_json_form(value)
        if attrs.has(type(value)) or dataclasses.is_dataclass(value):
            fields = attrs.fields(type(value)) if attrs.has(type(value)) else dataclasses.fields(value)
            return self._pairs((each.name, getattr(value, each.name)) for each in fields)
        return self._by_protocol(value)

    def _by_protocol(self, value: Any) -> Any:
        if is_like_text(value):
            return self.flatten(str(value))
        if _can(value, "model_dump"):
            return self.flatten(_dumped(value))
        if _can(value, "columns", "itertuples", "reset_index"):
            return self._items(_rows_of(value))
        if _can(value, "index", "items", "notna", "tolist"):
            column = _with_nulls(value)
            return self._pairs(column.items()) if _has_labels(value) else self._items(column.tolist())
        if isinstance(value, bytearray | memoryview):
            return self.flatten(bytes(value))
        for method in ("to_dicts", "to_pylist", "_asdict", "tolist"):
            if _can(value, method):
                # An array would give its dates as counts of nanoseconds.
                holds_times = getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")
                return self.flatten(getattr(value.astype(str) if holds_times else value, method)())
        if _can(value, "keys", "__getitem__"):  # a database's row, whose names may repeat
            names = list(value.keys())
            cells = value if len(set(names)) < len(names) else (value[name] for name in names)
            return self._pairs(zip(names, cells, strict=True))
        if isinstance(value, Iterable) and not isinstance(value, Set | bytes | enum.Enum):  # a flag yields itself
            return self._iterable(value)
        try:
            simpler = self._simplify(value)
        except TypeError:
            cls: Any = type(value)
            if not _can(cls, "__get_pydantic_core_schema__") or cls.__str__ is object.__str__:
                raise _no_json_form(value) from None
            simpler = str(value)  # one of Pydantic's scalars: a URL, or a secret that shows as stars
        return self.flatten(simpler)

    def _iterable(self, value: Iterable[Any]) -> list[Any]:
        can_be_read_again = isinstance(value, Sized) and not isinstance(value, Iterator)
        if not can_be_read_again and not self._drain:
            raise OneShotError(f"a {type(value).__name__} can be read only once; make a list of it")
        return self._items(_refusing_bytes(value))

    def _items(self, items: Iterable[Any]) -> list[Any]:
        taken: list[Any] = []
        for item in items:
            if self._chars_left <= 0:
                return [*taken, f"[Cut after {len(taken)} items: the result is too long.]"]
            taken.append(self.flatten(item))
        return taken

    def _pairs(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        """A dict. If a dict would lose some, as when a join gives two columns one name, a list of pairs."""
        plain = [(self.flatten(key), self.flatten(item)) for key, item in pairs]
        if all(isinstance(key, _SCALARS) for key, _ in plain) and len(dict(plain)) == len(plain):
            return dict(plain)
        return plain


def _no_json_form(value: Any) -> TypeError:
    return TypeError(
        f"a value of type {type(value).__name__} cannot be turned into JSON. Its fields may be private, so give a dict "
        "of those that may be seen; for a queryset, call .values() with their names"
    )


def _refusing_bytes(stream: Iterable[Any]) -> Iterator[Any]:
    for item in stream:
        if isinstance(item, bytes):  # an HTTP response or a binary file, whose chunks would mean nothing to a model
            raise TypeError(f"a {type(stream).__name__} is a stream of bytes; give its text or its parsed content")
        yield item


def _dumped(model: Any) -> Any:
    try:
        return model.model_dump(mode="json")
    except (TypeError, ValueError):  # it holds something that Pydantic cannot write, and we may
        return model.model_dump()


def _has_labels(table: Any) -> bool:
    """Whether the index of a frame or a column says something, as after a `groupby`, or only counts rows."""
    return any(name is not None for name in table.index.names) or getattr(table.index.dtype, "kind", "") != "i"


def _with_nulls(table: Any) -> Any:
    return table.astype(object).where(table.notna(), None)


def _rows_of(frame: Any) -> Iterator[Any]:
    # Each row costs some characters, so no more than these can be sent. One more shows that there was a cut.
    frame = frame.head(MOST_CHARS // _CHARS_PER_VALUE + 1)
    if _has_labels(frame):
        frame = frame.reset_index(allow_duplicates=True)
    for cells in _with_nulls(frame).itertuples(index=False, name=None):
        yield _Row(list(zip(frame.columns, cells, strict=True)))


class _Row:
    """A row's names and cells. Unlike a dict, it can hold a name twice."""

    def __init__(self, pairs: list[tuple[Any, Any]]) -> None:
        self.pairs = pairs
