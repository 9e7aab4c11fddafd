"""Two users of a Flask app on two workers sign in to a server on the official SDK."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import requests

from .support import HERE, free_port, installed, serving


@pytest.mark.parametrize("sdk", ["sdk1", "sdk2"])
def test_each_user_calls_as_themselves_across_an_expiry(sdk, tmp_path):
    def get(url, user):
        reply = requests.get(url, cookies={"user": user}, timeout=60)
        reply.raise_for_status()
        return reply

    def chat_on_both_workers_at_once():
        """The number of refreshes that the server has seen."""
        visits = [(worker, user) for worker in workers for user in ("ann", "bob")] * 2
        answers = list(pool.map(lambda visit: get(f"{visit[0]}/chat", visit[1]).json(), visits))
        for (_, user), answer in zip(visits, answers, strict=True):
            assert (answer["said"].split()[0], answer["tools"]) == (user, ["whoami", f"for_{user}", "listTools"])
        return max(int(answer["said"].split()[1]) for answer in answers)

    port, *ports = (free_port() for _ in range(3))
    workers = [f"http://127.0.0.1:{each}" for each in ports]
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        server = [installed(f"{sdk}/bin/python"), HERE / "sdk_oauth_server.py", str(port)]
        url = stack.enter_context(serving(server, port))
        for each in ports:
            app = [sys.executable, HERE / "oauth_app.py", str(each), url, f"{workers[1]}/callback", tmp_path]
            stack.enter_context(serving(app, each))
        for user in ("ann", "bob"):
            sign_in = get(f"{workers[0]}/chat", user).json()["sign_in"]
            back = get(re.sub(r"state=[\w-]+", rf"\g<0>~{user}", sign_in), user)
            assert (back.url.startswith(workers[1]), back.text) == (True, "Signed in.")
        refreshes = chat_on_both_workers_at_once()
        for _ in range(2):
            time.sleep(5.1)  # the server's clock is what expires its tokens
            before, refreshes = refreshes, chat_on_both_workers_at_once()
            assert refreshes >= before + 2
