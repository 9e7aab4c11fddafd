"""An exception from a signal handler, at any point of a call, leaves the agent and the conversation usable."""

import contextvars
import os
import sys
import threading

import pytest

from tests.support.agents import WAIT, add, assert_acceptable, echo, texts
from tests.support.interrupts import from_another_thread, interruptions
from yiemagent import YiemAgent, ask_agent, prompt_agent, rewind_agent, stream_agent, take_response, tool
from yiemagent.mcp import MCPClient
from yiemagent.sessions import MemoryStore, Sessions, SQLiteStore
from yiemagent.testing import InProcessServer, tool_call

# A value above some 3,000 tries every point, which takes minutes.
POINTS = int(os.environ.get("YIEMAGENT_TEST_INTERRUPTS", "150"))


def model(request):
    assert_acceptable(request)
    if texts(request, "user")[-1] == "add" and request["messages"][-1]["role"] == "user":
        return {"content": [block for _ in range(2) for block in tool_call("add", a=1, b=2)["content"]]}
    return iter(["re: ", texts(request, "user")[-1]])


def ask(agent):
    ask_agent(agent, "add", timeout=WAIT)


def stream(agent):
    for _ in stream_agent(agent, "add", timeout=WAIT):
        pass


def leave_a_stream(agent):
    for event in stream_agent(agent, "add"):
        if event.to_dict()["type"] == "tool_exec_end":
            break


def prompt(agent):
    take_response(prompt_agent(agent, "add"), WAIT)


def rewind(agent):
    ask_agent(agent, "hello")
    rewind_agent(agent)


def assert_usable(agent, where):
    for send in (ask_agent, lambda *given: take_response(prompt_agent(*given), WAIT)):
        assert from_another_thread(lambda: send(agent, "next").text) == "re: next", where  # noqa: B023
    rewind_agent(agent, None)


@pytest.mark.no_cover
@pytest.mark.parametrize("action", [ask, stream, leave_a_stream, prompt, rewind])
@pytest.mark.parametrize("tools", ["plain", "timed", "parallel", "mcp"])
def test_the_next_call_on_an_agent_works(action, tools):
    options = {
        "plain": {"tools": [add]},
        "timed": {"tools": [tool(add, timeout=WAIT)]},
        "parallel": {"tools": [add], "parallel_tool_execute": True},
        "mcp": {"mcp_server": MCPClient(InProcessServer([add]))},
    }
    agent = YiemAgent(model, event_sink=lambda event: None, **options[tools])
    for where in interruptions(lambda: action(agent), POINTS):
        assert_usable(agent, where)


def open_and_ask(sessions):
    with sessions.open("a", timeout=0) as agent:
        ask_agent(agent, "add")


def open_and_prompt(sessions):
    with sessions.open("a", timeout=0) as agent:
        prompt(agent)


def stream_a_session(sessions):
    for _ in sessions.stream("a", "add", wait=0):
        pass


def read_and_delete(sessions):
    sessions.history("a")
    sessions.delete("a", timeout=0)


@pytest.mark.no_cover
@pytest.mark.parametrize("action", [open_and_ask, open_and_prompt, stream_a_session, read_and_delete])
@pytest.mark.parametrize("kind", ["memory", "file"])
def test_the_conversation_is_free_at_once_and_its_records_are_whole(action, kind, tmp_path):
    def next_request():
        with sessions.open("a", timeout=0) as agent:  # no wait: the lease must have been released, not left to lapse
            text = ask_agent(agent, "next").text
            assert sessions.history("a") == agent.messages
        sessions.delete("a")
        return text

    with MemoryStore() if kind == "memory" else SQLiteStore(tmp_path / "chat.db") as store:
        sessions = Sessions(lambda: YiemAgent(model, tools=[add]), store, lease=3600)
        for where in interruptions(lambda: action(sessions), POINTS):
            assert from_another_thread(next_request) == "re: next", where


def test_no_interrupt_leaves_a_context_variable_behind():
    """A client that is called directly later would take itself for a part of the run that was interrupted."""
    agent, before = YiemAgent(lambda request: iter(["Hi."])), dict(contextvars.copy_context())
    for where in interruptions(lambda: (rewind_agent(agent, None), ask_agent(agent, "a")), sys.maxsize):
        assert dict(contextvars.copy_context()) == before, where


def test_no_interrupt_leaves_the_budget_of_an_argument_check_behind():
    execute, before = tool(add).execute, dict(contextvars.copy_context())
    for where in interruptions(lambda: execute({"a": 1, "b": 2}), sys.maxsize):
        assert dict(contextvars.copy_context()) == before, where


def test_other_callers_get_their_answers_while_one_is_interrupted():
    agent, done, answers = YiemAgent(echo), threading.Event(), []

    def neighbour():
        while not done.is_set():
            answers.append(take_response(prompt_agent(agent, "mine"), WAIT).text)
            answers.append(ask_agent(agent, "mine", timeout=WAIT).text)

    thread = threading.Thread(target=neighbour)
    thread.start()
    try:
        assert len(list(interruptions(lambda: ask_agent(agent, "theirs"), POINTS))) > 100
    finally:
        done.set()
        thread.join()
    assert set(answers) == {"re: mine"}


def test_a_reader_never_sees_the_history_shrink():
    """The reader looks at every point at which the writer could be switched out."""
    agent, lengths = YiemAgent(model, tools=[add]), [0]
    sys.setprofile(lambda *_: lengths.append(len(agent.messages)))
    try:
        ask(agent)
        ask(agent)
    finally:
        sys.setprofile(None)
    assert lengths == sorted(lengths) and lengths[-1] == 10
