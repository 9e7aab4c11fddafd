import json
import time

import pytest

from examples.sommelier.service import SUBJECT, serve_sommelier
from tests.nats.test_demo import demo, lines_of
from tests.support.nats import find_nats_server
from yiemagent.nats import NatsError
from yiemagent.sessions import SQLiteStore


def repeat_all_that_was_asked(request):
    return " ".join(message["content"][0]["text"] for message in request["messages"] if message["role"] == "user")


@pytest.fixture
def shop(connect, tmp_path):
    caller = connect()

    def open_shop(**options):
        serve_sommelier(connect(), repeat_all_that_was_asked, SQLiteStore(tmp_path / "chats.db"), **options)
        return lambda sender, text: json.loads(caller.request(SUBJECT, {"sender": sender, "text": text}))["text"]

    return open_shop


def test_each_sender_has_one_conversation_on_any_server_until_a_new_topic(shop):
    say, _ = shop(), shop()
    assert [say("a", "red"), say("b", "white"), say("a", "dry")] == ["red", "white", "red dry"]
    assert "Of course" in say("a", "New topic!")
    assert "Of course" in say("stranger", "new topic")
    assert [say("a", "sweet"), say("b", "cold")] == ["sweet", "white cold"]


def test_a_conversation_expires_after_a_silence(shop):
    say = shop(forget_after=0.05)
    say("a", "red")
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
