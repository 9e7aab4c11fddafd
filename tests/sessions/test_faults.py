"""Ordinary faults, none of which may stall a stored run, lose its work, or cost another run anything."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.agents import WAIT, Gate, assert_balanced, echo, texts, until
from tests.support.stores import Proxy, answer, around_writes, has_step, history, nobody, say, there, workers
from tests.support.watching import text_seen
from yiemagent import (
    AgentError,
    AgentTimeoutError,
    AgentToolResult,
    Approve,
    AssistantMessage,
    LLMError,
    Retry,
    RunContext,
    RunEndEvent,
    ToolExecUpdateEvent,
    YiemAgent,
    prepare_context,
    resume_agent,
    take_response,
    tool,
)
from yiemagent.context import chain, forget_old
from yiemagent.sessions import Change, MemoryStore, Sessions, SQLiteStore, StoreError, WriteRefusedError
from yiemagent.sessions._room import rooms
from yiemagent.sessions._runs import claimed
from yiemagent.testing import ScriptedModel, tool_call
from yiemagent.web import sse


@pytest.fixture
def memory():
    return MemoryStore()


def row_of(store, session_id="s"):
    return store.read_runs(session_id, ended=True)[0]


# Questions that are refused


def filtering(request):
    if "BADWORD" in json.dumps(request):
        raise LLMError("The prompt triggered the content filter.", status=400)
    return " ".join(texts(request, "user"))


def checking(state):
    if any("BADWORD" in each.text for each in state.messages):
        raise ValueError("Mind your language.")
    return prepare_context(state)


@pytest.mark.parametrize("step", [None, checking, chain(checking, forget_old(4))])
def test_a_refused_question_stays_in_the_history_marked_and_is_not_sent_again(store, step):
    sessions = workers(store, filtering, prepare_context=step)
    answer(sessions.prompt("s", "a"))
    for _ in range(2):
        with pytest.raises(AgentError, match=r"content filter|your language"):
            answer(sessions.prompt("s", "BADWORD"))
    assert answer(sessions.prompt("s", "b")).endswith("b") and say(sessions, "c").text.endswith("c")
    marks = [(each.text, each.refused) for each in sessions.history("s") if each.role == "user"]
    assert marks == [("a", False), ("BADWORD", True), ("BADWORD", True), ("b", False), ("c", False)]
    assert [each.refused for each in sessions.history("s", last=5)[:1]] == [True]


def test_a_bad_question_that_was_stopped_before_it_was_sent_fails_only_the_next_run(memory):
    sessions = workers(memory, filtering, wake=nobody)
    tickets = [sessions.follow_up("s", text) for text in ("BADWORD", "a", "b")]
    assert sessions.abort("s") and sessions.work("s") and answer(tickets[2]) == "b"


def test_a_question_that_met_an_outage_goes_with_the_next_one(memory):
    model = ScriptedModel(LLMError("overloaded", status=529, retryable=True), filtering)
    sessions = workers(memory, model, retry=Retry(attempts=1))
    with pytest.raises(LLMError):
        answer(sessions.prompt("s", "a"))
    assert answer(sessions.prompt("s", "again")) == "a again"


def test_a_resume_sends_a_refused_question_again_and_no_earlier_one(memory):
    sessions = workers(memory, ScriptedModel(*[LLMError("wrong key", status=401)] * 2, filtering))
    for text in "ab":
        with pytest.raises(LLMError):
            answer(sessions.prompt("s", text))
    with sessions.open("s") as agent:
        assert resume_agent(agent).text == "b"
    assert [getattr(each, "refused", None) for each in sessions.history("s")] == [True, False, None]


@pytest.mark.parametrize("broken", ["factory", "load_deps"])
def test_a_question_whose_agent_could_not_be_built_is_kept_and_the_greeting_is_not_lost(memory, broken):
    def factory(shop):
        return YiemAgent(filtering, messages=[AssistantMessage(f"Welcome to {shop.upper()}.")], event_sink=seen.append)

    seen = []
    sessions = Sessions(factory, memory, load_deps=lambda pk: 1 / pk)
    with pytest.raises(AgentError):
        answer(sessions.prompt("s", "a", shop=None if broken == "factory" else "x", deps=0))
    assert until(lambda: broken == "factory" or [each for each in seen if isinstance(each, RunEndEvent) and each.error])
    assert answer(sessions.prompt("s", "b", shop="x")) == "b"
    assert sorted(history(sessions)) == ["Welcome to X.", "a", "b", "b"]


def test_a_failed_run_is_logged_once_and_its_error_is_exported(memory, caplog):
    sessions = workers(memory, ScriptedModel(LLMError("the key has expired", status=401)), wake=nobody)
    ticket = sessions.prompt("s", "a")
    sessions.work("s")
    assert b'"type": "error"' in b"".join(sse(sessions.watch("s", after=ticket)))
    assert len(caplog.records) == 1
    (job,) = sessions.export("s")["jobs"]
    assert job["state"] == "failed" and job["error"]["type"] == "LLMError" and "expired" in job["error"]["message"]


# Code that hangs


@pytest.fixture
def two_places(monkeypatch):
    monkeypatch.setattr("yiemagent.sessions._pool.PLACES", 2)
    monkeypatch.setattr("yiemagent.sessions._pool.SPARE_PLACES", 0)


@pytest.mark.parametrize("where", ["factory", "load_deps", "model", "tool"])
@pytest.mark.parametrize("how", ["timeout", "silence", "abort"])
def test_a_thread_that_hangs_is_left_behind_and_holds_no_place(memory, two_places, monkeypatch, where, how):
    def hang(place, is_doomed):
        if is_doomed and place == where:
            hanging.release()
            freed.wait(3 * WAIT)

    def factory(is_doomed=False):
        def model(request):
            hang("model", is_doomed)
            return tool_call("work") if is_doomed else echo(request)

        hang("factory", is_doomed)
        return YiemAgent(model, tools=[tool(lambda: hang("tool", True), name="work")])

    hanging, freed = threading.Semaphore(0), threading.Event()
    sessions = Sessions(factory, memory, load_deps=lambda deps: hang("load_deps", True))
    tickets = [sessions.prompt(id, "a", is_doomed=True, deps=1, timeout=1 if how == "timeout" else None) for id in "st"]
    try:
        assert hanging.acquire(timeout=WAIT) and hanging.acquire(timeout=WAIT)
        with monkeypatch.context() as patch:
            if how == "silence":
                patch.setattr("yiemagent.sessions._stored_run.LONGEST_SILENCE", 0)
            for id, ticket in zip("st", tickets, strict=True):
                if how == "abort":
                    assert sessions.abort(id) and take_response(ticket, WAIT).stop_reason == "aborted"
                else:
                    with pytest.raises(AgentTimeoutError, match="run timed out"):
                        answer(ticket)
        assert [answer(sessions.prompt(id, "b")) for id in "stu"] == ["re: b"] * 3
        before = history(sessions)
    finally:
        freed.set()
    sessions.close()
    assert before[0] == "a" and history(sessions) == before


def test_a_sink_that_hangs_on_the_last_event_holds_no_place_and_no_later_message(memory, two_places, monkeypatch):
    def factory(hangs=False):
        return YiemAgent(
            echo, event_sink=lambda event: hangs and isinstance(event, RunEndEvent) and freed.wait(3 * WAIT)
        )

    monkeypatch.setattr("yiemagent.sessions._stored_run._LAST_EVENTS_GRACE", 0.1)
    freed, sessions = threading.Event(), Sessions(factory, memory)
    try:
        assert [answer(sessions.prompt(id, "a", hangs=True)) for id in "st"] == ["re: a"] * 2
        assert [answer(sessions.prompt(id, "b")) for id in "stu"] == ["re: b"] * 3
    finally:
        freed.set()


def test_owners_take_turns_and_no_conversation_is_drained_while_others_wait(memory, two_places, monkeypatch):
    monkeypatch.setattr("yiemagent.sessions._pool.PLACES", 1)
    gate, order = Gate(), []

    def model(request, run):
        order.append(texts(request, "user")[-1])
        return gate.model(request, run)

    sessions = workers(memory, model)
    tickets = [sessions.of("ann").follow_up("1", "ann")]
    gate.reached()
    tickets += [sessions.of("ann").follow_up(id, f"ann {id}") for id in "1123"]
    tickets += [sessions.of(owner).follow_up("1", owner) for owner in ("bo", "cy")]
    gate.open()
    until(lambda: all(each.done for each in tickets))
    assert order == ["ann", "ann 1", "bo", "cy", "ann 2", "ann 3", "ann 1"]


def test_an_owner_who_fills_every_place_keeps_no_other_waiting(memory, monkeypatch):
    monkeypatch.setattr("yiemagent.sessions._pool.PLACES", 2)
    gate = Gate()
    sessions = workers(memory, lambda request, run: gate.model(request, run) if run.deps else "Hello.")
    slow = [sessions.of("ann").prompt(id, "a", deps=1) for id in "stu"]
    until(lambda: gate.calls == 2)
    assert answer(sessions.of("bo").prompt("s", "a")) == "Hello." and gate.calls == 2
    gate.open()
    assert len(list(map(answer, slow))) == 3


# A store that fails


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("first_failure", range(6))
def test_a_run_outlasts_failures_of_any_of_its_writes(memory, first_failure, landed):
    def flaky(change, write):
        writes.append(change)
        if not first_failure < len(writes) <= first_failure + 3:
            return write()
        if landed and write() is None:
            return None
        raise StoreError("the database went away")

    writes, paid, heard = [], [], []
    pay = tool(lambda: paid.append(1) or "Receipt 4711", name="pay")
    model = ScriptedModel(tool_call("pay"), "Paid.")
    sessions = workers(around_writes(memory, flaky), model, wake=nobody, tools=[pay], event_sink=heard.append)
    ticket = sessions.prompt("s", "a")
    assert sessions.work("s") and len(writes) > first_failure + 1
    assert (answer(ticket), history(sessions), paid) == ("Paid.", ["a", "", "Receipt 4711", "Paid."], [1])
    events = list(sessions.watch("s", after=ticket))
    assert_balanced(events)
    assert (text_seen(events), row_of(memory).takeovers) == ("Paid.", 0)
    assert (heard[-1].error, heard[-1].response.text) == (None, "Paid.")


def test_to_a_watcher_a_call_that_is_repeated_after_a_takeover_is_one_call(memory):
    def dies_at_the_result(change, write):
        if has_step(change, "results") or has_died:
            has_died.append(True)
            raise StoreError("the worker is gone")
        return write()

    def renew(holders, lease):
        return set() if has_died else memory.renew(holders, lease)

    has_died, calls = [], []
    look = tool(lambda: calls.append(1) or "Seen.", name="look", repeatable=True)
    options = {"llm_call": ScriptedModel(tool_call("look"), "Done."), "wake": nobody, "tools": [look]}
    dying = Proxy(around_writes(memory, dies_at_the_result), renew=renew)
    first, second = workers(dying, lease=0.5, **options), there(memory, **options)
    ticket = second.prompt("s", "a")
    with pytest.raises(AgentError):
        first.work("s")
    until(lambda: second.work("s"))
    about_the_call = [each for each in second.watch("s", after=ticket) if hasattr(each, "tool_name")]
    assert [type(each).__name__ for each in about_the_call] == ["ToolExecStartEvent", "ToolExecEndEvent"]
    assert (about_the_call[-1].result.text, calls) == ("Seen.", [1, 1])


def test_an_outage_that_outlasts_the_lease_loses_no_receipt_and_is_no_death(memory):
    def unless_down(method):
        def call(*given, **named):
            if is_down.is_set():
                raise StoreError("the database went away")
            return method(*given, **named)

        return call

    def pay() -> str:
        is_down.set()
        return "Receipt 4711"

    is_down = threading.Event()
    failing = Proxy(memory, **{name: unless_down(getattr(memory, name)) for name in ("write", "renew", "poll")})
    sessions = workers(failing, ScriptedModel(tool_call("pay"), "Paid."), lease=1, wake=nobody, tools=[pay])
    ticket = sessions.prompt("s", "a")
    with pytest.raises(StoreError, match="went away"):
        sessions.work("s")
    until(lambda: not memory.poll(["s"])["s"].is_held)
    assert not sessions.work("s")  # this process does not take the run from its own last write
    is_down.clear()
    until(lambda: sessions.work("s"))
    assert (answer(ticket), history(sessions)[2]) == ("Paid.", "Receipt 4711")
    assert row_of(memory).takeovers == 0


def test_after_a_long_outage_a_worker_keeps_its_run_although_another_is_back_first(database):
    def once_it_is_back(method):
        def call(*given):
            if not is_back.is_set():
                raise StoreError("the database went away")
            return method(*given)

        return call

    def pay() -> str:
        is_back.clear()
        paid.append(1)
        return "Receipt 4711"

    def acquire(*given):
        acquired = theirs.acquire(*given)
        is_back.set()
        return acquired

    is_back, paid, ours, theirs = threading.Event(), [], database.store(), database.store()
    is_back.set()
    options = {"llm_call": ScriptedModel(tool_call("pay"), "Paid."), "lease": 2, "wake": nobody, "tools": [pay]}
    failing = Proxy(ours, **{name: once_it_is_back(getattr(ours, name)) for name in ("write", "renew", "poll")})
    first, second = workers(failing, **options), workers(Proxy(theirs, acquire=acquire), **options)
    ticket = second.prompt("s", "a")
    with ThreadPoolExecutor() as pool:
        working = pool.submit(first.work, "s")
        until(lambda: paid and not theirs.poll(["s"])["s"].is_held)
        until(lambda: second.work("s") and ticket.done)
        working.exception()
    assert (answer(ticket), history(second)[2], paid) == ("Paid.", "Receipt 4711", [1])
    assert row_of(theirs).takeovers == 0


def test_the_moment_that_a_lapsed_holder_gets_comes_out_of_the_callers_timeout(memory, monkeypatch):
    monkeypatch.setattr("yiemagent.sessions._lease._LONGEST_GRACE", 3600)
    memory.acquire("s", "dead", 0)
    with workers(memory, lease=7200).open("s", timeout=0) as agent:
        assert agent.messages == ()


@pytest.mark.parametrize("part", ["messages", "results", "answer"])
def test_a_record_that_the_database_refuses_fails_its_run_and_no_other(memory, monkeypatch, part):
    monkeypatch.setattr("yiemagent.sessions._run_writer._REFUSAL_PATIENCE", 0)

    def picky(change, write):
        if has_step(change, part) and "4111" in json.dumps(dict(change.records)):
            raise WriteRefusedError("too big")
        return write()

    def model(request):
        if texts(request, "user")[-1] == "b":
            return "re: b"
        return "4111" if texts(request, "tool") else tool_call("card")

    card = tool(lambda: "4111" if part == "results" else "", name="card")
    sessions = workers(around_writes(memory, picky), model, wake=nobody, tools=[card])
    first, second = sessions.prompt("s", "4111" if part == "messages" else "a"), sessions.follow_up("s", "b")
    assert sessions.work("s") and answer(second) == "re: b"
    with pytest.raises(WriteRefusedError, match="too big"):
        answer(first)
    assert_balanced(list(sessions.watch("s", after=first)))


@pytest.mark.parametrize("part", ["results", "answer"])
@pytest.mark.parametrize("how", ["timeout", "abort"])
def test_a_write_that_always_fails_while_the_lease_holds_is_tried_only_until_the_run_is_to_end(
    memory, monkeypatch, part, how
):
    def too_slow(change, write):
        if has_step(change, part) and not first.done:
            failures.append(change)
            raise StoreError("got no answer in 10 s")
        return write()

    def model(request):
        return echo(request) if texts(request, "tool") or "b" in texts(request, "user") else tool_call("scan")

    monkeypatch.setattr("yiemagent.sessions._run_writer._REFUSAL_PATIENCE", 0)
    failures = []
    first = workers(memory, wake=nobody).prompt("s", "a", timeout=1 if how == "timeout" else None)
    sessions = workers(
        around_writes(memory, too_slow), model, lease=3, tools=[tool(lambda: "a huge scan", name="scan")]
    )
    second = sessions.follow_up("s", "b")
    until(lambda: len(failures) > 1 or first.done)
    if how == "abort":
        assert not first.done and sessions.abort("s")
    with pytest.raises(StoreError, match="got no answer"):
        answer(first)
    assert answer(second) == "re: b"


def test_a_database_that_refuses_every_record_for_a_while_fails_no_run(database, monkeypatch):
    monkeypatch.setattr("yiemagent.sessions._run_writer._REFUSAL_PATIENCE", 0)
    refusals = []

    def counting(change, write):
        try:
            return write()
        except WriteRefusedError:
            refusals.append(change)
            raise

    sessions = workers(around_writes(database.store(), counting))
    sessions.list()
    if database.is_file:
        database.sql("CREATE TRIGGER no BEFORE INSERT ON yiemagent_records BEGIN SELECT RAISE(FAIL, 'no'); END")
    else:
        database.sql("ALTER TABLE yiemagent_records ADD CONSTRAINT no CHECK (false)")
    tickets = [sessions.follow_up("s", text) for text in "abc"]
    until(lambda: len(refusals) > 6)
    monkeypatch.setattr("yiemagent.sessions._run_writer._REFUSAL_PATIENCE", WAIT)
    seen = len(refusals)
    until(lambda: len(refusals) > seen + 1)
    database.sql("DROP TRIGGER no" if database.is_file else "ALTER TABLE yiemagent_records DROP CONSTRAINT no")
    assert list(map(answer, tickets)) == ["re: a", "re: b", "re: c"]


# Workers that die


def crash(store, session_id="s", times=1, **options):
    """Leave a run as a worker does that has died in its first turn."""
    doomed = workers(store, ScriptedModel(*[SystemExit] * times), wake=nobody, **options)
    ticket = doomed.prompt(session_id, session_id)
    for _ in range(times):
        with pytest.raises(SystemExit):
            doomed.work(session_id)
    return ticket


@pytest.mark.parametrize(("further_deaths", "is_marked"), [(0, True), (1, True), (2, False)])
def test_a_run_is_given_up_also_if_workers_die_while_they_do_that(memory, further_deaths, is_marked):
    ticket = crash(memory, times=3)
    for _ in range(further_deaths):
        (row,) = memory.acquire("s", "doomed", 0).runs
        memory.write("s", "doomed", 0, Change(runs=[claimed(row)]))
    sessions = workers(memory, wake=nobody)
    sessions.work("s")
    with pytest.raises(AgentError, match="given up"):
        answer(ticket)
    assert [each.refused for each in sessions.history("s")] == [is_marked]


def test_a_crashed_run_goes_on_with_nobody_watching_under_its_own_name_only(memory):
    tickets = {name: crash(memory, name or "unnamed", name=name) for name in ("", "billing", "support")}
    billing = workers(memory, lambda request: "Billing.", lease=0.1, name="billing")
    billing.list()
    until(lambda: tickets["billing"].done)
    assert (billing.recover(), billing.work("support"), tickets[""].done, tickets["support"].done) == (0, True) + (
        False,
    ) * 2
    assert workers(memory, wake=nobody).recover() == 1


def test_two_sessions_of_one_name_with_different_factories_do_not_sweep(tmp_path, caplog):
    stores = [SQLiteStore(tmp_path / "chat.db") for _ in range(2)]
    ticket = crash(stores[0])
    twins = [workers(store, lease=0.05) for store in stores]
    for each in twins:
        each.list()
    until(lambda: caplog.text.count("name of its own") == 2)
    assert not ticket.done
    twins[1].close()
    until(lambda: ticket.done)
    twins[0].close()


def test_a_run_on_its_last_try_is_alone_in_its_process(memory):
    def model(request, run):
        inside.append(run.session_id)
        company[run.session_id] = company.get(run.session_id, set()) | set(inside)
        if run.session_id == "busy" and not texts(request, "tool"):
            gate.wait(run)
            inside.remove(run.session_id)
            return tool_call("look")
        states[run.session_id] = row_of(memory, "busy").state
        inside.remove(run.session_id)
        return "Fine."

    inside, company, states, gate = [], {}, {}, Gate()
    tickets = [crash(memory, name, times=2) for name in "ab"]
    sessions = workers(memory, model, wake=nobody, tools=[tool(lambda: "Seen.", name="look")])
    tickets += [sessions.prompt(name, name) for name in ("busy", "new")]
    with ThreadPoolExecutor() as pool:
        pool.submit(sessions.work, "busy")
        gate.reached()
        for name in "ab":
            pool.submit(sessions.work, name)
        until(lambda: len(rooms.get()._line) == 2)
        pool.submit(sessions.work, "new")
        until(lambda: rooms.get()._waiting)
        assert inside == ["busy"]
        gate.open()
    assert list(map(answer, tickets)) == ["Fine."] * 4 and (company["a"], company["b"]) == ({"a"}, {"b"})
    assert "handed_over" in (states["a"], states["b"]) and "running" not in (states["a"], states["b"])


def test_last_tries_that_a_process_cannot_begin_soon_are_left_free_for_others_and_none_is_forgotten(memory):
    def model(request, run):
        return gate.model(request, run) if run.session_id == "a" else "Fine."

    gate, woken = Gate(), []
    tickets = [crash(memory, name, times=2) for name in "abcde"]
    sessions = workers(memory, model, wake=woken.append)
    with ThreadPoolExecutor() as pool:
        pool.submit(sessions.work, "a")
        gate.reached()
        for name in "bc":
            pool.submit(sessions.work, name)
        until(lambda: len(rooms.get()._line) == 2)
        assert sessions.work("d") and sessions.work("e")
        assert [status.holder for status in memory.poll(["d", "e"]).values()] == [None, None]
        gate.open()
    assert sorted(woken) == ["d", "e"]
    assert all(map(sessions.work, "de")) and list(map(answer, tickets)) == ["re: a", *["Fine."] * 4]


def test_a_step_that_hangs_holds_up_only_the_run_that_must_be_alone(memory, monkeypatch):
    monkeypatch.setattr("yiemagent.sessions._room._PATIENCE", 0)
    gate, last_try = Gate(), crash(memory, "a", times=2)
    sessions = workers(memory, lambda request, run: gate.model(request, run) if run.deps else "Fine.")
    stuck = sessions.prompt("stuck", "a", deps=1)
    gate.reached()
    assert sessions.work("a") and not last_try.done and answer(sessions.prompt("other", "a")) == "Fine."
    gate.open()
    assert answer(stuck) and answer(sessions.ticket("a", last_try.request_id)) == "Fine."


@pytest.mark.parametrize("result", ["terminate", "final_answer"])
def test_a_takeover_remembers_that_the_last_batch_had_ended_the_run(memory, result):
    def die_before_the_answer(change, write):
        if has_step(change, "answer"):
            raise StoreError("this worker is dead")
        return write()

    hand_over = tool(lambda: AgentToolResult("7", terminate=True), name="hand_over")
    call = tool_call("hand_over") if result == "terminate" else tool_call("final_answer", value=7)
    options = {"tools": [hand_over], "output_type": int}
    dying = Proxy(around_writes(memory, die_before_the_answer), renew=lambda holders, lease: set())
    doomed = workers(dying, ScriptedModel(call), lease=1, wake=nobody, **options)
    ticket = doomed.prompt("s", "a")
    with pytest.raises(AgentError):
        doomed.work("s")
    assert answer(there(memory, ScriptedModel(), **options).ticket("s", ticket.request_id)) == "7"


EXITS = """
import sys, threading, time
from yiemagent import YiemAgent
from yiemagent.sessions import PostgresStore, Sessions, SQLiteStore
from yiemagent.sessions._room import rooms
from yiemagent.testing import ScriptedModel, tool_call

