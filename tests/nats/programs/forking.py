"""Uses a connection, forks four children that use it too, and uses it again. With "gevent", patches first."""

import sys

if "gevent" in sys.argv:
    from gevent import monkey

    monkey.patch_all()

import os
import threading
import warnings

from yiemagent import AgentTimeoutError
from yiemagent.nats import NatsConnection

warnings.filterwarnings("ignore", ".*multi-threaded, use of fork")  # Python 3.12 says so of any thread
connection = NatsConnection(sys.argv[1])
release = threading.Event()
echo = connection.serve("echo", lambda data: data + b" via %d" % os.getpid())
connection.serve("slow", lambda data: release.wait(60) and b"")
parent = os.getpid()


def ask(times):
    for number in range(times):
        question = b"%d.%d" % (os.getpid(), number)
        assert connection.request("echo", question, timeout=20) == question + b" via %d" % parent


ask(3)
children = []
for index in range(4):
    if (pid := os.fork()) == 0:
        if index == 0:
            echo.close()
            connection.close()
        elif index > 1:  # child 1 exits without a touch, and leaves all to the finalizers
            ask(50)
            try:
                connection.request("slow", timeout=0.2)
                sys.exit("the timeout did not fire")
            except AgentTimeoutError:
                pass
        sys.exit(0)
    children.append(pid)
ask(50)
assert [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children] == [0, 0, 0, 0]
ask(50)
release.set()
connection.close()
print("ok")
