"""What one caller gives a run."""

import hashlib
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from attrs import astuple, field, frozen
from attrs.converters import optional

from .._base.jsonable import to_json
from ..errors import ApprovalPendingError, ConflictError
from ..messages import AssistantMessage, UserMessage
from .conversation import ConversationState
from .output import OutputType, as_output_type


def _options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, not {type(options).__name__}")
    if taken := options.keys() & {"messages", "tools"}:
        raise ValueError(f"options cannot set {min(taken)}; use prepare_context to change what is sent")
    return deepcopy(dict(options))


def _request_id(request_id: str | None) -> str | None:
    if request_id is not None and not (isinstance(request_id, str) and 0 < len(request_id) <= 256):
        raise ValueError(f"request_id must be a string of 1 to 256 characters, or None, not {request_id!r:.80}")
    return request_id


def _decisions(decisions: Mapping[str, bool | str] | None) -> dict[str, bool | str]:
    if not isinstance(decisions, Mapping | None):
        raise TypeError("decisions must be a dict from each pending call's id to True, False or a reason")
    for key, decision in (decisions or {}).items():
        if not isinstance(key, str) or not isinstance(decision, bool | str):
            raise TypeError(
                f"a decision is a pending call's id with True, False or a reason, not {key!r}: {decision!r}"
            )
    return dict(decisions or {})


@frozen
class RunInput:
    """A message with its options, checked and copied on the caller's thread. With no message, it resumes."""

    message: UserMessage | None
    deps: Any = None
    output: OutputType | None = field(default=None, converter=optional(as_output_type))
    request_id: str | None = field(default=None, converter=_request_id)
    options: dict[str, Any] = field(default=None, converter=_options)
    decisions: dict[str, bool | str] = field(default=None, converter=_decisions)
    fingerprint: str = field(init=False)

    @fingerprint.default
    def _fingerprint(self) -> str:
        """Tells a repeat of a request from another under the same id. It is stored, so its recipe must not change."""
        if self.request_id is None:
            return ""
        sent = sorted(self.decisions.items()) if self.message is None else [astuple(b) for b in self.message.content]
        return hashlib.sha256(to_json(sent).encode(errors="surrogatepass")).hexdigest()[:32]

    def may_pass_a_pause(self, conversation: ConversationState) -> bool:
        """A resume and a repeat add no message, so they need not wait for a pending decision."""
        request = conversation.requests.get(self.request_id or "")
        return self.message is None or (request is not None and request.answer is not None)

    def check_message(self, conversation: ConversationState) -> None:
        """Raise if the conversation cannot take this message now."""
        self.check_request_id(conversation)
        if conversation.pause is not None and not self.may_pass_a_pause(conversation):
            names = ", ".join(each.tool_call.name for each in conversation.pending)
            raise ApprovalPendingError(
                f"A decision is pending on: {names}. Give it with resume_agent, or drop the exchange with rewind_agent."
            )

    def check_request_id(self, conversation: ConversationState) -> None:
        request = conversation.requests.get(self.request_id or "")
        if request is not None and request.fingerprint != self.fingerprint:
            raise ConflictError(f"request_id {self.request_id!r} was used for something else. Give each its own id.")
        if request is not None and request.answer is None and self.request_id not in conversation.unanswered:
            raise ConflictError(
                f"The run of request_id {self.request_id!r} failed part way, and the conversation has moved on since. "
                "Sending it again could repeat what it did: check that, then send it under a new id."
            )

    def check_decisions(self, conversation: ConversationState) -> None:
        """Raise if this is a resume that does not fit what is pending. A repeat's decisions were used already."""
        if self.message is not None or self.request_id in conversation.requests:
            return
        pending = conversation.pause.pending.keys() if conversation.pause else set[str]()
        if unknown := self.decisions.keys() - pending:
            raise ConflictError(f"Not pending, so perhaps already decided: {', '.join(sorted(unknown))}.")
        if missing := pending - self.decisions.keys():
            raise ConflictError(f"Each pending call needs a decision. Missing: {', '.join(sorted(missing))}.")
        if not pending and (not conversation.messages or isinstance(conversation.messages[-1], AssistantMessage)):
            raise ConflictError("There is nothing to resume: no call is pending and no exchange is unfinished.")
