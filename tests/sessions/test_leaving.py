"""What a worker leaves to the others when it closes, exits or dies."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.agents import WAIT, Child, Gate, until
from tests.support.stores import Proxy, answer, nobody, workers
from yiemagent import AgentError, AgentTimeoutError, Wait, take_response, tool
from yiemagent.sessions import MemoryStore, StoreError, WriteRefusedError
from yiemagent.sessions._room import rooms
from yiemagent.testing import ScriptedModel, tool_call


def crashed(store, session_id, times=1):
    """The ticket of a run that so many workers have died on."""
    doomed = workers(store, ScriptedModel(*[SystemExit] * times), wake=nobody)
    ticket = doomed.prompt(session_id, "a")
    for _ in range(times):
        with pytest.raises(SystemExit):
            doomed.work(session_id)
    return ticket


def test_close_returns_only_after_the_wake_for_a_run_that_it_handed_over():
    def wake(id):
        if gate.entered.is_set():
            with suppress(TimeoutError):
                closing.result(timeout=0.2)
            was_closed.append(closing.done())

    gate, was_closed = Gate(), []
    sessions = workers(MemoryStore(), ScriptedModel(tool_call("wait")), wake=wake, tools=[gate.tool()])
    sessions.prompt("s", "a")
    with ThreadPoolExecutor() as pool:
        pool.submit(sessions.work, "s")
        gate.reached()
        closing = pool.submit(sessions.close)
        assert sessions._setup.closing.wait(WAIT)
        gate.open()
    assert was_closed == [False]


def test_a_process_will_close_at_exit_before_its_first_worker_has_begun(monkeypatch):
    def send():
        handlers = []
        monkeypatch.setattr("atexit.register", lambda handler: handlers.append(handler.__name__))
        monkeypatch.setattr("yiemagent.sessions._pool.start_thread", lambda name, serve: None)
        workers(MemoryStore()).prompt("s", "a")
        return handlers

    assert "_close_all" in Child(send).result()


def test_a_deadline_that_cannot_be_stored_keeps_no_crashed_run_from_the_sweep():
    def add_run(*given):
        refused.append(given)
        raise WriteRefusedError("no")

    store, refused = MemoryStore(), []
    ask = tool(lambda: Wait(timeout=0.01), name="ask")
    asking = workers(store, ScriptedModel(tool_call("ask")), wake=nobody, tools=[ask])
    asking.prompt("waits", "a")
    asking.work("waits")
    ticket = crashed(store, "s")
    sweeping = workers(Proxy(store, add_run=add_run), lease=0.3)
    sweeping.list()
    until(lambda: refused and ticket.done)
    assert answer(ticket) == "re: a"


def test_a_run_is_given_up_with_no_other_beside_it():
    """Another's poison would make it seem that even its history kills, and then its question could not be marked."""
    store, gate = MemoryStore(), Gate()
    poisonous = crashed(store, "s", times=3)
    sessions = workers(store, gate.model, wake=nobody)
    sessions.prompt("other", "b")
    with ThreadPoolExecutor() as pool:
        pool.submit(sessions.work, "other")
        gate.reached()
        pool.submit(sessions.work, "s")
        until(lambda: poisonous.done or rooms.get()._line)
        has_waited = not poisonous.done
        gate.open()
    with pytest.raises(AgentError, match="given up"):
        answer(poisonous)
    assert has_waited and sessions.history("s")[0].refused


def test_runs_that_must_be_alone_go_in_the_order_in_which_they_were_sent(monkeypatch):
    def model(request, run):
        order.append(run.session_id)
        return gate.model(request, run)

    monkeypatch.setattr("yiemagent.sessions._room._MOST_IN_LINE", 4)  # so that none is turned away
    store, gate, order = MemoryStore(), Gate(), []
    for name in "abcde":
        crashed(store, name, times=2)
    sessions = workers(store, model, wake=nobody)
    with ThreadPoolExecutor(5) as pool:
        pool.submit(sessions.work, "a")
        gate.reached()
        for place, name in enumerate("dbec", 1):
            pool.submit(sessions.work, name)
            until(lambda place=place: len(rooms.get()._line) == place)
        gate.open()
    assert order == list("abcde")


def test_an_older_message_takes_the_place_of_the_newest_in_a_full_line():
    """Otherwise, in a storm of crashes, it could find every process's line full each time that it asks."""

    def model(request, run):
        order.append(run.session_id)
        return gate.model(request, run)

    store, gate, order, woken = MemoryStore(), Gate(), [], []
    for name in "abcd":
        crashed(store, name, times=2)
    sessions = workers(store, model, wake=woken.append)
    with ThreadPoolExecutor(4) as pool:
        pool.submit(sessions.work, "a")
        gate.reached()
        newest = pool.submit(sessions.work, "d")
        pool.submit(sessions.work, "c")
        until(lambda: len(rooms.get()._line) == 2)
        pool.submit(sessions.work, "b")
        try:
            newest.result(WAIT)
            holder = store.poll(["d"])["d"].holder
        finally:
            gate.open()
    assert (order, holder, woken) == (list("abc"), None, ["d"])


def test_a_last_try_keeps_others_out_until_the_store_knows_that_it_is_over():
    """If another's poison killed the process before then, the run would be given up."""

    def model(request, run):
        if run.session_id == "s":
            is_away.set()
        states.append((run.session_id, store.read_runs("s", ended=True)[0].state))
        return "Fine."

    def write(session_id, *given):
        if session_id == "s" and is_away.is_set():
            raise StoreError("the store is away")
        return store.write(session_id, *given)

    def renew(holders, lease):
        if is_away.is_set():
            raise StoreError("the store is away")
        return store.renew(holders, lease)

    store, is_away, states = MemoryStore(), threading.Event(), []
    crashed(store, "s", times=2)
    sessions = workers(Proxy(store, write=write, renew=renew), model, wake=nobody, lease=1)
    with pytest.raises(StoreError):
        sessions.work("s")
    ticket = sessions.prompt("other", "b")
    with ThreadPoolExecutor() as pool:
        pool.submit(sessions.work, "other")
        with suppress(AgentTimeoutError):
            take_response(ticket, 0.2)
        is_away.clear()
    assert states == [("s", "running"), ("other", "done")]


@pytest.mark.parametrize("trouble", [KeyboardInterrupt, RuntimeError])
def test_a_last_try_whose_last_write_gets_no_thread_leaves_the_room(monkeypatch, trouble):
    def start_thread(name, serve):
        if name == "lease":
            raise trouble

    def away(*given):
        raise StoreError("the store is away")

    store = MemoryStore()
    crashed(store, "s", times=2)
    monkeypatch.setattr("yiemagent.sessions._run_writer.start_thread", start_thread)
    with pytest.raises(trouble):
        workers(Proxy(store, write=away, renew=away), wake=nobody, lease=0.2).work("s")
    assert not rooms.get()._inside
