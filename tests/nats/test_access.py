"""Addresses, passwords, TLS and permissions."""

import logging
import shutil
import socket
import ssl
import subprocess

import pytest

from tests.nats.helpers import SOON, eventually, in_background
from tests.support.nats import NatsServer
from yiemagent.nats import NatsConnection, NatsError

PASSWORD = "s3cr/et,#@x"


def echo(data):
    return data


def configured(tmp_path, text, *arguments):
    (tmp_path / "nats.conf").write_text(text)
    return NatsServer("-c", tmp_path / "nats.conf", *arguments)


def test_a_password_or_a_token_works_as_an_option_and_in_the_url(connect):
    with NatsServer("--user", "ann", "--pass", PASSWORD) as broker:
        connect(broker.url, user="ann", password=PASSWORD).serve("echo", echo)
        for spelled in (PASSWORD, "s3cr%2Fet%2C%23%40x"):
            assert connect(f"nats://ann:{spelled}@127.0.0.1:{broker.port}/\n").request("echo", "hi") == b"hi"
    with NatsServer("--auth", "t0ken") as broker:
        connect(broker.url, token="t0ken").publish("x")
        connect(f"t0ken@127.0.0.1:{broker.port}").publish("x")


def test_a_wrong_password_fails_at_once_and_is_never_shown(connect, caplog):
    caplog.set_level(logging.DEBUG)
    with NatsServer("--user", "ann", "--pass", "right") as broker:
        for connection in (
            connect(broker.url, user="ann", password=PASSWORD),
            connect(f"nats://ann:{PASSWORD}@127.0.0.1:{broker.port}"),
        ):
            with pytest.raises(NatsError, match=r"Authorization Violation.*Check the credentials") as caught:
                connection.request("x", timeout=None)
            assert "s3cr" not in f"{caught.value!r} {connection!r} {caplog.text}"
    assert sum("authentication error" in line for line in broker.log) <= 2


@pytest.mark.parametrize("url", ["", "http://ann:s3cret@h", "nats://ann:s3cret", "nats://h:99999", "nats://a b", [""]])
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="not a NATS URL") as caught:
        NatsConnection(url)
    assert "s3cret" not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        (None, {}, "url must be"),
        ([], {}, "url must be"),
        ("h", {"pasword": "x"}, "pasword is not an option"),
        ("h", {"error_cb": print}, "private event loop"),
        ("h", {"tls": True}, "SSLContext"),
        ("h", {"connect_timeout": "2"}, "connect_timeout must be a number"),
    ],
)
def test_a_bad_option_is_refused_when_the_connection_is_built(url, options, complaint):
    with pytest.raises(TypeError, match=complaint):
        NatsConnection(url, **options)


def test_tls_is_verified_and_survives_a_restart(connect, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("the openssl command is missing")
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "keyUsage=digitalSignature,keyCertSign"]
    subprocess.run([*make.split(), *names, "-keyout", key, "-out", cert], check=True, capture_output=True)
    with NatsServer("--tls", "--tlscert", cert, "--tlskey", key) as broker:
        connection = connect(broker.url.replace("nats:", "tls:"), tls=ssl.create_default_context(cafile=cert))
        connection.serve("echo", echo)
        assert connection.request("echo", "hi") == b"hi"
        broker.restart()
        assert connection.request("echo", "again") == b"again"
        with pytest.raises(NatsError, match=r"certificate verify failed.*TLS settings"):
            connect(broker.url).publish("x")


USERS = """authorization { users = [
    {user: admin, password: p}
    {user: caller, password: p, permissions: {publish: "Echo", subscribe: "_INBOX.>"}}
    {user: server, password: p, permissions: {subscribe: "Echo", publish: "_INBOX.>"}}
    {user: replier, password: p, permissions: {allow_responses: true}}
]}"""


@pytest.mark.parametrize("caller", ["admin", "caller"])
@pytest.mark.parametrize("server", ["admin", "server", "replier"])
def test_the_usual_narrow_permissions_are_enough_and_each_call_runs_once(connect, tmp_path, caller, server):
    ran = []
    with configured(tmp_path, USERS) as broker:
        service = connect(broker.url, user=server, password="p").serve("Echo", lambda data: ran.append(data) or data)
        connection = connect(broker.url, user=caller, password="p")
        assert [connection.request("Echo", text) for text in "abc"] == [b"a", b"b", b"c"]
        service.close(timeout=0)
    assert ran == [b"a", b"b", b"c"]


def test_a_call_is_not_sent_again_when_permissions_narrow_while_it_runs(connect, tmp_path, gate, caplog):
    caplog.set_level(logging.DEBUG, "yiemagent")
    with configured(tmp_path, USERS.replace('publish: "Echo"', 'publish: ">"')) as broker:
        service = connect(broker.url, user="admin", password="p").serve("Echo", gate.hold)
        call = in_background(connect(broker.url, user="caller", password="p").request, "Echo", "once")
        gate.next()
        (tmp_path / "nats.conf").write_text(USERS)
        broker.reload()
        eventually(lambda: "permissions violation" in caplog.text)
        gate.open()
        assert call.result(SOON) == b"once"
        service.close()
    assert gate.entered.empty()


def test_what_is_not_permitted_fails_at_once(connect, tmp_path):
    with configured(tmp_path, USERS) as broker:
        caller, server = (connect(broker.url, user=user, password="p") for user in ("caller", "server"))
        for use in (
            lambda: caller.publish("Other"),
            lambda: caller.request("Other", timeout=None),
            lambda: server.serve("Other", echo),
            lambda: server.request("Echo", timeout=None),
        ):
            with pytest.raises(NatsError, match=r"permissions violation.*Check this user's permissions"):
                use()


def test_a_request_crosses_accounts(connect, tmp_path):
    accounts = """accounts {
        A {users: [{user: a, password: p}], exports: [{service: echo}]}
        B {users: [{user: b, password: p}], imports: [{service: {account: A, subject: echo}}]}
    }"""
    with configured(tmp_path, accounts) as broker:
        connect(broker.url, user="a", password="p").serve("echo", echo)
        assert connect(broker.url, user="b", password="p").request("echo", "hi") == b"hi"


def test_a_node_that_the_cluster_named_takes_over(connect):
    with socket.create_server(("127.0.0.1", 0)) as free:
        route = f"nats://127.0.0.1:{free.getsockname()[1]}"
    cluster = ["--cluster_name", "c", "--auth", "t0ken", "--cluster"]
    with NatsServer(*cluster, route) as first, NatsServer(*cluster, "nats://127.0.0.1:-1", "--routes", route) as second:
        connect(second.url, token="t0ken").serve("echo", echo)
        caller = connect(f"nats://t0ken@127.0.0.1:{first.port}")
        eventually(lambda: replies(caller))
        first.stop()
        eventually(lambda: replies(caller))


def replies(connection):
    try:
        return connection.request("echo", "hi") == b"hi"
    except NatsError:
        return False
