"""Interrupts one kind of call at seeded points, and prints each point after which the next call failed.

It is a process of its own because an interrupt inside `Thread.start` can leave a record in `threading` for good.
"""

import random
import sys
import threading

from tests.nats.helpers import Peer, eventually
from tests.support.interrupts import CtrlC, SoftTimeLimit, from_another_thread, interrupt, interruptions
from tests.support.nats import NatsServer
from yiemagent import RunContext, RunStartEvent
from yiemagent.mcp import MCPClient
from yiemagent.nats import NatsConnection, NatsEventSink, NatsTransport

kind, start, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
run = RunContext()  # shared, so that a leak of its signal's lock shows


def answer(body):
    return {"result": {"tools": [], "content": [{"type": "text", "text": "3"}]}}


class Caller:
    def __init__(self):
        self.connection = NatsConnection(broker.url)
        self.client = MCPClient(NatsTransport(self.connection, "ask"))
        self.sink = NatsEventSink(self.connection, "events")

    def publish(self):
        return self.connection.publish("news") is None

    def request(self):
        return b"result" in self.connection.request("ask", run=run)

    def tool(self):
        return self.client.call_tool("add", run=run).text == "3"

    def event(self):
        self.sink(RunStartEvent())

    def works(self):
        if kind != "event":
            return getattr(self, kind)()
        self.sink(RunStartEvent(run_id="next"))
        while b'"next"' not in listener.receive()[1]:
            pass
        return True


def loop_has_ended():
    return not any(each.name == "yiemagent-nats" and each.is_alive() for each in threading.enumerate())


def action():
    getattr(callers[-1], kind)()


def start_afresh():
    callers.pop().connection.close()
    eventually(loop_has_ended)
    callers.append(Caller())


def points():
    if start == "warm":
        yield from interruptions(action, count)
        return
    action()
    start_afresh()
    total = interrupt(action, None)
    chance = random.Random(0)
    for point in chance.sample(range(1, total + 1), min(count, total)):
        start_afresh()
        error = chance.choice([CtrlC, SoftTimeLimit])
        interrupt(action, point, error)
        yield f"{error.__name__} at point {point} of {total}"


with NatsServer() as broker, Peer(broker) as responder, Peer(broker) as listener:
    responder.respond("ask", answer)
    listener.subscribe("events")
    callers = [Caller()]
    for name in points():
        if (outcome := from_another_thread(callers[-1].works)) is not True:
            print(f"{name}: {outcome!r}")
            break
    start_afresh()
print("done")
