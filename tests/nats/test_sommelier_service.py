import json
import time
from contextlib import ExitStack

import pytest

from examples.sommelier.service import SUBJECT, serve_sommelier
from tests.nats.helpers import eventually
from tests.nats.test_demo import demo, lines_of
from tests.support.nats import find_nats_server
from yiemagent.nats import NatsError
from yiemagent.sessions import Sessions, SQLiteStore


def repeat_all_that_was_asked(request):
    return " ".join(message["content"][0]["text"] for message in request["messages"] if message["role"] == "user")


@pytest.fixture
def new_store(tmp_path):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(SQLiteStore(tmp_path / "chats.db"))


@pytest.fixture
def shop(new_store, connect):  # in this order, so that the servers end before their stores are closed
    caller = connect()

    def say(sender, text, **more):
        return json.loads(caller.request(SUBJECT, {"sender": sender, "text": text, **more}))["text"]

    def open_shop(**options):
        serve_sommelier(connect(), repeat_all_that_was_asked, new_store(), **options)
        return say

    return open_shop


def test_each_sender_has_one_conversation_on_any_server_until_a_new_topic(shop):
    say, _ = shop(), shop()
    assert [say("a", "red"), say("b", "white"), say("a", "dry")] == ["red", "white", "red dry"]
    assert "Of course" in say("a", "New topic!")
    assert "Of course" in say("stranger", "new topic")
    assert [say("a", "sweet"), say("b", "cold")] == ["sweet", "white cold"]


def test_a_message_that_is_sent_again_under_its_id_is_answered_once(shop):
    say, _ = shop(), shop()
    assert [say("a", "red", id="1"), say("a", "red", id="1"), say("a", "dry", id="2")] == ["red", "red", "red dry"]


def test_a_new_server_answers_what_an_earlier_one_left(shop, new_store):
    ticket = Sessions(lambda: None, new_store(), wake=lambda sender: None).prompt("a", "red")  # and then it died
    say = shop()
    eventually(lambda: ticket.done)
    assert say("a", "dry") == "red dry"


def test_a_conversation_expires_after_a_silence(shop, new_store):
    say = shop(forget_after=0.05)
    say("a", "red")
    store = new_store()
    eventually(lambda: not store.poll(["a"])["a"].is_held)  # the reply can come before its worker has let go
    time.sleep(0.1)
    assert say("a", "white") == "white"


def test_a_malformed_request_is_told_the_form(shop):
    with pytest.raises(NatsError, match="a request is"):
        shop()(7, "red")


def test_the_virtual_customer_talks_until_its_tool_ends_the_chat():
    lines = lines_of(demo(module="examples.sommelier.customer", NATS_SERVER=find_nats_server()))
    assert "scripted stand-in" in lines[0]
    assert [line.split()[0] for line in lines[1:]] == ["Sommelier:", "Customer:"] * 2 + ["Sommelier:", "The"]
    assert "nothing in stock" in lines[3]
    assert lines[-1].startswith('The customer left. Sold on "Try the Mendoza Malbec 2021 at $17')
