"""A store with many users: 200 requests at once, and a list among 100,000 conversations. Each function yields rows."""

import os
import random
import sqlite3
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import median
from typing import Any

import psycopg

from yiemagent import YiemAgent, ask_agent, tool
from yiemagent.sessions import PostgresStore, Sessions
from yiemagent.testing import tool_call

from .compare import HERE
from .contenders import bill
from .databases import NO_POSTGRES, databases, is_postgres, postgres_server, store_at
from .parts import Rows, median_seconds
from .stub_llm import CUSTOMER

THREADS, REQUESTS_EACH, TURN_SECONDS, LINK_SECONDS = 200, 5, 0.5, 0.005
FEW, MANY, PAGE = 100, 100_000, 50


@contextmanager
def _behind_slow_link(dsn: str, port: int) -> Iterator[str]:
    command = [sys.executable, HERE / "slow_link.py", str(port), str(LINK_SECONDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as link:
        try:
            yield dsn.replace(f":{port}/", f":{int(link.stdout.readline())}/")
        finally:
            link.terminate()


def _slow_model(request: dict[str, Any]) -> Any:
    time.sleep(TURN_SECONDS)
    if request["messages"][-1]["role"] != "user":
        return "Done."
    calls = [tool_call("bill", prices=[number, 2], customer=CUSTOMER) for number in range(2)]
    return {"content": [block for call in calls for block in call["content"]]}


def _ask(agent: YiemAgent) -> None:
    messages = ask_agent(agent, "Two bills, please.").messages
    assert [message.text for message in messages[-3:]] == ["2", "3", "Done."]


def _requests_a_second(request: Callable[[str], object]) -> float:
    """Each thread is a user with a new conversation, who asks again as soon as the answer comes."""

    def chat(session_id: str) -> None:
        for _ in range(REQUESTS_EACH):
            request(session_id)

    with ThreadPoolExecutor(THREADS) as pool:
        started = time.perf_counter()
        list(pool.map(chat, [os.urandom(8).hex() for _ in range(THREADS)]))
        return THREADS * REQUESTS_EACH / (time.perf_counter() - started)


def many_at_once(rounds: int) -> Rows:
    label = f"Requests a second from {THREADS} threads"
    new_agent = partial(YiemAgent, _slow_model, tools=[tool(bill)])

    def unstored(session_id: str) -> None:
        _ask(new_agent())

    def stored(sessions: Sessions, session_id: str) -> None:
        with sessions.open(session_id) as agent:
            _ask(agent)

    with postgres_server() as server, ExitStack() as stack:
        if server is None:
            yield label, NO_POSTGRES
            return
        dsn = stack.enter_context(_behind_slow_link(server.new_database(), server.port))
        with psycopg.connect(dsn, autocommit=True) as connection:
            seconds = median_seconds(lambda: connection.execute("SELECT 1"), 21)
        yield "A round trip to PostgreSQL over the slow link", f"{seconds * 1e3:.1f} ms"
        requests = {"no store": unstored}
        for size in (10, 20):
            store = stack.enter_context(PostgresStore(dsn, max_connections=size))
            requests[f"PostgreSQL, {size} connections"] = partial(stored, Sessions(new_agent, store))
        rates = defaultdict(list)
        for _ in range(rounds):
            for name in random.sample(list(requests), len(requests)):
                rates[name].append(_requests_a_second(requests[name]))
    for name, each in rates.items():
        share = median(each) / median(rates["no store"])
        yield f"{label}, {name}", f"{median(each):.0f} ({min(each):.0f} to {max(each):.0f}), {share:.0%}"


def _fill(address: str, count: int) -> None:
    """Have one real conversation, and copy its rows until there are `count`, with `FEW` for each owner."""
    with store_at(address) as store, Sessions(lambda: YiemAgent(lambda _: "word " * 60), store).open("first") as agent:
        ask_agent(agent, "word " * 30)
    owners = count // FEW
    statements = [
        f"""WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {count})
            INSERT INTO yiemagent_sessions (id, held_until, updated)
            SELECT '~owner:' || (n % {owners}) || '/chat-' || n, 0, updated - n FROM numbers, yiemagent_sessions""",
        """INSERT INTO yiemagent_records
            SELECT id, position, record FROM yiemagent_sessions, yiemagent_records WHERE id <> 'first'""",
        """INSERT INTO yiemagent_derived
            SELECT id, name, covered, value FROM yiemagent_sessions, yiemagent_derived WHERE id <> 'first'""",
    ]
    if is_postgres(address):
        statements.append("ANALYZE")  # as its autovacuum would have done while the tables grew
    with closing(psycopg.connect(address) if is_postgres(address) else sqlite3.connect(address)) as connection:
        for statement in statements:
            connection.execute(statement)
        connection.commit()


def _pages(sessions: Sessions, count: int) -> dict[str, Callable[[], list[Any]]]:
    middle = None
    for _ in range(max(count // 2000, 1)):
        middle = sessions.list(min(count // 2, 1000), before=middle)[-1]
    return {
        "the first page": partial(sessions.list, PAGE),
        "a page half way down": partial(sessions.list, PAGE, before=middle),
        "one owner's first page": partial(sessions.of(0).list, PAGE),
    }


def listing(rounds: int) -> Rows:
    with databases(2) as addresses:
        for kind, pair in addresses.items():
            with ExitStack() as stack:
                pages = {}
                for count, address in zip((FEW, MANY), pair, strict=True):
                    _fill(address, count)
                    store = stack.enter_context(store_at(address))
                    pages[count] = _pages(Sessions(lambda: YiemAgent(lambda _: ""), store), count)
                for name in pages[FEW]:
                    assert len(pages[FEW][name]()) == len(pages[MANY][name]()) == PAGE
                    times = defaultdict(list)
                    for count in [FEW, MANY] * 20 * rounds:
                        times[count].append(median_seconds(pages[count][name], 1) * 1e3)
                    few, many = median(times[FEW]), median(times[MANY])
                    value = f"{few:.2f} ms among {FEW}, {many:.2f} ms among {MANY:,}: {many / few:.2f}×"
                    yield f"`list` on {kind}, {name}", value
