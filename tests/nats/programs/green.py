"""NATS and Django's ORM in one process under gevent. Arguments: the URL and the number of rounds."""

from gevent import monkey

monkey.patch_all()

import asyncio  # noqa: E402
import logging  # noqa: E402
import sys  # noqa: E402

import django  # noqa: E402
import gevent  # noqa: E402
from django.conf import settings  # noqa: E402
from django.db import connection as database  # noqa: E402

from yiemagent import RunContext  # noqa: E402
from yiemagent.mcp import MCPClient  # noqa: E402
from yiemagent.nats import NatsConnection, NatsTransport, serve_tools  # noqa: E402

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
django.setup()


def query(number):
    with database.cursor() as cursor:
        return cursor.execute("select %s * 2", [number]).fetchone()[0]


def double(number: int, run: RunContext) -> int:
    run.progress(number)
    gevent.sleep(0.001)
    return query(number)


class Yielding(logging.Handler):
    """A log that goes over a network lets other greenlets in, in the middle of the loop's work."""

    def emit(self, record):
        gevent.sleep(0.001)


def user(client, number):
    seen = []
    assert client.call_tool("double", {"number": number}, on_progress=seen.append).text == str(query(number))
    assert seen == [number]


def bystander():
    while True:
        assert query(2) == 4
        gevent.sleep(0.0005)


logging.getLogger("yiemagent").addHandler(Yielding())
logging.getLogger("yiemagent").setLevel(logging.DEBUG)
other = gevent.spawn(bystander)
for _ in range(int(sys.argv[2])):
    with NatsConnection(sys.argv[1]) as first, NatsConnection(sys.argv[1].replace("127.0.0.1", "localhost")) as second:
        serve_tools(first, "tools", [double])
        client = MCPClient(NatsTransport(second, "tools", timeout=20))
        gevent.joinall([gevent.spawn(user, client, number) for number in range(20)], raise_error=True)
assert not other.dead
other.kill()
with NatsConnection(sys.argv[1]) as connection:
    connection.serve("echo", lambda data: data)

    async def inside_a_loop():
        await asyncio.sleep(0.01)
        return connection.request("echo", "hi", timeout=20)

    assert asyncio.run(inside_a_loop()) == b"hi"
print("ok")
