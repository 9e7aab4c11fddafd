"""An endpoint's logins and certificates, and what it makes of the environment and of odd servers."""

import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import urllib3

from tests.support.llm_server import Raw
from yiemagent._base.cancel import CancelScope
from yiemagent._http.endpoint import Endpoint, HttpError, HttpTimeoutError, check_headers


def get(url, headers=None, scope=None, **options):
    endpoint = Endpoint(url, **options)
    try:
        with endpoint.request("GET", headers=headers, scope=scope) as reply:
            return reply.status, reply.read()
    finally:
        endpoint.close()


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder with a self-signed certificate for a server, and one for a client."""
    if not shutil.which("openssl"):
        pytest.skip("install openssl, which makes the test's certificates")
    folder = tmp_path_factory.mktemp("keys")
    for name in ("server", "client"):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
        command += f" -out {name}.crt -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    (folder / "client.pem").write_text((folder / "client.crt").read_text() + (folder / "client.key").read_text())
    return folder


def tls(keys, wants_a_certificate=False):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(keys / "server.crt", keys / "server.key")
    if wants_a_certificate:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(keys / "client.crt")
    return context


def test_verify_names_an_authority_and_beats_the_environment(serve, keys, monkeypatch):
    url = serve(Raw("ok"), tls=tls(keys)).url
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(keys / "client.crt"))
    assert get(url, verify=str(keys / "server.crt")) == get(url, verify=keys / "server.crt") == (200, b"ok")
    with pytest.raises(HttpError, match="certificate"):
        get(url)
    with pytest.raises(HttpError, match="certificate"):
        get(url, verify=None)
    with pytest.warns(urllib3.exceptions.InsecureRequestWarning):
        assert get(url, verify=False) == (200, b"ok")
    with pytest.raises(HttpError, match="names /no/such/file"):
        get(url, verify="/no/such/file")


def test_a_client_certificate_is_shown_only_by_the_endpoint_that_has_it(serve, keys):
    server, verify = serve(Raw("ok"), tls=tls(keys, wants_a_certificate=True)), str(keys / "server.crt")
    for cert in (str(keys / "client.pem"), keys / "client.pem", (str(keys / "client.crt"), str(keys / "client.key"))):
        assert get(server.url, verify=verify, cert=cert) == (200, b"ok")
    with pytest.raises(HttpError):
        get(server.url, verify=verify)
    with pytest.raises(HttpError, match="/no/such/file") as raised:
        get(server.url, verify=verify, cert="/no/such/file")
    assert (raised.value.transient, len(server.requests)) == (False, 3)


def test_a_client_certificate_does_not_switch_verification_off(serve, keys):
    with pytest.raises(HttpError, match="certificate verify failed"):
        get(serve(Raw("ok"), tls=tls(keys)).url, cert=str(keys / "client.pem"))


def test_auth_is_a_pair_or_a_callable_and_beats_other_logins(serve):
    def sign(request):
        request.headers["Authorization"] = f"Signed {request.method}"
        return request

    server = serve(Raw("ok"))
    get(server.url.replace("//", "//other:login@"), auth=("me", "pw"))
    get(server.url, {"authorization": "Bearer key"}, auth=sign)
    assert [request.headers["authorization"] for request in server.requests] == ["Basic bWU6cHc=", "Signed GET"]
    assert Endpoint(server.url, auth=("me", "pw")).secrets == ["pw", "bWU6cHc="]


def test_auth_can_answer_a_challenge(serve):
    server = serve(Raw("", 401, headers={"WWW-Authenticate": 'Digest realm="r", nonce="n"'}), Raw("ok"))
    assert get(server.url, auth=requests.auth.HTTPDigestAuth("me", "pw")) == (200, b"ok")
    assert server.requests[1].headers["authorization"].startswith('Digest username="me"')


def test_what_auth_raises_reaches_the_caller(serve):
    def no_token(request):
        raise FileNotFoundError("token")

    with pytest.raises(FileNotFoundError):
        get(serve().url, auth=no_token)


@pytest.mark.parametrize(("name", "value"), [("auth", "me:secret"), ("verify", ""), ("verify", 1), ("cert", 1)])
def test_a_bad_option_is_refused_at_once_by_name(name, value):
    with pytest.raises(TypeError, match=f"^{name} must") as raised:
        Endpoint("http://127.0.0.1:1", **{name: value})
    assert "secret" not in str(raised.value)


def test_a_bad_url_or_header_is_refused():
    with pytest.raises(TypeError, match="base_url must be a string"):
        Endpoint(None, "base_url")
    with pytest.raises(ValueError, match="must be a URL"):
        Endpoint("http://127.0.0.1:port")
    for headers in ({"a b": "c"}, {"a": "b\nc"}):
        with pytest.raises(ValueError, match="header"):
            check_headers(headers)


def test_has_login_says_whether_the_url_holds_one():
    assert [Endpoint(f"http://{login}127.0.0.1:1").has_login for login in ("", "me@", ":pw@")] == [False, True, True]


def test_netrc_is_not_read(serve, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pw\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server = serve(Raw("ok"))
    get(server.url, {"authorization": "Bearer key"})
    assert server.requests[0].headers["authorization"] == "Bearer key"


def test_the_environment_is_read_at_the_first_request_only(serve, monkeypatch):
    proxy, endpoint = serve(Raw("by proxy")), Endpoint(serve(Raw("direct")).url)
    for _ in range(2):
        with endpoint.request("GET") as reply:
            assert reply.read() == b"direct"
        monkeypatch.setenv("HTTP_PROXY", proxy.root)


def test_a_redirect_is_handed_over_with_its_body_unread(serve):
    def step(request):
        def writes():
            yield "HTTP/1.1 307 Go\r\nLocation: /elsewhere\r\nContent-Length: 9\r\n\r\n"
            request.wait_for_hangup()

        return Raw(writes(), status=None)

    with Endpoint(serve(step).url).request("GET", scope=CancelScope(5)) as reply:
        assert (reply.status, reply.headers["location"]) == (307, "/elsewhere")


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(serve, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "ftp://me:pw@127.0.0.1:1")
    with pytest.raises(HttpError, match=r"proxy ftp://127\.0\.0\.1:1.*HTTP_PROXY") as raised:
        get(serve().url)
    assert "pw" not in str(raised.value) and not raised.value.transient


def test_the_deadline_cuts_a_socks_proxy_that_says_nothing(serve, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"socks5://127.0.0.1:{proxy.getsockname()[1]}")
        with pytest.raises(HttpTimeoutError, match="connecting to"):
            get(serve().url, scope=CancelScope(0.2))


def test_a_hosts_next_address_is_tried_and_an_unknown_host_is_final(serve, monkeypatch):
    server, real = serve(Raw("ok")), socket.getaddrinfo
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))

        def resolve(host, *args, **kwargs):
            if host == "127.0.0.1":
                return real(host, *args, **kwargs)
            if host != "model.invalid":
                raise socket.gaierror(socket.EAI_NONAME, "unknown")
            ports = (refusing.getsockname()[1], server.port)
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port)) for port in ports]

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        assert get("http://model.invalid") == (200, b"ok")
        with pytest.raises(HttpError, match="Check the host's name") as raised:
            get("http://other.invalid")
    assert not raised.value.transient


def test_https_to_a_plain_server_says_so():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(get, f"https://127.0.0.1:{listener.getsockname()[1]}")
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert "start the URL with http://" in str(asking.exception(5))


def test_a_file_that_holds_no_certificate_or_no_key_is_named_as_the_cause(serve, keys):
    url, verify = serve(Raw("ok"), tls=tls(keys)).url, str(keys / "server.crt")
    mismatched = (str(keys / "client.crt"), str(keys / "server.key"))
    for wrong in ({"verify": keys / "server.key"}, {"cert": keys / "client.crt"}, {"cert": mismatched}):
        with pytest.raises(HttpError, match="verify names a certificate, and cert one with its key"):
            get(url, **{"verify": verify, **wrong})
