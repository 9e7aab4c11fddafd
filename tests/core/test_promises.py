"""The eight promises of the README, one test each, and their hardest cases."""

import asyncio
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.agents import (
    WAIT,
    Child,
    Gate,
    add,
    assert_acceptable,
    assert_balanced,
    echo,
    library_threads,
    results,
    text_of,
    texts,
    until,
)
from yiemagent import (
    AbortedError,
    AgentContext,
    AgentError,
    AgentTimeoutError,
    AgentToolResult,
    Limits,
    LLMError,
    Retry,
    YiemAgent,
    abort_agent,
    ask_agent,
    follow_up,
    prompt_agent,
    resume_agent,
    stop_agent,
    take_response,
    tool,
)
from yiemagent.testing import ScriptedModel, tool_call


def test_promise_1_every_message_gets_one_outcome_and_it_reaches_its_caller():
    def model(request):
        if texts(request, "user")[-1].endswith("7"):
            raise LLMError(echo(request))
        return echo(request)

    agent = YiemAgent(model, prepare_context=lambda state: AgentContext("", state.messages[-1:]))

    def caller(number):
        chance, wrong = random.Random(number), []
        for index in range(12):
            text, send = f"{number}.{index}", chance.choice([prompt_agent, follow_up, ask_agent])
            try:
                sent = send(agent, text)
                time.sleep(chance.random() / 100)
                got = sent.text if send is ask_agent else take_response(sent, WAIT).text
            except LLMError as error:
                got = str(error)
            wrong += [(text, got)] * (got != f"re: {text}")
        return wrong

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(caller, range(32))) == [[]] * 32
    assert len(agent.messages) == 2 * 32 * 11
    with pytest.raises(AgentTimeoutError):
        take_response(agent, 0)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("at", range(14))
def test_promise_2_every_request_holds_a_history_that_a_provider_accepts(at, parallel):
    events = []

    def sink(event, run):
        events.append(event)
        if len(events) == at + 1:
            run.signal.abort()

    def model(request):
        assert_acceptable(request)
        last = request["messages"][-1]
        return (
            {"content": [tool_call("add", a=n, b=1)["content"][0] for n in range(3)]}
            if text_of(last) == "go"
            else "done"
        )

    agent = YiemAgent(model, tools=[add], parallel_tool_execute=parallel, event_sink=sink)
    try:
        ask_agent(agent, "go")
    except AbortedError:
        assert "done" not in [message.text for message in agent.messages]
    events += [None] * 14
    assert ask_agent(agent, "next").text == "done"
    assert_balanced(filter(None, events))


@pytest.mark.parametrize("failure", [LLMError("x"), ValueError("x"), 42, {"choices": []}, tool_call("add", a=1, b=1)])
def test_promise_3_a_failed_run_leaves_the_agent_usable(failure):
    agent = YiemAgent(ScriptedModel(failure, echo), tools=[add], limits=Limits(max_turns=1), retry=Retry(attempts=1))
    with pytest.raises(AgentError):
        take_response(prompt_agent(agent, "a"), WAIT)
    assert take_response(prompt_agent(agent, "b"), WAIT).text == "re: b"


def test_promise_4_no_call_runs_twice_unless_the_model_asked_twice():
    ran, call, flaky = [], tool_call("pay"), LLMError("busy", retryable=True)
    model = ScriptedModel(flaky, call, flaky, LLMError("down"), LLMError("down"), "paid", call, "paid again")
    agent = YiemAgent(model, tools=[tool(lambda: ran.append(1), name="pay")], retry=Retry(max_delay=0))
    for _ in range(2):
        with pytest.raises(LLMError, match="down"):
            ask_agent(agent, "pay", request_id="r")
    assert (resume_agent(agent).text, len(ran)) == ("paid", 1)
    assert (ask_agent(agent, "pay", request_id="r").text, len(ran)) == ("paid", 1)
    assert (ask_agent(agent, "again").text, len(ran)) == ("paid again", 2)


