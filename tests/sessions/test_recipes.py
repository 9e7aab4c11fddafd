"""The code of docs/stored-runs.md, with its two recipes on real worker processes and PostgreSQL."""

import os
import re
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress
from functools import partial

import psutil
import pytest
from billiard.pool import SIG_SOFT_TIMEOUT

from tests.support.agents import assert_balanced, echo, until
from tests.support.docs import ROOT, blocks
from tests.support.nats import NatsServer
from tests.support.watching import text_seen
from yiemagent import AgentError, take_response
from yiemagent.sessions import PostgresStore, Sessions

PAGE = ROOT / "docs" / "stored-runs.md"
WAIT = 60  # bounds a wait that includes the start of a worker process
RECIPES = ("# tasks.py", "# worker.py")
eventually = partial(until, seconds=WAIT, pause=0.02)


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The names that the page's blocks define, but for the recipes."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    for code in blocks(PAGE):
        if not code.lstrip().startswith(RECIPES):
            exec(compile(code, str(PAGE), "exec"), names)
    yield names
    names["sessions"].close()
    names["shop"].close()
    names["chats"].close()


def test_the_first_example_prints_its_answer(capsys, page):
    assert capsys.readouterr().out == "A Chablis."


def test_the_views_post_once_and_go_on_after_the_last_event_id(page):
    page["model"], page["app"].secret_key = echo, "key"
    ann, bo = page["app"].test_client(), page["app"].test_client()
    for user, client in enumerate((ann, bo)):
        with client.session_transaction() as session:
            session["user"] = user
    assert [ann.post("/chats/c/messages", data={"text": "a", "token": "t"}).status_code for _ in "12"] == [202, 202]
    whole = ann.get("/chats/c/events/t").text
    assert re.findall(r"event: (\w+)", whole) == ["run_start", "turn_start", "text_delta", "turn_end", "run_end"]
    cursors = re.findall(r"^id: (.*)", whole, re.MULTILINE)
    rest = ann.get("/chats/c/events/t", headers={"Last-Event-ID": cursors[2]}).text
    assert re.findall(r"^id: (.*)", rest, re.MULTILINE) == cursors[3:]
    assert bo.get("/chats/c/events/t").status_code == 404
    assert bo.get("/chats/c/events/t", headers={"Last-Event-ID": cursors[0]}).text == ""


class Site:
    """A recipe at work. `sessions` is the one that its views would import, and `start` adds a worker process."""

    def __init__(self, folder, stack, monkeypatch, database_url):
        self.folder, self.stack, self.monkeypatch = folder, stack, monkeypatch
        monkeypatch.setenv("DATABASE_URL", database_url)
        monkeypatch.setenv("SHOP", str(folder))
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        (folder / "reached").touch()
        store = stack.enter_context(PostgresStore(database_url))
        # It wakes nobody, so that whatever happens is the recipe's doing, and not that of the test's waiting.
        self.onlooker = Sessions(lambda: None, store, wake=lambda id: None)

    def load(self, file_name, settings=""):
        """Save the recipe under its name, and import it as a view would."""
        (code,) = [each for each in blocks(PAGE) if each.lstrip().startswith(f"# {file_name}")]
        path = self._recipe = self.folder / file_name
        path.write_text(f"from tests.sessions.programs.shop import make_agent{code}{settings}")
        names = runpy.run_path(str(path), run_name=path.stem)
        self.stack.enter_context(names["store"])
        self.sessions = names["sessions"]
        return names

    def hurry(self):
        """Give workers that start from now on a lease of 1 second, and have them call `recover` as often."""
        code, changes = re.subn(r"(lease=|wait\(|periodic_task\()30\b", r"\g<1>1", self._recipe.read_text())
        assert changes == 2
        self._recipe.write_text(code)

    def spawn(self, *arguments):
        process = subprocess.Popen([sys.executable, *arguments], cwd=self.folder)
        self.stack.callback(kill, process)
        return process

    def reached(self):
        """Each place at which a worker has waited for the gate, with that worker's process id."""
        return [(what, int(pid)) for what, pid in map(str.split, (self.folder / "reached").read_text().splitlines())]

    def open_gate(self):
        (self.folder / "gate").touch()

    def answer(self, ticket, session_id="s"):
        return take_response(self.onlooker.ticket(session_id, ticket.request_id), WAIT).text


