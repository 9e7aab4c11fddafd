"""Calls that wait for a value, a time or an agent below. Most hold alike with no store, under `open`, and stored."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import partial, wraps

import pytest

from tests.support.agents import WAIT, Gate, assert_acceptable, assert_balanced, echo, texts, until, using
from tests.support.stores import Proxy, answer, around_writes, history, nobody, say, there, workers
from yiemagent import (
    AgentBusyError,
    AgentError,
    AgentToolResult,
    ApprovalPendingError,
    Approve,
    BeforeToolCallResult,
    BudgetError,
    ConflictError,
    Deny,
    LimitError,
    Limits,
    LLMError,
    LLMUsage,
    Resolve,
    RunContext,
    ToolExecEndEvent,
    Wait,
    YiemAgent,
    agent_tool,
    ask_agent,
    follow_up,
    resume_agent,
    take_response,
    tool,
)
from yiemagent.mcp import wsgi_app
from yiemagent.sessions import Budget, MemoryStore, Sessions, StoreError
from yiemagent.testing import ScriptedModel, tool_call


def calling(*calls):
    """A model that makes these calls for each question, and then reads out their results."""

    def model(request):
        assert_acceptable(request)
        last = request["messages"][-1]
        if last["role"] == "tool":
            return using(" | ".join(texts(request, "tool")[-len(calls) :]), 1, 0)
        if texts(request, "user")[-1] == "Thanks.":
            return "Welcome."
        return using({"content": [each["content"][0] for each in calls]}, 1, 0)

    return model


class Desk:
    """One conversation, reached in one of the three ways. With a store, each step has a new agent."""

    def __init__(self, way, model, store=None, budget=None, **options):
        self.way = way
        self._agent = YiemAgent(model, **options)
        self.sessions = workers(store or MemoryStore(), model, wake=nobody, budget=budget, **options)

    @contextmanager
    def agent(self):
        if self.way == "memory":
            yield self._agent
        else:
            with self.sessions.open("s") as agent:
                yield agent

    def _worked(self, ticket):
        self.sessions.work("s")
        return take_response(ticket, 0)

    def ask(self, text="Go."):
        if self.way == "stored":
            self.sessions.recover()
            return self._worked(self.sessions.prompt("s", text))
        with self.agent() as agent:
            return ask_agent(agent, text)

    def answer(self, decisions):
        if self.way == "stored":
            return self._worked(self.sessions.decide("s", decisions))
        with self.agent() as agent:
            return resume_agent(agent, decisions)

    def try_again(self):
        if self.way == "stored":
            (failed,) = self.sessions.runs(state="failed")
            return self._worked(self.sessions.retry("s", failed.request_id))
        with self.agent() as agent:
            return resume_agent(agent)

    @property
    def messages(self):
        return self._agent.messages if self.way == "memory" else self.sessions.history("s")

    @property
    def pending(self):
        return tuple(self._agent.pending if self.way == "memory" else self.sessions.pending())


@pytest.fixture(params=["memory", "open", "stored"])
def way(request):
    return request.param


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    def ask(question: str, run: RunContext, seconds: float | None = None) -> Wait:
        ran.append(run.call_key)
        return Wait({"question": question}, answer_type=int, timeout=seconds)

    def sleep() -> Wait:
        return Wait(timeout=timedelta(0), default="Rested.")

    def refund(euros: int) -> str:
        ran.append(euros)
        return f"Paid {euros}."

    late = tool(refund, name="late_refund", needs_approval=True, approval_timeout=0)
    return [
        ask,
        sleep,
        tool(refund, needs_approval=True),
        late,
        tool(lambda: ran.append("look") or "Seen.", name="look"),
    ]


ASK, LOOK, REFUND = tool_call("ask", question="How many?"), tool_call("look"), tool_call("refund", euros=90)


def test_the_rest_of_the_batch_runs_and_the_answer_becomes_the_result(way, tools, ran):
    desk = Desk(way, calling(ASK, LOOK), tools=tools)
    response = desk.ask()
    (call,) = response.pending
    assert (response.stop_reason, ran, desk.pending) == ("waiting", [call.id, "look"], (call,))
    assert (call.kind, call.info, call.deadline, call.via) == ("wait", {"question": "How many?"}, None, ())
    assert desk.answer({call.id: Resolve("6", by="ann")}).text == "6 | Seen."
    decision = desk.messages[2].decision
    assert (decision.by, decision.resolved, ran, desk.pending) == ("ann", True, [call.id, "look"], ())


@pytest.mark.parametrize("wrong", [Resolve("six"), Resolve(None), Resolve([6]), True, Approve({"question": "?"}), "6"])
def test_an_answer_that_does_not_fit_changes_nothing(way, tools, wrong):
    desk = Desk(way, calling(ASK), tools=tools)
    (call,) = desk.ask().pending
    with pytest.raises(ConflictError, match=r"answer_type|waits for a value"):
        desk.answer({call.id: wrong})
    with pytest.raises(ConflictError, match="Not pending"):
        desk.answer({"unknown": Resolve(6)})
    assert desk.pending == (call,) and desk.answer({call.id: Resolve(6)}).text == "6"


@dataclass
class Delivery:
    day: date
    bottles: int = 1


@pytest.mark.parametrize(("value", "fits"), [({"day": "2027-01-04"}, True), ({"day": "soon"}, False), ({}, False)])
def test_an_answer_may_be_a_record(value, fits):
    desk = Desk("stored", calling(tool_call("when")), tools=[tool(lambda: Wait(answer_type=Delivery), name="when")])
    (call,) = desk.ask().pending
    if fits:
        assert json.loads(desk.answer({call.id: Resolve(value)}).text) == value
    else:
        with pytest.raises(ConflictError, match="day"):
            desk.answer({call.id: Resolve(value)})


def test_a_value_is_no_approval_and_a_denial_ends_a_wait(way, tools, ran):
    desk = Desk(way, calling(REFUND, ASK), tools=tools)
    (approval,) = desk.ask().pending
    with pytest.raises(ConflictError, match="waits for an approval"):
        desk.answer({approval.id: Resolve(True)})
    (wait,) = desk.answer({approval.id: True}).pending
    assert desk.answer({wait.id: Deny("Not saying.")}).text.endswith("refused: Not saying.")
    assert (ran, desk.messages[3].is_error) == ([90, wait.id], True)


def test_a_value_passes_the_after_hook_and_the_limit_and_is_kept_only_so(way):
    def mask(call):
        assert call.args == {"about": "card"}
        return AgentToolResult(call.result.text.replace("4111", "****"))

    fetch = tool(lambda about="card": Wait(), name="fetch")
    desk = Desk(
        way, calling(tool_call("fetch")), tools=[fetch], after_tool_call=mask, limits=Limits(max_result_chars=9)
    )
    text = desk.answer({desk.ask().pending[0].id: Resolve("4111 " * 99)}).text
    assert text.startswith("**** ****[Result cut") and desk.messages[2].decision.value is None


def test_answers_come_one_at_a_time_and_nothing_runs_until_the_last(way, tools, ran):
    desk = Desk(way, calling(REFUND, tool_call("refund", euros=5), tool_call("refund", euros=1)), tools=tools)
    first, second, third = desk.ask().pending
    with pytest.raises(ConflictError, match="cannot run"):
        desk.answer({first.id: Approve({"euros": "lots"})})
    response = desk.answer({first.id: Approve({"euros": 9}), third.id: False})
    assert (response.stop_reason, response.pending, desk.pending, ran) == ("needs_approval", (second,), (second,), [])
    with pytest.raises(ConflictError):
        desk.answer({first.id: False})
    assert desk.answer({second.id: True}).stop_reason == "end_turn" and ran == [9, 5]


def test_the_same_answer_again_is_harmless_and_another_is_refused(way, tools):
    desk = Desk(way, calling(ASK), tools=tools)
    (call,) = desk.ask().pending
    first, again = (desk.answer({call.id: Resolve(6, by="ann")}) for _ in range(2))
    assert (first.replayed, again.replayed, again.text, again.usage, len(desk.messages)) == (0, 1, "6", LLMUsage(), 4)
    for other in (Resolve(7, by="ann"), Resolve(6, by="bo")):
        with pytest.raises(ConflictError):
            desk.answer({call.id: other})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (tool_call("sleep"), "Rested."),
        (tool_call("ask", question="?", seconds=0), "no answer came"),
        (tool_call("late_refund", euros=90), "its approval expired"),
    ],
)
def test_at_its_deadline_a_wait_ends_and_a_late_answer_is_refused(way, tools, ran, call, words):
    desk = Desk(way, calling(call), tools=tools)
    (pending,) = desk.ask().pending
    time.sleep(0.002)  # SQLite's clock counts in milliseconds
    with pytest.raises(ConflictError, match="too late"):
        desk.answer({pending.id: True if pending.kind == "approval" else Resolve(6)})
    assert desk.ask("Thanks.").text == "Welcome."
    result = desk.messages[2]
    assert words in result.text and words in desk.messages[3].text and result.decision.expired and 90 not in ran


@pytest.mark.parametrize("second_way", ["open", "stored"])
def test_an_answer_is_the_same_in_any_order_of_its_keys_and_by_either_way(second_way):
    desk = Desk("open", calling(tool_call("hook")), tools=[tool(lambda: Wait(), name="hook")])
    (call,) = desk.ask().pending
    desk.answer({call.id: Resolve({"a": 1, "b": 2})})
    desk.way = second_way
    assert desk.answer({call.id: Resolve({"b": 2, "a": 1})}).replayed and len(desk.messages) == 4


def test_a_model_that_sleeps_again_and_again_stops_at_max_turns_unless_somebody_answers(tools):
    sleep = tool_call("sleep")
    model = ScriptedModel(sleep, sleep, ASK, *[sleep] * 9)
    desk = Desk("stored", model, tools=tools, limits=Limits(max_turns=3))

    def turns_until_it_rests():
        while time.sleep(0.002) or desk.sessions.recover():
            desk.sessions.work("s")
        return len(model.requests)

    desk.ask()
    assert turns_until_it_rests() == 3
    desk.answer({desk.pending[0].id: Resolve(6)})
    assert turns_until_it_rests() == 6 and "max_turns" in json.dumps(desk.sessions.export("s")["jobs"][-1])


def test_with_no_store_a_queued_message_stays_behind_a_wait_and_an_ask_is_refused(tools):
    agent = YiemAgent(calling(ASK), tools=tools)
    (call,) = ask_agent(agent, "Go.").pending
    with pytest.raises(ApprovalPendingError):
        ask_agent(agent, "Thanks.")
    ticket = follow_up(agent, "Thanks.")
    assert resume_agent(agent).pending == (call,) and not ticket.done
    resume_agent(agent, {call.id: Resolve(6)})
    assert take_response(ticket, WAIT).text == "Welcome."


def test_with_no_store_a_queued_message_finds_the_deadline_applied(tools):
    agent = YiemAgent(calling(tool_call("sleep")), tools=tools)
    ask_agent(agent, "Go.")
    assert take_response(follow_up(agent, "Thanks."), WAIT).text == "Welcome." and agent.messages[3].text == "Rested."


def test_a_call_that_waits_ends_for_now_and_starts_again_with_its_answer(tools):
    events = []
    desk = Desk("memory", calling(ASK), tools=tools, event_sink=events.append)
    desk.answer({desk.ask().pending[0].id: Resolve(6)})
    assert_balanced(events)
    ends = [(each.is_waiting, each.is_error, each.result.text) for each in events if isinstance(each, ToolExecEndEvent)]
    assert ends == [(True, False, ""), (False, False, "6")]


@pytest.mark.parametrize(
    "given", [{"timeout": -1}, {"answer_type": object()}, {"info": "x" * 100_001}, {"default": id}]
)
def test_a_wait_that_cannot_be_stored_is_refused_where_it_is_made(given):
    with pytest.raises((TypeError, ValueError)):
        Wait(**given)


def test_a_tool_that_may_wait_is_not_served(tools):
    for each in (tools[0], agent_tool(lambda: YiemAgent(echo), name="billing", description="")):
        with pytest.raises(ValueError, match="may wait"):
            wsgi_app([each], name="shop", authenticate=bool)


# Agents inside


def nested(tools, *calls, **options):
    """Tools with which `front` asks `billing`, which asks `ledger`, which makes the calls."""
    ledger = agent_tool(lambda: YiemAgent(calling(*calls), tools=tools, **options), name="ledger", description="")
    inner = lambda run: YiemAgent(calling(tool_call("ledger", task="Do it.")), tools=[ledger])  # noqa: E731
    return [agent_tool(inner, name="billing", description="Refunds."), *tools]


BILLING = tool_call("billing", task="Refund order 7.")


def test_waits_two_agents_deep_are_the_outer_runs_and_nothing_repeats(way, tools, ran):
    desk = Desk(way, calling(BILLING, ASK), tools=nested(tools, REFUND, LOOK, ASK))
    response = desk.ask()
    approval, own = response.pending
    assert (response.stop_reason, approval.via, own.via) == ("needs_approval", ("billing", "ledger"), ())
    assert (approval.tool_call.name, approval.tool_call.arguments, desk.pending) == (
        "refund",
        {"euros": 90},
        (approval, own),
    )
    with pytest.raises(ConflictError, match="cannot run"):
        desk.answer({approval.id: Approve({"euros": "lots"}), own.id: Resolve(1)})
    responses = [response, desk.answer({approval.id: Approve({"euros": 9}), own.id: Resolve(1)})]
    (deep,) = responses[-1].pending
    responses.append(desk.answer({deep.id: Resolve(2)}))
    assert responses[-1].text.endswith("Paid 9. | Seen. | 2 | 1") and ran == [own.id, 9, "look", deep.id]
    assert sum(each.usage.input_tokens for each in responses) == 6 and len(desk.messages) == 5


def test_an_inner_call_goes_on_waiting_while_its_agents_tool_is_missing(tools, ran):
    store = MemoryStore()
    desk = Desk("stored", calling(BILLING), store, tools=nested(tools, REFUND))
    (call,) = desk.ask().pending
    assert Desk("stored", calling(BILLING), store).answer({call.id: True}).pending == desk.pending == (call,)
    assert desk.answer({call.id: True}).text == "Paid 90." and ran == [90]


def test_an_inner_approval_expires(way, tools, ran):
    desk = Desk(way, calling(BILLING), tools=nested(tools, tool_call("late_refund", euros=90)))
    desk.ask()
    time.sleep(0.002)
    assert desk.ask("Thanks.").text == "Welcome." and "expired" in desk.messages[2].text and not ran


def test_an_inner_agent_has_the_outer_deps_and_its_failure_is_the_outer_runs():
    def factory(run):
        return YiemAgent(ScriptedModel(LLMError(f"No model for {run.deps}", status=400)))

    agent = YiemAgent(calling(BILLING), tools=[agent_tool(factory, name="billing", description="")])
    with pytest.raises(LLMError, match="No model for ann") as raised:
        ask_agent(agent, "Go.", deps="ann")
    assert raised.value.__notes__ == ["It came from the agent of the tool billing."]
    assert ask_agent(agent, "Thanks.").text == "Welcome." and "may have run" in agent.messages[2].text


@pytest.mark.parametrize("when", ["in its first turn", "in its factory after the decision", "after the refund"])
def test_a_run_whose_inner_agent_failed_goes_on_inside_it_and_pays_once(way, tools, ran, when):
    def fail_once(now):
        if now == when and not failures:
            failures.append(now)
            raise LLMError("The key has expired.", status=401)

    def model(request):
        fail_once("after the refund" if ran else "in its first turn")
        return calling(REFUND)(request)

    def ledger():
        if approvals:
            fail_once("in its factory after the decision")
        return YiemAgent(model, tools=tools)

    def despite_the_failure(step):
        try:
            return step()
        except LLMError:
            return desk.try_again()

    failures, approvals, events = [], [], []
    below = [agent_tool(ledger, name="ledger", description="")]
    billing = agent_tool(
        lambda: YiemAgent(calling(tool_call("ledger", task="Do it.")), tools=below), name="billing", description=""
    )
    desk = Desk(way, calling(BILLING), tools=[billing], event_sink=events.append)
    approvals += despite_the_failure(desk.ask).pending
    response = despite_the_failure(lambda: desk.answer({approvals[0].id: True}))
    assert (response.text, ran, failures) == ("Paid 90.", [90], [when])
    assert [each.role for each in desk.messages] == ["user", "assistant", "tool", "assistant"]
    assert_balanced(events)


@pytest.mark.parametrize("turns", [1, 2, 3, 4, 5])
def test_a_budget_that_stops_an_inner_agent_costs_it_nothing_that_it_has_done(tools, ran, turns):
    budgets = [Budget(tokens=turns)]
    desk = Desk("stored", calling(BILLING), tools=nested(tools, LOOK), budget=lambda owner: budgets[0])
    with pytest.raises(BudgetError):
        desk.ask()
    budgets[0] = None
    assert (desk.try_again().text, ran) == ("Seen.", ["look"])
    assert sum(each.usage.input_tokens for each in desk.sessions.spend()) == 6


def test_a_call_that_runs_beside_a_failing_inner_agent_keeps_its_result():
    def fail(request):
        assert is_paying.wait(WAIT)
        raise LLMError("No.", status=400)

    def pay(run: RunContext) -> str:
        is_paying.set()
        return "Stopped." if run.signal.wait(0.3) else "Paid."

    is_paying, model = threading.Event(), ScriptedModel(fail, "Billed.")
    billing = agent_tool(lambda: YiemAgent(model), name="billing", description="")
    agent = YiemAgent(calling(BILLING, tool_call("pay")), tools=[billing, pay], parallel_tool_execute=True)
    with pytest.raises(LLMError):
        ask_agent(agent, "Go.")
    assert resume_agent(agent).text == "Billed. | Paid."


@pytest.mark.parametrize("parallel", [False, True])
def test_a_wait_beside_a_failing_inner_agent_stays_and_its_answer_lets_both_go_on(way, tools, parallel):
    model = ScriptedModel(LLMError("No.", status=400), "Billed.")
    billing = agent_tool(lambda: YiemAgent(model), name="billing", description="")
    desk = Desk(way, calling(ASK, BILLING), tools=[billing, *tools], parallel_tool_execute=parallel)
    (question,) = desk.ask().pending
    assert desk.answer({question.id: Resolve(6)}).text == "6 | Billed."


def test_after_a_new_message_the_model_is_told_what_a_failed_inner_agent_had_done(way, tools):
    model = ScriptedModel(REFUND, LLMError("No.", status=400))
    ledger = agent_tool(lambda: YiemAgent(model, tools=tools), name="ledger", description="")
    below = calling(tool_call("ledger", task="Do it."))
    billing = agent_tool(lambda: YiemAgent(below, tools=[ledger]), name="billing", description="")
    desk = Desk(way, calling(BILLING), tools=[billing])
    with pytest.raises(LLMError):
        desk.answer({desk.ask().pending[0].id: Approve(by="manager")})
    assert desk.ask("Thanks.").text == "Welcome."
    result = desk.messages[2]
    assert result.is_error and result.text.endswith("had succeeded, and must not be repeated: refund.")
    assert [(each["via"], each["by"]) for each in result.details["decisions"]] == [(["billing", "ledger"], "manager")]


def test_who_decided_an_inner_call_is_in_the_details_of_the_outer_result(way, tools):
    desk = Desk(way, calling(BILLING), tools=nested(tools, REFUND))
    desk.answer({desk.ask().pending[0].id: Approve({"euros": 9}, by="manager")})
    (decision,) = desk.messages[2].details["decisions"]
    expected = {"tool_name": "refund", "via": ["billing", "ledger"], "by": "manager", "arguments": {"euros": 9}}
    assert decision.items() >= expected.items() and decision["approved"]
    assert datetime.fromisoformat(decision["at"]) <= datetime.now(UTC)


def test_agents_that_call_themselves_stop_at_a_depth():
    def factory():
        return YiemAgent(calling(BILLING), tools=[agent_tool(factory, name="billing", description="")])

    assert "nested 8 deep" in ask_agent(factory(), "Go.").text


def test_inner_agents_in_parallel_both_wait(way, tools, ran):
    desk = Desk(
        way,
        calling(BILLING, tool_call("billing", task="And 8.")),
        tools=nested(tools, REFUND),
        parallel_tool_execute=True,
    )
    pending = desk.ask().pending
    assert desk.answer({each.id: True for each in pending}).text == "Paid 90. | Paid 90." and ran == [90, 90]


class DiedError(BaseException):
    pass


def with_a_death_at_each_write(model, answers, **options):
    """Yields the sessions of a conversation whose worker died at one write, before or after it landed."""
    for landed in (False, True):
        for number in range(1, 99):
            store, writes = MemoryStore(), []

            def write(change, let_through, number=number, landed=landed, writes=writes, store=store):
                writes.append(change)
                if len(writes) == number and landed:
                    let_through()
                if len(writes) >= number and is_doomed:  # noqa: B023
                    raise DiedError
                return let_through()

            is_doomed = True
            sessions = workers(around_writes(store, write), model, wake=nobody, **options)
            sessions.prompt("s", "Go.")
            while store.poll(["s"])["s"].has_work or sessions.pending():
                try:
                    sessions.work("s")
                except DiedError:
                    is_doomed = False
                    store._write("UPDATE yiemagent_sessions SET held_until = 0, holder = NULL")
                    continue
                for call in sessions.pending():
                    sessions.decide("s", {call.id: answers[call.kind]})
            yield sessions
            if is_doomed:  # the run has no more writes than that
                break


def test_after_a_death_at_any_write_every_wait_ends_once_and_a_repeatable_call_has_its_key_again(ran):
    def once(run: RunContext, euros: int) -> str:
        paid.setdefault(run.call_key, euros)
        return "Paid."

    def ask(run: RunContext) -> Wait:
        return Wait()

    def cap(call):
        return BeforeToolCallResult(block=bool(paid) and call.tool_call.name == "refund", reason="Only one.")

    paid, count = {}, 0
    inner = [tool(once, name="refund", needs_approval=True, repeatable=True), tool(ask, repeatable=True)]
    tools = nested(inner, REFUND, tool_call("ask"), before_tool_call=cap)
    for sessions in with_a_death_at_each_write(
        calling(BILLING), {"approval": True, "wait": Resolve("Yes.")}, tools=tools
    ):
        assert (history(sessions)[-1], list(paid.values())) == ("Paid. | Yes.", [90])
        paid.clear()
        count += 1
    assert count > 30


def test_an_outage_at_any_write_of_an_inner_agent_is_no_result_of_its_tool(monkeypatch):
    def write(change, let_through):
        writes.append(change)
        if len(writes) == failing:
            raise StoreError("The connection was lost.")
        return let_through()

    monkeypatch.setattr("yiemagent.sessions._lease.Lease.can_hold", False)  # as when the outage has lasted a lease
    tools = nested([tool(lambda: "Seen.", name="look", repeatable=True)], LOOK)
    for failing in range(1, 99):
        writes = []
        sessions = workers(around_writes(MemoryStore(), write), calling(BILLING), wake=nobody, tools=tools)
        ticket = sessions.prompt("s", "Go.")
        while not ticket.done:
            with suppress(StoreError):
                sessions.work("s")
        assert answer(ticket) == "Seen."
        if len(writes) < failing:
            break
    assert failing > 10


def test_after_a_death_watchers_are_told_nothing_else_of_a_call_than_the_model_is(tools):
    for sessions in with_a_death_at_each_write(calling(LOOK, ASK), {"wait": Resolve(6)}, tools=tools):
        first = sessions.ticket("s", sessions.export("s")["jobs"][0]["request_id"])
        ends = [each for each in sessions.watch("s", after=first) if isinstance(each, ToolExecEndEvent)]
        assert {each.result.text for each in ends if not each.is_waiting} <= set(history(sessions))


def test_a_call_that_may_have_run_is_refused_for_the_rest_of_the_run(ran):
    def pay(euros: int, note: str = "") -> str:
        ran.append(euros)
        if len(ran) == 1:
            raise SystemExit
        return "Paid."

    again = [tool_call("pay", euros="5", note=""), tool_call("pay", euros=6)]
    model = ScriptedModel(tool_call("pay", euros=5), again, "Sorry.", tool_call("pay", euros=5), "Paid.")
    sessions = workers(MemoryStore(), model, wake=nobody, tools=[pay])
    sessions.prompt("s", "Pay.")
    with pytest.raises(SystemExit):
        sessions.work("s")
    sessions.follow_up("s", "It did not go through. Pay.")
    sessions.work("s")
    assert ran == [5, 6, 5] and "could do it twice" in history(sessions)[4]


# In a store


def test_an_answer_that_comes_before_its_tool_has_returned_is_kept(store):
    def export(run: RunContext) -> Wait:
        webhook = there(store, wake=nobody).of("ann")
        tickets.extend(webhook.decide("s", {run.call_key: Resolve("orders.csv")}) for _ in range(2))
        for sessions, value in ((webhook, "other.csv"), (there(store).of("bo"), "orders.csv")):
            with pytest.raises(ConflictError):
                sessions.decide("s", {run.call_key: Resolve(value)})
        return Wait(timeout=0)

    tickets, seen = [], []
    model = calling(tool_call("export"))
    sessions = workers(store, lambda request, run: seen.append(run.deps) or model(request), tools=[export]).of("ann")
    assert take_response(sessions.prompt("s", "Go.", deps=7), WAIT).pending[0].owner == "ann"
    assert tickets[0] == tickets[1] and (answer(tickets[0]), seen) == ("orders.csv", [7, 7])


def test_an_early_answer_that_does_not_fit_leaves_the_call_waiting(store):
    def export(run: RunContext) -> Wait:
        tickets.append(sessions.decide("s", {run.call_key: Resolve("six")}))
        return Wait(answer_type=int)

    tickets, sessions = [], workers(store, calling(tool_call("export")), tools=[export])
    (call,) = take_response(sessions.prompt("s", "Go."), WAIT).pending
    with pytest.raises(ConflictError, match="answer_type"):
        answer(tickets[0])
    assert answer(sessions.decide("s", {call.id: Resolve(6)})) == "6"


def test_of_an_answer_and_its_deadline_exactly_one_wins(store, tools):
    sessions = workers(store, calling(tool_call("ask", question="?", seconds=0.15)), wake=nobody, tools=tools)
    outcomes = set()

    def race(number):
        name = str(number)
        ticket = sessions.prompt(name, "Go.")
        sessions.work(name)
        (call,) = take_response(ticket, 0).pending
        time.sleep(max((call.deadline - datetime.now(UTC)).total_seconds() + (number - 6) * 0.005, 0))
        try:
            sessions.decide(name, {call.id: Resolve(6)})
            expected = "6"
        except ConflictError:
            expected = "The tool ran, but no answer came before its deadline."
        until(lambda: sessions.work(name) and len(sessions.history(name)) > 2)
        assert history(sessions, name)[2:] == [expected] * 2
        assert [each["state"] for each in sessions.export(name)["jobs"]] == ["done", "done"]
        outcomes.add(expected)

    with ThreadPoolExecutor(12) as pool:
        races = [pool.submit(race, number) for number in range(12)]
        while not all(each.done() for each in races):
            sessions.recover()
            time.sleep(0.002)
    assert [each.result() for each in races] and outcomes


@pytest.mark.parametrize("other_way", ["stored", "open"])
def test_of_two_peoples_answers_exactly_one_wins(store, tools, other_way):
    def give(name, number):
        start.wait()
        try:
            if number % 2 and other_way == "open":
                with sessions.open(name) as agent:
                    return resume_agent(agent, {call.id: Resolve(number)}).text
            return answer(sessions.decide(name, {call.id: Resolve(number)}))
        except ConflictError:
            return None

    sessions, start = workers(store, calling(ASK), tools=tools), threading.Barrier(4)
    for name in "abc":
        (call,) = take_response(sessions.prompt(name, "Go."), WAIT).pending
        with ThreadPoolExecutor(4) as pool:
            (winner,) = filter(None, pool.map(give, name * 4, range(4)))
        assert history(sessions, name)[2:] == [winner] * 2
        assert "failed" not in [each["state"] for each in sessions.export(name)["jobs"]]


def test_an_answer_whose_run_failed_before_it_was_used_can_be_given_again(tools):
    def load_deps(pk):
        if failures:
            raise failures.pop()
        return pk

    failures, sessions = [], workers(MemoryStore(), calling(ASK), tools=tools, load_deps=load_deps)
    (call,) = take_response(sessions.prompt("s", "Go.", deps=1), WAIT).pending
    failures.append(OSError("The database is away."))
    with pytest.raises(AgentError, match="is away"):
        answer(sessions.decide("s", {call.id: Resolve(6)}))
    assert sessions.pending() == [call]
    assert answer(sessions.decide("s", {call.id: Resolve(6)})) == "6"


def test_a_keyword_that_the_factory_does_not_take_is_refused_before_the_answer_is_stored(tools):
    model = calling(ASK)
    sessions = Sessions(lambda tone="": YiemAgent(model, tools=tools), MemoryStore())
    (call,) = take_response(sessions.prompt("s", "Go."), WAIT).pending
    with pytest.raises(TypeError, match="go to the factory, which got an unexpected keyword argument 'by'"):
        sessions.decide("s", {call.id: Resolve(6)}, by="ann")
    assert sessions.pending() == [call]
    assert answer(sessions.decide("s", {call.id: Resolve(6)}, tone="dry")) == "6"


def test_an_answer_that_comes_before_its_wait_has_its_keywords_checked_too():
    def export(run: RunContext) -> Wait:
        try:
            sessions.decide("s", {run.call_key: Resolve(6)}, by="ann")
        except TypeError:
            sessions.decide("s", {run.call_key: Resolve(7)}, request_id="again")
        return Wait()

    sessions = Sessions(lambda: YiemAgent(calling(tool_call("export")), tools=[export]), MemoryStore())
    take_response(sessions.prompt("s", "Go."), WAIT)
    assert answer(sessions.ticket("s", "again")) == "7"


def test_a_factory_that_wraps_another_is_given_keywords_of_its_own(tools):
    def plain():
        return YiemAgent(calling(ASK), tools=tools)

    sessions = Sessions(wraps(plain)(lambda tenant="": plain()), MemoryStore())
    (call,) = take_response(sessions.prompt("s", "Go."), WAIT).pending
    assert answer(sessions.decide("s", {call.id: Resolve(6)}, tenant="a")) == "6"


def test_only_a_limit_that_a_resume_gets_past_advises_one():
    def going_round():
        look = tool(lambda: "Seen.", name="look")
        return YiemAgent(lambda request: tool_call("look"), tools=[look], limits=Limits(max_turns=2))

    with pytest.raises(LimitError, match=r"max_turns=2 .* or go on with resume_agent"):
        ask_agent(going_round(), "Go.")

    def delegate(run: RunContext) -> str:
        with pytest.raises(LimitError) as caught:
            ask_agent(going_round(), "Go.", parent=run)
        return str(caught.value)

    assert "resume_agent" in ask_agent(YiemAgent(calling(tool_call("delegate")), tools=[delegate]), "Go.").text
    inner = agent_tool(going_round, name="inner", description="")
    outer = YiemAgent(ScriptedModel(tool_call("inner", task="Go.")), tools=[inner])
    for go in (partial(ask_agent, outer, "Go."), partial(resume_agent, outer)):
        with pytest.raises(LimitError, match=r"max_turns=2 with no answer. Raise it in Limits\."):
            go()


def test_a_deadline_whose_run_fails_still_ends_the_wait(tools):
    sessions = workers(MemoryStore(), calling(tool_call("sleep")), wake=nobody, tools=tools)
    say(sessions, "Go.", deps=object())  # which no worker can have
    time.sleep(0.002)
    assert sessions.recover() == 1 and sessions.work("s") and (sessions.pending(), sessions.recover()) == ([], 0)
    assert say(sessions, "Thanks.").text == "Welcome."


def test_a_deadline_and_a_schedule_come_due_in_the_process_that_stored_them_without_a_sweep(store, tools):
    sessions = workers(store, calling(tool_call("ask", question="?", seconds=0.1)), lease=3600, tools=tools)
    sessions.prompt("s", "Go.")
    ticket = sessions.follow_up("s", "Thanks.", at=datetime.now(UTC) + timedelta(seconds=0.3))
    assert answer(ticket) == "Welcome." and "no answer came" in history(sessions)[2]


def test_abort_cancels_the_waits_at_any_depth_and_the_queue_goes_on(store, tools, ran):
    sessions = workers(store, calling(BILLING, ASK), tools=nested(tools, REFUND))
    pending = take_response(sessions.prompt("s", "Go."), WAIT).pending
    later = sessions.prompt("s", "Thanks.")
    assert sessions.abort("s") and sessions.pending() == []
    assert answer(later) == "Welcome." and "was cancelled" in history(sessions)[3] and 90 not in ran
    with pytest.raises(ConflictError):
        sessions.decide("s", {pending[0].id: True})


def test_the_inbox_comes_in_pages_by_kind_and_owner_and_reads_no_history(store, tools):
    sessions, expected = (
        workers(store, calling(BILLING, ASK), tools=nested(tools, REFUND, tool_call("refund", euros=1))),
        [],
    )
    for owner in ("ann", "bo", "ann"):
        expected += say(sessions.of(owner), "Go.", str(len(expected))).pending
    inbox = workers(Proxy(store, load=None, read_records=None, acquire=None))
    pages = [inbox.pending(limit=4)]
    while pages[-1]:
        pages.append(inbox.pending(limit=4, after=pages[-1][-1]))
    assert [[each.id for each in page] for page in pages] == [
        [e.id for e in expected[at : at + 4]] for at in (0, 4, 8, 12)
    ]
    assert inbox.of("ann").pending(kind="wait") == [expected[2], expected[8]] and inbox.of("bo").pending("0") == []
    assert inbox.of("bo").pending("3", kind="approval") == expected[3:5]
    for given in ({"kind": "question"}, {"limit": 0}, {"after": "x"}):
        with pytest.raises((TypeError, ValueError), match=next(iter(given))):
            inbox.pending(**given)


def test_scheduled_messages_hold_up_nothing_come_in_order_and_outlast_expire(store, monkeypatch):
    monkeypatch.setattr("yiemagent.sessions._runs.MAX_SCHEDULED", 3)
    sessions, now = workers(store, wake=nobody), datetime.now(UTC)
    far = sessions.follow_up("s", "far", at=now + timedelta(days=9))
    sessions.follow_up("s", "past", at=now - timedelta(days=1))
    assert sessions.work("s") and (sessions.waiting("s"), sessions.expire(0), far.done) == ([], 0, False)
    soon = datetime.now(UTC) + timedelta(seconds=1)
    tickets = [sessions.follow_up("s", str(number), at=soon + timedelta(microseconds=99 * number)) for number in (2, 1)]
    with pytest.raises(AgentBusyError, match="schedule"):
        sessions.follow_up("s", "one too many", at=soon + timedelta(days=1))
    with pytest.raises(TypeError, match="time zone"):
        sessions.follow_up("s", "naive", at=datetime.now())
    until(lambda: sessions.recover() >= 0 and sessions.work("s") and tickets[0].done, pause=0.05)
    assert history(sessions)[::2] == ["past", "1", "2"] and not far.done


def test_a_message_can_be_withdrawn_until_it_has_begun(store):
    gate = Gate()
    sessions = workers(store, ScriptedModel(gate.model, echo))
    running, queued, kept = (sessions.follow_up("s", text) for text in ("a", "withdrawn", "c"))
    scheduled = sessions.follow_up("s", "withdrawn" * 9000, at=datetime.now(UTC) + timedelta(days=1))
    gate.reached()
    ids = [each.request_id for each in (running, queued, scheduled)]
    assert [sessions.cancel("s", each) for each in (*ids, "unknown")] == [False, True, True, False]
    gate.open()
    assert answer(kept) == "re: c" and {take_response(each, 0).stop_reason for each in (queued, scheduled)} == {
        "aborted"
    }
    assert "withdrawn" not in json.dumps(sessions.export("s")) and not store._read("SELECT 1 FROM yiemagent_parts")


@pytest.mark.parametrize("lane", ["input", "joined"])
def test_a_message_that_is_withdrawn_as_a_worker_takes_it_up_does_not_run(store, lane):
    def cancel_first(change, write):
        if any(row.lane == lane and row.name == name for row in change.runs) and not cancelled:
            cancelled.append(sessions.cancel("s", "r"))
        return write()

    look, cancelled = tool(lambda: "Seen.", name="look"), []
    sessions = workers(around_writes(store, cancel_first), calling(LOOK), wake=nobody, tools=[look])
    if lane == "joined":
        sessions.prompt("s", "Go.")
    ticket = sessions.prompt("s", "withdrawn", request_id="r")
    name = store.read_runs("s")[-1].name
    last = sessions.follow_up("s", "Thanks.")
    assert sessions.work("s") and answer(last) == "Welcome." and cancelled == [True]
    assert take_response(ticket, 0).stop_reason == "aborted" and "withdrawn" not in history(sessions)
