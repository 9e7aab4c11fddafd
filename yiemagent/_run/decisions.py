"""Pausing a batch for approval, and applying what people then decide."""

import secrets
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from attrs import evolve

from ..approvals import Decision, as_decision, verdict_of
from ..errors import ConflictError
from ..messages import AgentToolCall, AssistantMessage
from ..run import RunContext, raise_if_aborted
from ..tools._lifecycle import CallSite, prepare_call
from ..tools.definition import AgentTool
from ..tools.outcomes import ImmediateOutcome, UnapprovedToolCall
from ..tools.state import AgentContext
from .steps import Pause


def pause_for(waiting: Iterable[UnapprovedToolCall], decided: Mapping[str, Decision]) -> Pause:
    """Each waiting call gets an id of ours, as a model may use its own again, and a stale click must not match."""
    reasons = {each.tool_call.id: each.reason for each in waiting}
    return Pause(
        pending={secrets.token_hex(12): call_id for call_id in reasons},
        decided={call_id: verdict_of(decision) for call_id, decision in decided.items()},
        decisions=dict(decided),
        reasons={call_id: reason for call_id, reason in reasons.items() if reason},
        since=datetime.now(UTC).isoformat(),
    )


def decisions_for(pause: Pause, given: Mapping[str, Decision]) -> dict[str, Decision]:
    """By call id: the decisions of earlier rounds, and those just given."""
    earlier = {call_id: as_decision(verdict) for call_id, verdict in pause.decided.items()} | pause.decisions
    return earlier | {pause.pending[key]: decision for key, decision in given.items()}


def edited(call: AgentToolCall, decision: Decision | None) -> AgentToolCall:
    """The call as it is to run. History keeps the model's own, and the decision."""
    return call if decision is None or decision.arguments is None else evolve(call, arguments=decision.arguments)


def check_edit(call: AgentToolCall, decision: Decision | None, tools: Mapping[str, AgentTool], run: RunContext) -> None:
    """Raise if a person's arguments would not pass as the model's. The mistake is theirs to mend, not the model's."""
    if decision is not None and decision.arguments is not None:
        without_hooks = CallSite(AssistantMessage(), AgentContext(tools=tools))
        outcome = prepare_call(edited(call, decision), without_hooks, run)
        raise_if_aborted(run.signal)
        if isinstance(outcome, ImmediateOutcome):
            raise ConflictError(f"The edited call to {call.name} cannot run, so it still waits. {outcome.result.text}")