class CelerySite(Site):
    """The broker is a folder, so it needs no server."""

    def set_up(self):
        folders = {name: self.folder / name for name in ("data_folder_in", "data_folder_out", "processed_folder")}
        for each in folders.values():
            each.mkdir()
        options = {name: str(each) for name, each in folders.items()}
        options |= {"control_folder": str(self.folder / "control"), "store_processed": True, "polling_interval": 0.05}
        for name in [name for name in os.environ if name.startswith("CELERY_")]:  # they would overrule the recipe's
            self.monkeypatch.delenv(name)
        self.monkeypatch.setenv("BROKER_URL", "filesystem://")
        settings = f"celery.conf.update(broker_transport_options={options}, worker_enable_remote_control=False)"
        self.stack.enter_context(closing(self.load("tasks.py", settings)["celery"]))
        stopped = threading.Event()

        def deliver():
            """With one folder for both directions, a worker can take a message's file before it is written."""
            while not stopped.wait(0.02):
                for message in folders["data_folder_out"].iterdir():
                    if message.stat().st_size:
                        message.rename(folders["data_folder_in"] / message.name)

        postman = threading.Thread(target=deliver)
        postman.start()
        self.stack.callback(postman.join)
        self.stack.callback(stopped.set)

    def start(self):
        quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        return self.spawn("-m", "celery", "-A", "tasks", "worker", "--concurrency=1", *quiet)

    def start_recovering(self):
        self.spawn("-m", "celery", "-A", "tasks", "beat")
        return self.start()


class NatsSite(Site):
    def set_up(self):
        self.broker = self.stack.enter_context(NatsServer("--trace"))
        self.monkeypatch.setenv("NATS_URL", self.broker.url)
        self.stack.enter_context(self.load("worker.py")["connection"])

    def start(self):
        before, process = self.times_logged("[SUB agent.work workers"), self.spawn("worker.py")
        eventually(lambda: self.times_logged("[SUB agent.work workers") > before)
        return process

    start_recovering = start  # each worker does

    def times_logged(self, words):
        return sum(words in line for line in list(self.broker.log))


def family(process):
    """The process and its children, by their ids."""
    parent = psutil.Process(process.pid)
    return {each.pid: each for each in [parent, *parent.children(recursive=True)]}


def kill(process):
    if process.poll() is None:
        for each in family(process).values():
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@pytest.fixture(params=[CelerySite, NatsSite])
def site(request, tmp_path, monkeypatch, postgres):
    with ExitStack() as stack:
        made = request.param(tmp_path, stack, monkeypatch, postgres.new_database())
        made.set_up()
        yield made


def test_a_worker_process_answers_and_when_it_is_killed_another_goes_on_and_repeats_nothing(site):
    site.hurry()
    doomed = site.start()
    greeting = site.sessions.of("ann").prompt("s", "Hello")
    assert int(site.answer(greeting, "~owner:ann/s").removeprefix("Hello from ")) in family(doomed)

    ticket, later = site.sessions.prompt("s", "Pay."), site.sessions.follow_up("s", "Thanks")
    reached = eventually(site.reached)
    kill(doomed)
    site.open_gate()
    heir = site.start_recovering()
    assert "may have run" in site.answer(ticket) and site.reached() == reached
    assert int(site.answer(later).removeprefix("Thanks from ")) in family(heir)
    events = list(site.onlooker.watch("s", after=ticket))
    assert_balanced(events)
    assert text_seen(events) == site.answer(ticket) + site.answer(later)


only_celery = pytest.mark.parametrize("site", [CelerySite], indirect=True)


@only_celery
def test_celerys_warm_shutdown_waits_for_the_run_and_for_those_behind_it(site, capfd):
    worker = site.start()
    ticket, later = site.sessions.prompt("s", "Pay."), site.sessions.follow_up("s", "Thanks")
    ((_, pid),) = eventually(site.reached)
    worker.terminate()
    eventually(lambda: "Warm shutdown" in capfd.readouterr().out)
    site.open_gate()
    assert worker.wait(WAIT) == 0
    assert (site.answer(ticket), site.answer(later)) == ("The till says: paid", f"Thanks from {pid}")
    assert site.reached() == [("pay", pid)]


@pytest.mark.parametrize("site", [NatsSite], indirect=True)
def test_a_nats_worker_that_is_told_to_stop_finishes_its_step_and_hands_over(site):
    old = site.start()
    ticket, later = site.sessions.prompt("s", "Pay."), site.sessions.follow_up("s", "Thanks")
    eventually(site.reached)
    new = site.start()
    old.send_signal(signal.SIGTERM)
    eventually(lambda: site.times_logged("[UNSUB"))
    site.open_gate()
    assert old.wait(WAIT) == 0
    assert site.answer(ticket) == "The till says: paid" and site.reached() == [("pay", old.pid)]
    assert site.answer(later) == f"Thanks from {new.pid}"


@only_celery
def test_a_soft_time_limit_fails_a_tool_or_a_run_and_the_same_process_answers_the_next_message(site):
    def run_out_of_time(place):
        """Send the signal that Celery would. By the clock, it could come before the worker has got there."""
        os.kill(eventually(lambda: dict(site.reached()).get(place)), SIG_SOFT_TIMEOUT)

    site.start()
    paying = site.sessions.prompt("t", "Pay.")
    run_out_of_time("pay")
    assert "SoftTimeLimitExceeded" in site.answer(paying, "t")
    ticket, later = site.sessions.prompt("s", "Think."), site.sessions.follow_up("s", "Thanks")
    run_out_of_time("think")
    with pytest.raises(AgentError, match="SoftTimeLimitExceeded"):
        site.answer(ticket)
    pid = int(site.answer(later).removeprefix("Thanks from "))
    assert site.reached() == [("pay", pid), ("think", pid)]
