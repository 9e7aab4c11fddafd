"""Storing what a browser asked for, so that a post which comes twice, or to two workers at once, is sent only once.

Each request has a `request_id` that follows from the body and from what is stored. Two posts that race work out the
same one, and the store then gives both the same ticket.

The texts of the errors here reach the browser, so they name nothing of the server's.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from attrs import frozen

from ..._base.cancel import CancelScope
from ...api import Ticket, rewind_agent
from ...errors import AgentBusyError, ConflictError
from ...messages import UserMessage
from ...sessions import Sessions
from .exchanges import answer_id, digest, exchanges_of, find_exchange, last_exchange, marked
from .following import is_running
from .request import Decisions, Question

_LEASE_WAIT = 5  # seconds; a worker lets go of a conversation only just after its run's last event
_LOOK_AGAIN = 0.2  # seconds of that wait, after which we look whether a run has begun instead


@frozen
class Sender:
    """Sends to one chat. `kw` is for the factory, and `run_options` are `follow_up`'s own keywords."""

    _sessions: Sessions
    _chat_id: str
    _deps: Any
    _run_options: Mapping[str, Any]
    _kw: Mapping[str, Any]

    def send_question(self, question: Question) -> Ticket:
        """The ticket's `request_id` is the id of the answer."""
        version, ticket = self._latest(lambda number: answer_id(question.id, number))
        if question.kind == "new" and ticket is None:
            return self._send_new(question.message, question.id, 1)
        if question.kind == "new" or (ticket is not None and not ticket.done):
            return self._send(question.message, question.id, version)  # a repeat
        stored = find_exchange(self._sessions, self._chat_id, question.id)
        if stored is None or stored.question is None:  # the page tries again with a question that never got through
            return self._send_new(question.message, question.id, version + 1)
        if ticket is not None and self._was_done_already(question, stored.question, version):
            return ticket
        return self._ask_anew(
            question.message if question.kind == "edit" else stored.question, question.id, version + 1
        )

    def finished_ticket(self, question: Question) -> Ticket | None:
        """That of the question's latest version, if its run is over."""
        _, ticket = self._latest(lambda number: answer_id(question.id, number))
        return ticket if ticket is not None and ticket.done else None

    def _was_done_already(self, question: Question, stored: UserMessage, version: int) -> bool:
        if question.kind == "regenerate":
            return question.named_id in [answer_id(question.id, earlier) for earlier in range(version)]
        last = last_exchange(self._sessions, self._chat_id)
        return question.message.content == stored.content and last is not None and last.question_id == question.id

    def _latest(self, request_id_of: Callable[[int], str]) -> tuple[int, Ticket | None]:
        """The number and ticket of the last of a series of requests, or 0 and None."""
        latest, number = None, 0
        while (ticket := self._ticket(request_id_of(number + 1))) is not None:
            latest, number = ticket, number + 1
        return number, latest

    def _ticket(self, request_id: str) -> Ticket | None:
        try:
            return self._sessions.ticket(self._chat_id, request_id)
        except ConflictError:
            return None

    def _send_new(self, message: UserMessage, question_id: str, version: int) -> Ticket:
        # It could wait behind the decision. But the SDK looks for decisions to send only in its last message.
        if self._sessions.pending(self._chat_id) and self._ticket(answer_id(question_id, version)) is None:
            raise ConflictError("A decision is pending. Approve or deny first.")
        return self._send(message, question_id, version)

    def _send(self, message: UserMessage, question_id: str, version: int) -> Ticket:
        try:
            # Not `prompt`, which may join the run under way: the SDK wants an answer of its own for each question.
            return self._sessions.follow_up(
                self._chat_id,
                marked(message, question_id, version),
                request_id=answer_id(question_id, version),
                deps=self._deps,
                **self._run_options,
                **self._kw,
            )
        except AgentBusyError as error:
            raise ConflictError("Too many messages are waiting. Send this one again later.") from error
        except ConflictError as error:
            raise ConflictError("Another message was already sent under this id.") from error

    def _ask_anew(self, message: UserMessage, question_id: str, version: int) -> Ticket:
        """Drop a question's exchange and all after it, and ask anew."""
        patience = CancelScope(_LEASE_WAIT)
        while self._is_idle() and not patience.expired:
            with suppress(AgentBusyError):
                return self._rewind_and_send(message, question_id, version)
        if self._ticket(answer_id(question_id, version)) is None:
            raise ConflictError("An answer is under way. Wait for it, or stop it.")
        return self._send(message, question_id, version)  # it was busy with a twin of this very post

    def _is_idle(self) -> bool:
        return not is_running(self._sessions, self._chat_id) and not self._sessions.waiting(self._chat_id)

    def _rewind_and_send(self, message: UserMessage, question_id: str, version: int) -> Ticket:
        with self._sessions.open(self._chat_id, timeout=_LOOK_AGAIN, **self._kw) as agent:
            if self._ticket(answer_id(question_id, version)) is not None:  # a twin had the lease before us
                return self._send(message, question_id, version)
            if not self._is_idle():
                raise AgentBusyError
            newest_first = [each.question_id for each in reversed(exchanges_of(agent.messages))]
            if question_id not in newest_first:
                raise ConflictError("That message is too far back to be answered again. Send it as a new one.")
            # The question is stored first, so that no failure can lose it. Its run cannot begin until we let go.
            ticket = self._send(message, question_id, version)
            rewind_agent(agent, newest_first.index(question_id) + 1)
            return ticket

    def send_decisions(self, given: Decisions) -> Ticket:
        series = f"decision-{digest(*sorted(given.by_pending_id))}"
        # In this order, a run that is done and yet left its calls pending is sure to have failed before it began.
        number, ticket = self._latest(lambda number: f"{series}-{number}")
        is_done = ticket is None or ticket.done
        pending = {call.id for call in self._sessions.pending(self._chat_id)}
        # If a hook has asked for a second round, the page sends the decisions of the first again.
        fresh = {key: decision for key, decision in given.by_pending_id.items() if key in pending}
        if fresh and len(fresh) < len(pending):
            raise ConflictError("Each call that waits needs a decision. Send them together.")
        if ticket is None or (is_done and fresh):
            number += 1
        decisions = fresh or given.by_pending_id
        try:
            return self._sessions.decide(
                self._chat_id, decisions, deps=self._deps, request_id=f"{series}-{number}", **self._kw
            )
        except ConflictError as error:
            raise ConflictError("This has already been decided, or is no longer waiting.") from error