def charge() -> str:
    started.set()
    threading.main_thread().join()
    time.sleep(0.2)
    return "Charged."

started = threading.Event()
store = (PostgresStore if "://" in sys.argv[1] else SQLiteStore)(sys.argv[1])
Sessions(lambda: YiemAgent(ScriptedModel(tool_call("charge")), tools=[charge]), store).prompt("s", "Pay.")
started.wait()
"""


def test_a_process_that_exits_lets_the_step_finish_and_hands_the_run_over(database):
    done = subprocess.run([sys.executable, "-c", EXITS, database.address], capture_output=True, text=True, timeout=60)
    store = database.store()
    assert (done.stderr, history(workers(store, wake=nobody))[-1]) == ("", "Charged.")
    assert (row_of(store).state, store.poll(["s"])["s"].is_held) == ("handed_over", False)


def test_the_pauses_between_wakes_for_a_message_with_no_worker_double(memory, monkeypatch):
    monkeypatch.setattr("yiemagent.sessions._engine._FIRST_PAUSE", 0.01)
    pauses = []
    sessions = workers(memory, wake=lambda id: pauses.append(sessions._engine._local.get().woken[id].pause), lease=0.16)
    ticket = sessions.prompt("s", "a")
    while len(pauses) < 6:
        list(sessions.watch("s", after=ticket, timeout=0.1))
    assert pauses[1:6] == [0.02, 0.04, 0.08, 0.16, 0.16]


# What is kept


def test_who_approved_a_call_is_kept_when_its_run_is_aborted_before_any_worker_came(memory):
    refund = tool(lambda euros: "Paid.", name="refund", needs_approval=True)
    sessions = workers(memory, ScriptedModel(tool_call("refund", euros=600)), wake=nobody, tools=[refund])
    sessions.prompt("s", "a")
    sessions.work("s")
    sessions.decide("s", {sessions.pending("s")[0].id: Approve({"euros": 6}, by="manager")})
    assert sessions.abort("s") and sessions.work("s")
    result = sessions.history("s")[2]
    assert (result.decision.by, result.decision.arguments, "did not run" in result.text) == ("manager", {"euros": 6}, 1)


def test_watchers_see_progress_as_it_was_when_it_was_reported(memory):
    def count(run: RunContext) -> None:
        progress = {}
        for progress["done"] in (1, 2, 3):
            run.progress(progress)

    sessions = workers(memory, ScriptedModel(tool_call("count"), "Done."), tools=[count])
    events = sessions.watch("s", after=sessions.prompt("s", "a"))
    assert [each.partial_result["done"] for each in events if isinstance(each, ToolExecUpdateEvent)] == [1, 2, 3]
