"""Ends without closing anything, with a handler that hangs and an event that was only just given to the sink."""

import sys
import threading

from yiemagent import RunEndEvent
from yiemagent.nats import NatsConnection, NatsEventSink

connection = NatsConnection(sys.argv[1])
entered = threading.Event()
connection.serve("hang", lambda data: entered.set() or threading.Event().wait())
connection.publish("hang")
entered.wait()
NatsEventSink(NatsConnection(sys.argv[1]), "events")(RunEndEvent(run_id="dropped"))
sink = NatsEventSink(NatsConnection(sys.argv[1]), "events")
sink(RunEndEvent(run_id="kept"))
