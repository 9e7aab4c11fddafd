"""Databases that release 0.9 wrote, and its workers beside ours during a rolling deploy."""

import base64
import json
import pickle
import re
import shutil
import signal
import sqlite3

import psycopg
import pytest

from tests.sessions.test_contract import say
from tests.sessions.test_processes import FIXTURES, die
from tests.sessions.test_stored_runs import answer, history, nobody, workers
from tests.support.agents import WAIT, Child, add, text_of, using
from tests.support.docs import ROOT
from tests.support.releases import release_0_9  # noqa: F401
from tests.support.watching import text_seen
from yiemagent import (
    Approve,
    BeforeToolCallResult,
    LLMError,
    LLMUsage,
    YiemAgent,
    ask_agent,
    dump_messages,
    load_messages,
    resume_agent,
    take_response,
    tool,
)
from yiemagent.context import forget_old
from yiemagent.sessions import PostgresStore, Sessions, SQLiteStore, StoreError, _postgres
from yiemagent.sessions._sql import fill_in
from yiemagent.sessions._tables import ADDED_TABLES
from yiemagent.testing import tool_call

OLD_WORKER = """
import json, sys
from yiemagent import *
from yiemagent.context import forget_old
from yiemagent.sessions import *
from yiemagent.testing import *

def model(request):
    last = request["messages"][-1]
    if last["role"] == "user" and last["content"][0]["text"] == "buy":
        return tool_call("add", a=1, b=2)
    return {"content": "old", "usage": {"prompt_tokens": 1}}

def add(a: int, b: int) -> int:
    return a + b

def say(text, name="s", **options):
    with sessions.open(name) as agent:
        return ask_agent(agent, text, **options)

store = (PostgresStore if "://" in sys.argv[1] else SQLiteStore)(sys.argv[1])
tools = [tool(add, needs_approval=True)]
sessions = Sessions(lambda: YiemAgent(model, tools=tools, prepare_context=forget_old(6)), store)
"""


@pytest.fixture
def old(release_0_9, database):  # noqa: F811
    return lambda program: release_0_9(OLD_WORKER + program, database.address)


def new_worker(store, **options):
    def model(request):
        last = request["messages"][-1]
        buys = last["role"] == "user" and last["content"][0]["text"] == "buy"
        return tool_call("add", a=1, b=2) if buys else using("new", 10, 0)

    return workers(store, model, tools=[tool(add, needs_approval=True)], prepare_context=forget_old(6), **options)


WRITE_SOME = """
for number in range(15):
    say(f"q{number}", request_id=f"r{number}")
pending = say("buy", "waits").pending[0].id
print(json.dumps([dump_messages(sessions.history("s")), pending]))
"""


def assert_whole(sessions, written):
    messages, pending = written
    assert dump_messages(sessions.history("s")) == messages
    listed = [(each.id, each.preview, each.pending, each.usage) for each in sessions.list()]
    assert listed == [("waits", "buy", True, LLMUsage()), ("s", "q0", False, LLMUsage(15))]
    assert [each.id for each in sessions.pending()] == [pending]
    assert say(sessions, "q1", request_id="r1").replayed


def test_four_workers_upgrade_at_once_and_the_old_data_is_whole(database, old):
    written = old(WRITE_SOME)
    sessions = new_worker(database.store())
    for child in [Child(lambda: assert_whole(sessions, written)) for _ in range(4)]:
        child.result()
    assert answer(sessions.decide("waits", {written[1]: True})) == "new"


def test_a_kill_at_any_point_of_the_upgrade_harms_nothing(database, old, monkeypatch):
    written = old(WRITE_SOME)

    def upgrade_and_die(statements):
        if database.is_file:  # as that statement is about to run
            connect = sqlite3.connect

            def traced(*given, **options):
                connection = connect(*given, **options)
                last = fill_in(ADDED_TABLES[statements], {"prefix": "substr("})[:60]
                connection.set_trace_callback(lambda sql: sql.startswith(last) and die())
                return connection

            monkeypatch.setattr(sqlite3, "connect", traced)
        else:  # the whole upgrade is one message, so the server's side of it is what can be cut short
            cut = (*ADDED_TABLES[:statements], "SELECT pg_terminate_backend(pg_backend_pid())")
            monkeypatch.setattr(_postgres, "ADDED_TABLES", cut)
        with pytest.raises(StoreError):
            new_worker(database.store()).list()
        die()

    for statements in range(len(ADDED_TABLES)):
        assert Child(lambda: upgrade_and_die(statements)).wait() == -signal.SIGKILL  # noqa: B023
    assert_whole(new_worker(database.store()), written)


def test_the_two_releases_take_turns_on_one_conversation(database, old):
    hook = lambda call: BeforeToolCallResult(reason="a note that 0.9 has no field for", needs_approval=True)  # noqa: E731
    sessions = new_worker(database.store(), before_tool_call=hook)
    for number in range(12):
        answer(sessions.prompt("s", f"q{number}", request_id=f"r{number}"))
    (pending,) = say(sessions, "buy").pending
    assert old(f"""
with sessions.open("s") as agent:
    resume_agent(agent, {{"{pending.id}": True}})
    replayed = ask_agent(agent, "q1", request_id="r1").text
    ask_agent(agent, "dropped")
    rewind_agent(agent)
print(json.dumps([replayed, say("old one", request_id="old").text, say("buy").stop_reason]))
""") == ["new", "old", "needs_approval"]
    assert (sessions.list()[0].usage, sessions.list()[0].pending) == (LLMUsage(123), True)
    answer(sessions.decide("s", {sessions.pending()[0].id: Approve(by="ann")}))
    assert say(sessions, "old one", request_id="old").replayed
    assert history(sessions)[-10:] == ["buy", "", "3", "old", "old one", "old", "buy", "", "3", "new"]
    assert old("print(json.dumps([each.text for each in sessions.history('s')]))") == history(sessions)

    old("sessions.delete('s'); say('anew')")
    with sessions.open("s") as agent:
        assert [each.text for each in agent.messages] == ["anew", "old"]
        assert not ask_agent(agent, "q1", request_id="r1").replayed
    assert [each.preview for each in sessions.list()] == ["anew"] and sessions.export("s")["jobs"] == []