@pytest.mark.parametrize("end", ["abort", "stop", "deadline"])
@pytest.mark.parametrize("wait", ["backoff", "tool timeout", "parallel batch"])
def test_promise_5_every_wait_is_bounded_and_abort_and_stop_wake_it(wait, end):
    gate = Gate(deaf=True)
    reply = {
        "backoff": lambda _: gate.entered.set() or LLMError("busy", retryable=True, retry_after=600),
        "tool timeout": tool_call("timed"),
        "parallel batch": [tool_call("wait"), tool_call("wait")],
    }[wait]
    tools = [gate.tool(), gate.tool(name="timed", timeout=600)]
    agent = YiemAgent(ScriptedModel(reply), tools=tools, parallel_tool_execute=True, retry=Retry(max_delay=600))
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(ask_agent, agent, "go", timeout=0.2 if end == "deadline" else None)
        if end != "deadline":
            gate.reached()
            (abort_agent if end == "abort" else stop_agent)(agent)
        assert isinstance(asked.exception(WAIT / 2), AgentTimeoutError if end == "deadline" else AbortedError)
    gate.open()


def test_promise_6_it_works_inside_a_running_asyncio_loop():
    async def main():
        agent = YiemAgent(echo)
        return ask_agent(agent, "a").text, take_response(prompt_agent(agent, "b"), WAIT).text

    assert asyncio.run(main()) == ("re: a", "re: b")


@pytest.mark.parametrize("preload", [False, True])
def test_promise_6_it_works_under_gevent(preload):
    program = f"""
{"import yiemagent" if preload else ""}
from gevent import monkey; monkey.patch_all()
import gevent, time
from yiemagent import *
from yiemagent.testing import tool_call
def model(request):
    time.sleep(0.001)
    last = request["messages"][-1]
    text = last["content"][0]["text"]
    return text if last["role"] == "tool" else {{"content": [tool_call(n, text=text)["content"][0] for n in "ab"]}}
say = lambda text: time.sleep(0.001) or text
agent = YiemAgent(model, tools=[tool(say, name="a"), tool(say, name="b", timeout=60)], parallel_tool_execute=True)
def talk(n):
    return (ask_agent(agent, str(n), timeout=60) if n % 2 else take_response(follow_up(agent, str(n)))).text
print([each.get() for each in [gevent.spawn(talk, n) for n in range(40)]] == [str(n) for n in range(40)])
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=100, text=True) == "True\n"


def test_promise_6_a_fork_leaves_the_parents_run_with_the_parent():
    gate = Gate()
    model = ScriptedModel(tool_call("wait"), echo, echo)
    agent = YiemAgent(model, tools=[gate.tool()])
    tickets = [prompt_agent(agent, "a"), follow_up(agent, "b")]
    gate.reached()

    def child():
        for ticket in tickets:
            with pytest.raises(AbortedError, match="parent"):
                take_response(ticket)
        text = take_response(prompt_agent(agent, "child"), WAIT).text
        assert_acceptable(model.requests[-1])
        return text, gate.calls

    assert Child(child).result() == ("re: child", 1)
    gate.open()
    assert [take_response(ticket, WAIT).text for ticket in tickets] == ["re: a", "re: b"]


@pytest.mark.parametrize("module", ["psycopg.connection", "yiemagent.mcp._stdio.process"])
def test_promise_6_a_fork_waits_for_an_import_that_the_library_has_begun(module):
    program = f"""
import os, signal, sys, threading
from yiemagent import *
from yiemagent.sessions import PostgresStore
from yiemagent.testing import *

def count(items: list[int]) -> int:
    return len(items)

def talk():
    from yiemagent.mcp import StdioTransport
    PostgresStore("host=127.0.0.1 port=1")
    agent = YiemAgent(ScriptedModel(tool_call("count", items=[1, 2]), "done"), tools=[count])
    return ask_agent(agent, "go").messages[2].text

begun, forking = threading.Event(), threading.Event()

