"""Four workers serve fifty conversations' stored runs. They are killed at random, and other faults are mixed in:

- spells in which every write fails, before or after it has landed
- a message whose tool hangs for good
- a poisonous message, which kills each worker that asks the model about it. No other message may be given up.

Each reply reports its own number of tokens. The store's spend must be the sum of those that were saved, each once.

This process only forks and kills. The users are in a child of their own. `wake` is a datagram socket that all the
workers read, as they would an engine's queue, so a worker that is killed takes the wakes that it had read with it.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count, groupby, product
from pathlib import Path

from tests.support.agents import Child, assert_acceptable, assert_balanced, texts, until
from tests.support.postgres import start_postgres
from tests.support.stores import around_writes, die
from tests.support.watching import text_seen
from yiemagent import (
    AgentError,
    AgentTimeoutError,
    LLMUsage,
    RunContext,
    RunEndEvent,
    TurnResetEvent,
    YiemAgent,
    take_response,
)
from yiemagent.sessions import PostgresStore, Sessions, SQLiteStore, StoreError, WriteRefusedError
from yiemagent.sessions._runs import MAX_DEATHS

WORKERS, THREADS = 4, 12
LEASE = 1
PATIENCE = 60  # seconds in which a conversation must show some progress
KILLS_FOR_EACH_FAULT = 5
POISON, HANG = "poison", "hang"

ON_A_LAST_TRY = f"""SELECT 1 FROM yiemagent_runs JOIN yiemagent_sessions ON id = session_id
    WHERE ended IS NULL AND deaths >= {MAX_DEATHS - 1} AND holder LIKE :holder"""


def model(request, bill):
    """Pays once for each message, and then answers. It never asks again for a call, whatever became of it."""
    assert_acceptable(request)
    asked, calls = texts(request, "user"), [call for each in request["messages"] for call in each.get("tool_calls", ())]
    unpaid = [text for text in asked if not any(text in str(call["function"]["arguments"]) for call in calls)]
    # Each attempt has other words, so that text which should have been taken back cannot pass for the answer.
    for word in ("Paying" if unpaid else "Paid", asked[-1], os.urandom(3).hex()):
        time.sleep(0.06)
        yield {"choices": [{"delta": {"content": f"{word} "}}]}
    if any(POISON in text for text in asked):
        die()
    for index, text in enumerate(unpaid):
        call = {"index": index, "function": {"name": "pay", "arguments": json.dumps({"what": text})}}
        yield {"choices": [{"delta": {"tool_calls": [call]}}]}
    tokens = int.from_bytes(os.urandom(5)) + 1
    with bill.open("a") as file:
        file.write(f"{tokens}\n")
    usage = {"prompt_tokens": 1, "completion_tokens": tokens}
    yield {"choices": [{"delta": {}, "finish_reason": "tool_calls" if unpaid else "stop"}], "usage": usage}


class Kills:
    """If it `loses_wakes`, the workers have threads that call `work`. Otherwise they use the library's, which sweep."""

    def __init__(self, store, folder, *, loses_wakes, conversations=50, seed=0):
        self._store = store
        self._till = folder / "till"
        self._bill = folder / "bill"
        self._folder = folder
        self._saved_tokens = []
        self._loses_wakes = loses_wakes
        self._conversations = conversations
        self._random = random.Random(seed)
        self._sessions = self._new_sessions(self._wake)
        self._workers = []
        self._killed = Counter()
        # These are shared among the processes with no lock, which one that is killed would keep.
        self._is_over = multiprocessing.RawValue("b", False)
        self._writes_fail_until = multiprocessing.RawValue("d", 0)
        self._faults_due = multiprocessing.RawValue("i", 1)  # poisonous messages, and as many that hang
        self._faults_sent = Counter()
        self._sending = threading.Lock()

    def _new_sessions(self, wake):
        store = around_writes(self._store, self._write)
        return Sessions(
            lambda: YiemAgent(partial(model, bill=self._bill), tools=[self.pay]), store, lease=LEASE, wake=wake
        )

    # The workers

    def pay(self, what: str, run: RunContext) -> str:
        if run.deps == HANG:
            threading.Event().wait()
        time.sleep(0.03)
        with self._till.open("a") as till:
            till.write(f"{what}\n")
        time.sleep(0.03)
        return f"paid {what}"

    def _write(self, change, write):
        if all(row.deaths < MAX_DEATHS - 1 for row in change.runs):
            return self._write_or_fail(write)
        sign = self._sign_of_a_claim(os.getpid())
        sign.touch()
        try:
            return self._write_or_fail(write)
        finally:
            sign.unlink(missing_ok=True)

    def _sign_of_a_claim(self, pid):
        """A file that is there while a claim for a last try is on its way. It may land after the worker is frozen."""
        return self._folder / f"claim-{pid}"

    def _write_or_fail(self, write):
        if time.monotonic() > self._writes_fail_until.value:
            return write()
        how = self._random.choice(["refused", "lost", "its answer is lost"])
        if how == "refused":
            raise WriteRefusedError("refused for now")
        if how == "its answer is lost":
            write()
        raise StoreError("the connection was lost")

    def _wake(self, session_id):
        for _ in range(self._random.choice([0, 1, 2]) if self._loses_wakes else 1):
            with suppress(BlockingIOError):
                self._wakes_in.send(session_id.encode(), socket.MSG_DONTWAIT)

    def _work(self):
        def serve(work):
            while True:
                with suppress(AgentError):  # such as a lease that lapsed on a busy machine
                    work(self._wakes_out.recv(100).decode())

        signal.alarm(0)
        parent = os.getppid()
        if self._loses_wakes:
            readers = [self._sessions.work] * THREADS
        else:
            sessions = self._new_sessions(wake=None)
            sessions.recover()
            readers = [sessions._engine.wake]  # as if the message had been sent in this process
        for work in readers:
            threading.Thread(target=serve, args=[work], daemon=True).start()
        while os.getppid() == parent:
            time.sleep(0.5)

    # The killer

    def play(self, kills):
        """Returns a count of what happened."""
        self._till.touch()
        self._wakes_in, self._wakes_out = socket.socketpair(type=socket.SOCK_DGRAM)
        with self._wakes_in, self._wakes_out:
            users = Child(self._use)
            self._workers = [Child(self._work) for _ in range(WORKERS)]
            try:
                until(self._till.read_text, seconds=PATIENCE)
                for number in range(kills):
                    if self._is_over.value:
                        break
                    self._cause_other_faults(number)
                    self._kill_one()
            finally:
                self._is_over.value = True
                try:
                    while not users.has_ended(0.05):
                        self._replace_poisoned_workers()
                    happened = users.result()
                finally:
                    for worker in self._workers:
                        _kill(worker)
        return happened + self._killed

    def _cause_other_faults(self, kills_so_far):
        rounds, phase = divmod(kills_so_far, KILLS_FOR_EACH_FAULT)
        self._faults_due.value = rounds + 1
        if phase == 2:
            self._writes_fail_until.value = time.monotonic() + self._random.uniform(0.5, 1.5) * LEASE

    def _kill_one(self):
        while True:
            time.sleep(self._random.uniform(0.1, 0.7))
            self._replace_poisoned_workers()
            worker = self._random.choice(self._workers)
            if self._freeze_unless_on_a_last_try(worker):
                self._replace(worker, "kills")
                return
            self._killed["workers spared"] += 1

    def _freeze_unless_on_a_last_try(self, worker):
        """Nobody could tell a kill on a message's last try from poison."""

        def is_on_a_last_try():
            return bool(self._store._read(ON_A_LAST_TRY, holder=f"{worker.pid}-%"))

        if is_on_a_last_try():
            return False
        os.kill(worker.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)  # on a busy machine, that takes a while
        if self._sign_of_a_claim(worker.pid).exists() or is_on_a_last_try():
            os.kill(worker.pid, signal.SIGCONT)
            return False
        return True

    def _replace_poisoned_workers(self):
        for worker in [each for each in self._workers if each.has_ended(0)]:
            self._replace(worker, "workers poisoned")

    def _replace(self, worker, why):
        self._workers.remove(worker)
        _kill(worker)
        self._killed[why] += 1
        self._workers.append(Child(self._work))

    # The users

    def _use(self):
        signal.alarm(0)
        with ThreadPoolExecutor(self._conversations) as pool:
            chats = [pool.submit(self._chat, number) for number in range(self._conversations)]
            while self._loses_wakes and not all(chat.done() for chat in chats):
                time.sleep(0.5)
                self._sessions.recover()
        return sum((chat.result() for chat in chats), Counter()) + self._check_spend()

    def _check_spend(self):
        reported, saved = Counter(map(int, self._bill.read_text().split())), Counter(self._saved_tokens)
        assert saved <= reported, "a reply was counted twice"
        spent = sum((row.usage for row in self._sessions.spend()), LLMUsage())
        assert spent == LLMUsage(saved.total(), sum(self._saved_tokens))
        return Counter({"replies in the spend": saved.total(), "replies that died unsaved": (reported - saved).total()})

    def _chat(self, number):
        """One user, who goes on to a new conversation now and then, so that a long soak keeps its pace."""
        happened, rng = Counter(), random.Random(number)
        for name in (f"chat-{number}-{each}" for each in count()):
            # Prompts may join a run, and follow-ups may not. Mixed, they would not be answered in the order sent.
            send = self._sessions.prompt if number % 2 else self._sessions.follow_up
            sent, outcomes, events = [], [], []
            while len(sent) < 10 and not (sent and self._is_over.value):
                batch = [f"<{name} {len(sent) + each} {self._next_kind()}>" for each in range(rng.randint(1, 3))]
                tickets = [send(name, text, request_id=text, **_options_for(text)) for text in batch]
                if self._loses_wakes and number % 3 == 0:  # a watcher would wake it again, so this rests on `recover`
                    until(lambda last=tickets[-1]: last.done, seconds=5 * PATIENCE, pause=0.2)
                events += self._watch(name, tickets)
                sent += batch
                outcomes += map(_outcome, tickets)
            try:
                happened += self._check(name, sent, outcomes, events)
            except AssertionError as failure:
                failure.add_note(json.dumps(self._sessions.export(name)))
                self._is_over.value = True
                raise
            if self._is_over.value:
                return happened

    def _next_kind(self):
        with self._sending:
            for kind in (POISON, HANG):
                if self._faults_sent[kind] < self._faults_due.value:
                    self._faults_sent[kind] += 1
                    return kind
        return "plain"

    def _watch(self, name, tickets):
        """As a browser does that is cut off every two seconds, and comes back with its cursor."""
        place, last_news, is_done = tickets[0], time.monotonic(), False
        while not is_done:
            with suppress(StoreError):  # a watch waits no longer than its own timeout for a store that is busy
                was_done = tickets[-1].done
                for event in self._sessions.watch(name, after=place, timeout=2):
                    place, last_news = event.cursor, time.monotonic()
                    yield event
                is_done = was_done
            assert time.monotonic() - last_news < PATIENCE, f"{name} is stuck"

    def _check(self, name, sent, outcomes, events):
        history, paid = self._sessions.history(name), Counter(self._till.read_text().splitlines())
        answered = [text for text, outcome in zip(sent, outcomes, strict=True) if not isinstance(outcome, AgentError)]
        asked = [each.text for each in history if each.role == "user"]
        results = [each for each in history if each.role == "tool"]
        for text, outcome in zip(sent, outcomes, strict=True):
            if POISON in text:
                assert "given up" in str(outcome), (text, outcome)
            elif isinstance(outcome, AgentError):
                assert HANG in text and isinstance(outcome, AgentTimeoutError), (text, outcome)
        assert asked == sent
        assert all(paid[text] <= 1 for text in sent), "an effect happened twice"
        calls = {call.id: call.arguments["what"] for each in history for call in getattr(each, "tool_calls", ())}
        assert all(text in calls.values() for text in sent if paid[text]), "a call ran before it was saved"
        for result in results:
            if "may have run" not in result.text:
                assert paid[calls[result.tool_call_id]] == (not result.is_error), result

        # A turn that is cut short after its usage has come is in the records, although not in the history.
        tokens = [each["usage"]["output_tokens"] for each in self._sessions.export(name)["records"] if "usage" in each]
        assert {each.usage.output_tokens for each in history if each.role == "assistant"} <= set(tokens)
        self._saved_tokens.extend(tokens)

        assert_balanced(events)
        runs = [list(run) for _, run in groupby(events, lambda event: event.run_id)]
        by_run = {outcome.run_id: outcome for outcome in outcomes}
        assert [run[0].run_id for run in runs] == list(by_run)
        for run, outcome in zip(runs, by_run.values(), strict=True):
            assert [event for event in run if isinstance(event, RunEndEvent)] == run[-1:]
            if not isinstance(outcome, AgentError):
                assert text_seen(run) == "".join(each.text for each in outcome.messages if each.role == "assistant")
                assert outcome.text == run[-1].response.text and outcome.text in [each.text for each in history]
        return Counter(
            {
                "answered": len(answered),
                "poisonous and given up": sum(POISON in text for text in sent),
                "hung and timed out": sum(isinstance(outcome, AgentTimeoutError) for outcome in outcomes),
                "joined a run": len(sent) - len(runs),
                "turns reset": sum(isinstance(event, TurnResetEvent) for event in events),
                "calls that may have run": sum("may have run" in each.text for each in results),
            }
        )


def _options_for(text):
    """With deps of its own, a message shares no run with others."""
    if POISON in text:
        return {"deps": text}
    if HANG in text:
        return {"deps": HANG, "timeout": 2 * LEASE}
    return {}


def _outcome(ticket):
    assert ticket.done
    try:
        return take_response(ticket, PATIENCE)
    except AgentError as error:
        return error


def _kill(worker):
    os.kill(worker.pid, signal.SIGKILL)
    worker.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300, help="on each store, with and without lost wakes")
    kills = parser.parse_args().kills
    logging.disable()
    with start_postgres() as postgres:
        for kind, loses_wakes in product([SQLiteStore, PostgresStore], [False, True]):
            with tempfile.TemporaryDirectory() as folder:
                address = f"{folder}/chat.db" if kind is SQLiteStore else postgres.new_database()
                with kind(address) as store:
                    happened = Kills(store, Path(folder), loses_wakes=loses_wakes).play(kills)
            print(f"{kind.__name__}, {loses_wakes=}: {dict(happened)}", flush=True)


if __name__ == "__main__":
    main()