def test_an_old_worker_loses_no_waiting_message_and_refuses_only_what_it_would_misread(database, old):
    sessions = new_worker(database.store(), wake=nobody)
    ticket = sessions.prompt("fresh", "waits for a worker")
    (pending,) = say(sessions, "buy").pending
    with sessions.open("s") as agent:
        resume_agent(agent, {pending.id: Approve({"a": 5, "b": 5})})
    refusal = old("""
with sessions.open("fresh"):
    pass
try:
    sessions.history("s")
except StoreError as error:
    print(json.dumps(str(error)))
""")
    assert "format version 2" in refusal and "upgrade" in refusal
    assert sessions.recover() == 1 and sessions.work("fresh") and answer(ticket) == "new"


def test_a_role_that_may_add_no_table_keeps_the_old_features_until_the_manuals_sql_is_run(postgres, release_0_9):  # noqa: F811
    address = postgres.new_database()
    release_0_9(OLD_WORKER + "say('first')", address)
    role = address.rpartition("/")[2]
    manual = re.search(r"```sql\n(.*?)```", (ROOT / "docs" / "stores.md").read_text(), re.DOTALL)[1]
    for statement in ADDED_TABLES:
        assert " ".join(fill_in(statement, _postgres.DIALECT).split()) in " ".join(manual.split())
    with psycopg.connect(address, autocommit=True) as owner:
        owner.execute(f"CREATE ROLE {role} LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
        restricted = address.replace("//test@", f"//{role}@")
        with PostgresStore(restricted) as store:
            sessions = workers(store)
            assert say(sessions, "a").text == "re: a" and len(sessions.history("s", last=3)) == 3
            assert (sessions.pending(), sessions.abort("s"), sessions.expire(60)) == ([], False, 0)
            with pytest.raises(StoreError, match="Upgrading a database"):
                sessions.list()
        owner.execute(manual.replace("my_app", role))
        with PostgresStore(restricted) as store:
            sessions = workers(store)
            assert answer(sessions.prompt("s", "b")) == "re: b" and sessions.list()[0].preview == "first"


def test_pickles_from_0_9_load_with_the_new_fields(release_0_9):  # noqa: F811
    program = """
import base64, pickle
response = say("buy")
with sessions.open("s") as agent:
    done = resume_agent(agent, {response.pending[0].id: True})
print(json.dumps(base64.b64encode(pickle.dumps([response, done, AgentToolResult("a"), TextDeltaEvent("b")])).decode()))
"""
    response, done, result, event = pickle.loads(base64.b64decode(release_0_9(OLD_WORKER + program, ":memory:")))
    assert (response.pending[0].reason, done.messages[0].decision, result.cost) == ("", None, None)
    assert load_messages(dump_messages(done.messages)) == done.messages and done.usage == LLMUsage(1)
    assert event.to_dict() == {"type": "text_delta", "run_id": "", "session_id": None, "text": "b"}


def test_a_version_2_file_opens_whole(tmp_path):
    """The fixture and its expected history never change: every later release must pass this as it is."""
    expected, seen = json.loads((FIXTURES / "version-2.json").read_text()), []

    def model(request, run):
        seen.append((request.get("temperature"), run.deps))
        return f"re: {text_of(request['messages'][-1])}"

    def factory(shop=None):
        seen.append(shop)
        return YiemAgent(model, tools=[tool(lambda item: f"bought {item}", name="buy", needs_approval=True)])

    with SQLiteStore(shutil.copy(FIXTURES / "version-2.db", tmp_path)) as store:
        sessions = Sessions(factory, store)
        stored = {each.id: sessions.history(each.id) for each in sessions.list()}
        assert stored == {name: load_messages(messages) for name, messages in expected.items()}

        (info,) = (mine := sessions.of("ร้าน/1")).list()
        assert (info.id, info.usage.reasoning_tokens) == ("edited", 3)
        question, _, result, _ = mine.history("edited")
        assert question.content[1].filename == "list.pdf"
        assert (result.decision.by, result.decision.arguments) == (7, {"item": "Chablis"})

        with sessions.open("long") as agent:
            assert len(agent.messages) < 80 and ask_agent(agent, "message 0", request_id="r0").replayed

        crashed = sessions.ticket("crashed", "order")
        events = list(sessions.watch("crashed", after=crashed, timeout=WAIT))
        assert "may have run" in answer(crashed) and text_seen(events) == "Ordering." + answer(crashed)
        assert "Too dear." in answer(sessions.ticket("decided", "decision"))

        assert answer(sessions.ticket("queued", "done")) == "Answered."
        with pytest.raises(LLMError, match="The model is away"):
            answer(sessions.ticket("queued", "failed"))
        (pending,) = take_response(sessions.ticket("queued", "paused"), 0).pending
        assert answer(sessions.decide("queued", {pending.id: True})) == "re: bought Rioja"
        assert answer(sessions.ticket("queued", "waiting")) == "re: And then?"
        assert seen[-2:] == ["north", (0, {"user": 7})]
        sessions.close()