def hold(event, args):
    if event == "import" and args[0] == "{module}":
        begun.set()
        forking.wait()

sys.addaudithook(hold)
os.register_at_fork(before=forking.set)
threading.Thread(target=talk).start()
begun.wait()
if not (child := os.fork()):
    signal.alarm(20)
    print(talk(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=100, text=True) == "2\n"


def test_promise_6_a_run_that_gevent_carries_into_a_child_runs_no_tool_there():
    program = """
from gevent import monkey; monkey.patch_all()
import os, time
from yiemagent import *
from yiemagent.testing import *
pay = tool(lambda: os.write(1, b"paid "), name="pay")
model = ScriptedModel(lambda _: time.sleep(0.2) or tool_call("pay"), "done")
ticket = prompt_agent(YiemAgent(model, tools=[pay]), "go")
if not (child := os.fork()):
    time.sleep(0.5)
    os._exit(0)
os.waitpid(child, 0)
print(take_response(ticket).text)
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=100, text=True) == "paid done\n"


def test_promise_7_importing_and_building_start_no_thread_and_do_no_io():
    program = """
import sys, threading
import yiemagent, yiemagent.context, yiemagent.sessions, yiemagent.testing
light = not {"asyncio", "nats", "psycopg"} & set(sys.modules)
from yiemagent.mcp import HttpTransport, StdioTransport
from yiemagent.nats import NatsConnection, NatsTransport
seen = []
io = ("socket.", "subprocess.", "sqlite3.", "open")
sys.addaudithook(lambda event, _: event.startswith(io) and seen.append(event))
servers = [StdioTransport(["x"]), HttpTransport("http://127.0.0.1:1")]
servers.append(NatsTransport(NatsConnection("nats://127.0.0.1:1"), "s"))
yiemagent.YiemAgent(yiemagent.OpenAIChat("m", base_url="http://127.0.0.1:1"), mcp_server=servers)
yiemagent.sessions.SQLiteStore("never.db")
print(light, threading.active_count(), seen)
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60, text=True) == "True 1 []\n"


def test_promise_7_an_idle_agent_owns_no_thread():
    agents = [YiemAgent(echo) for _ in range(200)]
    for agent in agents:
        take_response(prompt_agent(agent, "a"), WAIT)
        ask_agent(agent, "b", timeout=600)
    assert until(lambda: not library_threads())


@pytest.mark.parametrize(
    "hook", [lambda _: 1 / 0, lambda _: True, lambda _: False, lambda _: "ok", lambda _: {"block": False}]
)
def test_promise_8_a_before_hook_fails_closed(hook):
    ran = []
    agent = YiemAgent(
        ScriptedModel(tool_call("t"), "done"), tools=[tool(lambda: ran.append(1), name="t")], before_tool_call=hook
    )
    ask_agent(agent, "go")
    assert not ran and results(agent)[0].text.startswith("Tool execution was blocked: ")


def test_promise_8_an_after_hook_fails_closed():
    def hook(call):
        raise ValueError(f"cannot mask {call.result.text}")

    events, model = [], ScriptedModel(tool_call("t"), "done")
    secret = tool(lambda: AgentToolResult("s3cret", details="s3cret"), name="t")
    agent = YiemAgent(model, tools=[secret], after_tool_call=hook, event_sink=events.append)
    ask_agent(agent, "go")
    assert results(agent)[0].is_error
    assert "s3cret" not in f"{model.requests} {events} {agent.messages}"


def test_promise_8_an_observer_cannot_fail_a_run():
    agent = YiemAgent(ScriptedModel(tool_call("add", a=1, b=1), "2"), tools=[add], event_sink=lambda _: 1 / 0)
    assert (ask_agent(agent, "go").text, results(agent)[0].text) == ("2", "2")


def test_promise_8_nor_can_an_observer_that_exits_the_agents_thread():
    assert take_response(prompt_agent(YiemAgent(echo, event_sink=sys.exit), "a"), WAIT).text == "re: a"
