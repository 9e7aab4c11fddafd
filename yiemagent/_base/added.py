"""Fields that a class gained after 0.9.0, whose data must still work in both directions.

What 0.9 stored or pickled lacks such a field, so each has a default. And during a rolling deploy a 0.9 worker reads
what we store, so each says, in its `metadata`, whether that worker can do without it. `sessions/_records.py` acts on
that. Either way, a field that has its default value is not written at all.
"""

from typing import Any, TypeVar

from attrs import Factory, fields

C = TypeVar("C", bound=type)

ADDED = "yiemagent_added"
IGNORABLE = {ADDED: "ignorable"}  # 0.9 goes on rightly without it
ESSENTIAL = {ADDED: "essential"}  # 0.9 would misread the record without it, and so must refuse the record


def loads_old_pickles(cls: C) -> C:
    """For a slotted attrs class: give its added fields their defaults, when a pickle from before lacks them."""
    set_state = cls.__setstate__  # type: ignore[attr-defined]

    def __setstate__(self: Any, state: Any) -> None:
        for each in fields(type(self)):
            if ADDED in each.metadata:
                is_made = isinstance(each.default, Factory)  # type: ignore[arg-type]
                object.__setattr__(self, each.name, each.default.factory() if is_made else each.default)
        set_state(self, state)

    cls.__setstate__ = __setstate__  # type: ignore[attr-defined]
    return cls
