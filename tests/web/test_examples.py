import pytest

from examples.flask_chat.__main__ import stand_in
from examples.flask_chat.app import create_app
from tests.web.test_sse import read


def say(client, text, **more):
    with client.post("/say", json={"text": text, "id": text, **more}) as response:
        return read([response.data]) if response.status_code == 200 else response.status_code


@pytest.fixture
def app(tmp_path):
    return create_app(stand_in, tmp_path, "key")


@pytest.mark.parametrize(("allowed", "answer"), [(True, "Ordered 2 of Mendoza Malbec 2021."), (False, "Nothing")])
def test_the_flask_chat_streams_and_orders_only_what_was_approved(app, tmp_path, allowed, answer):
    client = app.test_client()
    client.get("/")
    events = say(client, "What goes with steak?")
    assert [each["tool_name"] for each in events if each["type"] == "tool_exec_end"] == ["search_wines", "check_stock"]
    assert say(client, "Order 2.")[-1]["response"]["stop_reason"] == "needs_approval"
    assert say(client, "Hello?") == 409
    (order,) = client.get("/pending").json["pending"]
    assert order["id"] in client.get("/").text
    first, again = (client.post("/decide", json={"decisions": {order["id"]: allowed}}) for _ in range(2))
    assert first.json["text"].startswith(answer) and again.status_code == 409
    assert (tmp_path / "orders.txt").exists() == allowed


def test_the_flask_chat_belongs_to_its_cookie_and_keeps_text_as_text(app):
    mine, other = app.test_client(), app.test_client()
    assert say(other, "No cookie") == 403
    mine.get("/"), other.get("/")
    say(mine, "</script><img src=x> with steak")
    say(mine, "Order 1.")
    with mine.session_transaction() as cookie:
        say(other, "Theirs", chat=cookie["chat"], session_id=cookie["chat"])
    decisions = {mine.get("/pending").json["pending"][0]["id"]: True}
    assert other.post("/decide", json={"decisions": decisions}).status_code == 409
    assert "Theirs" not in mine.get("/").text and "steak" not in other.get("/").text.split("saved")[1]
    assert "<img" not in mine.get("/").text and say(mine, " ") == 400
