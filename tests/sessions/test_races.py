"""Stored runs when two things happen at once, or when the store or the queue is slow or fails."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sessions.own_store import OwnStore
from tests.sessions.test_contract import Proxy, say, sessions_on
from tests.sessions.test_stored_runs import answer, history, nobody, there, workers
from tests.support.agents import WAIT, Gate, add, assert_balanced, echo, until
from yiemagent import (
    AgentError,
    AgentTimeoutError,
    ConflictError,
    LLMError,
    RunEndEvent,
    prompt_agent,
    take_response,
    tool,
)
from yiemagent.sessions import StoreError
from yiemagent.testing import ScriptedModel, tool_call

buy = tool(lambda: "bought", name="buy", needs_approval=True)


@pytest.fixture
def store():
    """These hold on any store, so they also show that one can be written from the public names."""
    return OwnStore()


def ends_a_run(jobs):
    return any(job.state == "done" for job in jobs)


@pytest.mark.parametrize("options", [{"llm_call": ScriptedModel(LLMError("no", status=418))}, {"system_prompt": 5}])
def test_a_run_that_fails_with_nobody_watching_is_logged_once(store, caplog, options):
    sessions = workers(store, wake=nobody, **options)
    ticket = sessions.prompt("chat-7", "a")
    sessions.work("chat-7")
    (record,) = caplog.records
    with pytest.raises(AgentError) as caught:
        answer(ticket)
    assert record.levelname == "ERROR" and str(record.exc_info[1]) == str(caught.value)
    assert "chat-7" in record.getMessage() and caught.value.run_id in record.getMessage()


def test_a_wake_that_hangs_keeps_nobody_past_their_timeout_and_is_not_piled_up(store, monkeypatch):
    monkeypatch.setattr("yiemagent.sessions._worker._WAKE_AGAIN_AFTER", 0)
    freed, calls, returned = threading.Event(), [], []
    workers(store, wake=nobody).prompt("s", "a", request_id="r")
    sessions = workers(store, wake=lambda session_id: (calls.append(session_id), returned.append(freed.wait(5))))
    with pytest.raises(AgentTimeoutError):
        take_response(sessions.ticket("s", "r"), 0.1)
    assert list(sessions.watch("s", timeout=0.1)) == []
    assert (until(lambda: calls), returned) == (["s"], [])
    freed.set()


@pytest.mark.parametrize("erase", [lambda mine: mine.delete("s", timeout=5), lambda mine: mine.delete_all(timeout=5)])
def test_a_queue_that_never_empties_does_not_keep_a_conversation_from_being_erased(store, erase):
    def write_run(session_id, holder, events, jobs):
        is_held = store.write_run(session_id, holder, events, jobs)
        if is_held and ends_a_run(jobs):
            mine.follow_up("s", "and another")
        return is_held

    def acquire(session_id, holder, lease):
        """The worker is always quicker to take the lease that it has just given up."""
        return not is_between_runs.is_set() and store.acquire(session_id, holder, lease)

    def save_and_release(*given):
        is_between_runs.set()
        if not (has_work := store.save_and_release(*given)):
            is_between_runs.clear()
        return has_work

    def acquire_and_load(*given):
        loaded = store.acquire_and_load(*given)
        is_between_runs.clear()
        return loaded

    is_between_runs, methods = threading.Event(), (write_run, save_and_release, acquire_and_load)
    busy = workers(Proxy(store, **{each.__name__: each for each in methods}), wake=nobody)
    mine = workers(Proxy(store, acquire=acquire, load=store.load), wake=nobody).of("ann")
    first = mine.prompt("s", "secret")
    with ThreadPoolExecutor() as pool:
        pool.submit(busy.work, "~owner:ann/s")
        until(lambda: first.done)
        try:
            erase(mine)
        finally:
            busy.close()
    assert "secret" not in history(mine)


def test_delete_all_ends_though_the_owner_goes_on_sending(store):
    def delete(*given):
        store.delete(*given)
        if len(sent) < 5:
            sent.append(mine.prompt("s", "later"))

    mine, sent = workers(Proxy(store, delete=delete), wake=nobody).of("ann"), []
    mine.prompt("s", "earlier")
    assert (mine.delete_all(), [each.text for each in mine.waiting("s")]) == (1, ["later"])


def test_a_message_sent_just_after_an_abort_does_not_join_the_aborted_run(store):
    def stop_and_send() -> None:
        sessions.abort("s")
        later.append(sessions.prompt("s", "b"))

    later = []
    # As if the keeper had not yet looked for the abort.
    slow = Proxy(store, take_abort=lambda *_: False)
    sessions = workers(slow, ScriptedModel(tool_call("stop_and_send"), echo), tools=[stop_and_send])
    assert take_response(sessions.prompt("s", "a"), WAIT).stop_reason == "aborted"
    assert answer(later[0]) == "re: b"


def test_an_abort_that_is_slow_to_be_passed_on_spares_a_run_that_began_after_it(store):
    def take_abort(*given):
        if is_asked := store.take_abort(*given):
            taken.set()
            assert run_started.wait(WAIT)
        return is_asked

    def poll(ids):
        if taken.is_set():
            passed_on.set()  # as the keeper has come round again
        return store.poll(ids)

    def model(request):
        assert passed_on.wait(WAIT)
        return "Done."

    taken, run_started, passed_on = threading.Event(), threading.Event(), threading.Event()
    slow = Proxy(store, take_abort=take_abort, poll=poll, load=store.load)
    sessions = sessions_on(slow, model)
    with sessions.open("s") as agent:
        assert sessions.abort("s") and taken.wait(WAIT)
        ticket = prompt_agent(agent, "later")
        run_started.set()
        assert take_response(ticket, WAIT).text == "Done."


def test_no_tool_begins_while_the_keeper_is_passing_an_abort_on(store):
    def model(request):
        assert there(store, wake=nobody).abort("s")
        store.take_abort("s", store.poll(["s"])["s"].holder)
        return tool_call("pay")

    paid = []
    sessions = workers(store, ScriptedModel(model, "Paid."), tools=[tool(lambda: paid.append(1), name="pay")])
    assert (take_response(sessions.prompt("s", "a"), WAIT).stop_reason, paid) == ("aborted", [])


def test_a_decided_run_that_an_older_message_has_joined_is_the_same_run_after_a_takeover(store):
    model = ScriptedModel(tool_call("buy"), tool_call("add", a=1, b=1), KeyboardInterrupt, echo)
    sessions = workers(store, model, wake=nobody, tools=[buy, add])
    sessions.prompt("s", "a")
    sessions.work("s")
    older = sessions.prompt("s", "b")
    decided = sessions.decide("s", {sessions.pending("s")[0].id: True})
    with pytest.raises(KeyboardInterrupt):
        sessions.work("s")
    assert sessions.work("s") and answer(decided) == answer(older) == "re: b"
    events = list(sessions.watch("s", after=decided))
    assert_balanced(events)
    assert {each.run_id for each in events} == {take_response(decided).run_id}


def test_a_run_with_no_worker_fails_if_open_has_moved_the_conversation_on(store):
    sessions = workers(store, ScriptedModel(KeyboardInterrupt, echo), wake=nobody)
    ticket = sessions.prompt("s", "a")
    with pytest.raises(KeyboardInterrupt):
        sessions.work("s")
    say(sessions, "b")
    assert sessions.work("s") and history(sessions) == ["a", "b", "re: b"]
    with pytest.raises(ConflictError, match="moved on"):
        answer(ticket)


def test_an_aborted_message_that_ends_each_worker_is_given_up_too(store):
    def load_deps(deps):
        raise SystemExit

    sessions = workers(store, wake=nobody, load_deps=load_deps)
    ticket = sessions.prompt("s", "a", deps=1)
    sessions.abort("s")
    for _ in range(4):
        with pytest.raises(SystemExit):
            sessions.work("s")
    assert sessions.work("s")
    with pytest.raises(AgentError, match="given up"):
        answer(ticket)


def test_an_outage_counts_as_one_takeover_however_many_workers_meet_it(store):
    def outage(request):
        is_down.set()
        return "Lost."

    def unless_down(method):
        def call(*given, **named):
            if is_down.is_set():
                raise StoreError("the database went away")
            return method(*given, **named)

        return call

    is_down = threading.Event()
    failing = Proxy(store, append=unless_down(store.append), write_run=unless_down(store.write_run))
    sessions = workers(failing, ScriptedModel(outage, outage, echo), wake=nobody)
    ticket = sessions.prompt("s", "a")
    for _outage in range(2):
        for _worker in range(5):
            with pytest.raises(StoreError):
                sessions.work("s")
        is_down.clear()
    assert sessions.work("s") and answer(ticket) == "re: a"


@pytest.mark.parametrize("failures", [1, 50])
def test_a_worker_tries_twice_to_store_the_end_of_a_run_and_then_leaves_it(store, failures):
    def write_run(session_id, holder, events, jobs):
        if ends_a_run(jobs) and len(tries) < failures:
            tries.append(holder)
            raise StoreError("the disk is full")
        return store.write_run(session_id, holder, events, jobs)

    sessions, tries = workers(Proxy(store, write_run=write_run), ScriptedModel("once"), wake=nobody), []
    ticket = sessions.prompt("s", "a")
    if failures > 1:
        with pytest.raises(StoreError):
            sessions.work("s")
        assert len(tries) == 2 and workers(store).work("s")
    else:
        sessions.work("s")
    assert take_response(ticket, 0).text == "once"


def test_work_does_not_raise_the_error_of_a_run_whose_tool_came_back_too_late(store):
    gate = Gate(deaf=True)
    sessions = workers(store, ScriptedModel(tool_call("wait")), wake=nobody, tools=[gate.tool()])
    ticket = sessions.prompt("s", "a", timeout=0.3)
    with ThreadPoolExecutor() as pool:
        worker = pool.submit(sessions.work, "s")
        with pytest.raises(AgentTimeoutError, match="run timed out"):
            answer(ticket)
        with sessions.open("s"):
            gate.open()
            assert worker.result(WAIT)


def test_a_tool_that_comes_back_while_its_run_is_being_ended_does_not_undo_that_end(store):
    def write_run(session_id, holder, events, jobs):
        if ends_a_run(jobs):
            gate.open()
            released.wait(0.2)  # which it must not be, before this write
        return store.write_run(session_id, holder, events, jobs)

    def save_and_release(*given):
        has_work = store.save_and_release(*given)
        released.set()
        return has_work

    gate, released = Gate(deaf=True), threading.Event()
    slow = Proxy(store, write_run=write_run, save_and_release=save_and_release)
    sessions = workers(slow, ScriptedModel(tool_call("wait"), "Too late."), tools=[gate.tool()])
    ticket = sessions.prompt("s", "a", timeout=0.3)
    ends = [each for each in sessions.watch("s", after=ticket) if isinstance(each, RunEndEvent)]
    assert [type(each.error) for each in ends] == [AgentTimeoutError]


def test_whoever_waits_behind_an_old_pause_hears_that_the_conversation_was_deleted(store, monkeypatch):
    monkeypatch.setattr("yiemagent.sessions._watching._LOOK_AGAIN_AFTER", 0.05)

    def read_jobs(*given, **named):
        jobs = store.read_jobs(*given, **named)
        sessions.delete("s")
        return jobs

    sessions = workers(store, ScriptedModel(tool_call("buy")), wake=nobody, tools=[buy])
    list(sessions.stream("s", "a"))  # it pauses and stores no events, as if they had been pruned
    ticket = there(store, wake=nobody).prompt("s", "b")
    waiting = workers(proxy := Proxy(store)).ticket("s", ticket.request_id)
    proxy.read_jobs = read_jobs
    with ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(take_response, waiting, 6).exception(5), ConflictError)
