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


def go_on():
    threading.main_thread().join()
    with NatsConnection(sys.argv[1].replace("127.0.0.1", "localhost")) as late:
        late.publish("events", {"run_id": "after the main thread"})


if sys.version_info[:2] != (3, 12):  # whose first releases start no thread once the main one has ended
    threading.Thread(target=go_on).start()
else:
    sink(RunEndEvent(run_id="after the main thread"))
