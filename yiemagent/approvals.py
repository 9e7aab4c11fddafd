"""A person's word on a call that waits for approval."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, TypeAlias
from uuid import UUID

from attrs import field, frozen

from ._base.added import ESSENTIAL
from ._base.jsonable import to_jsonable
from ._base.sealed import seal, sealable


def _edited_arguments(arguments: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if not isinstance(arguments, Mapping | None):
        raise TypeError(f"Approve takes the call's new arguments as a dict, not {type(arguments).__name__}")
    return None if arguments is None else dict(to_jsonable(arguments))


def _who(by: str | int | UUID | None) -> str | int | None:
    if isinstance(by, UUID):
        return str(by)
    if isinstance(by, bool) or not isinstance(by, str | int | None):
        raise TypeError(f"by is stored, so it must be a name or an id, such as user.pk, not {type(by).__name__}")
    return by


def _reason(reason: object) -> str:
    """A form's empty field may be None, and a translated text may be lazy."""
    return "" if reason is None else str(reason)


@frozen
class Approve:
    """Lets a call run. `arguments`, if given, take the place of all the model's. `by` says who decided."""

    arguments: dict[str, Any] | None = field(default=None, converter=_edited_arguments)
    by: str | int | None = field(default=None, kw_only=True, converter=_who)


@frozen
class Deny:
    """Refuses a call. The model reads `reason`, but not `by`."""

    reason: str = field(default="", converter=_reason)
    by: str | int | None = field(default=None, kw_only=True, converter=_who)


DecisionLike: TypeAlias = bool | str | Approve | Deny


@sealable("arguments")
@frozen(kw_only=True)
class Decision:
    """The record of a decision, kept on the call's result. `arguments` is None unless they were edited."""

    approved: bool
    at: datetime = field(factory=lambda: datetime.now(UTC))
    by: Any = None
    reason: str = ""
    arguments: Any = field(default=None, metadata=ESSENTIAL)

    def __attrs_post_init__(self) -> None:
        seal(self, "arguments")


def as_decision(given: DecisionLike | Decision) -> Decision:
    match given:
        case Decision():
            return given
        case bool():
            return Decision(approved=given)
        case str():
            return Decision(approved=False, reason=given)
        case Approve():
            return Decision(approved=True, by=given.by, arguments=given.arguments)
        case Deny():
            return Decision(approved=False, by=given.by, reason=given.reason)
    raise TypeError(f"a decision is True, False, a reason, Approve(...) or Deny(...), not {given!r:.80}")


def verdict_of(decision: Decision) -> bool | str:
    """The decision in its plainest form: True, False, or the reason for a denial."""
    return decision.approved or decision.reason or False
