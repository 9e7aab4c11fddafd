import json
import math
from contextlib import closing

import psutil
import pytest

from yiemagent.mcp import clients_from_config

from .http_peer import HttpPeer
from .support import call, peer_command

PROGRAM, *ARGUMENTS = peer_command()
REMOTE = {"url": "https://mcp.invalid/mcp"}  # never used, so never looked up


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("CELLAR", "ไวน์ ${KEPT}")
    env = {"A": "${CELLAR}", "B": "${env:CELLAR}", "C": "${UNSET_HERE:-plain}", "PORT": 80, "D": "a//b/*c*/,]"}
    env["E"] = "$ecret"
    entry = json.dumps({"command": PROGRAM, "args": ARGUMENTS, "env": env, "cwd": "${workspaceFolder}", "x": math.nan})
    off = '{"command": "${UNSET_HERE}", "disabled": true}'
    path = tmp_path / ".vscode" / "mcp.json"
    path.parent.mkdir()
    path.write_text(f'// mine\r\n{{"servers": {{"cellar": {entry}, /* old */ "off": {off},}},}}', encoding=encoding)
    children = psutil.Process().children()
    [client] = clients_from_config(path, include=["about"], needs_approval=True, timeout=30)
    assert psutil.Process().children() == children
    with client:
        assert [(each.name, each.needs_approval) for each in client.list_tools()] == [("cellar_about", True)]
        about = call(client, "cellar_about")
    assert [about["env"][name] for name in "ABC"] == ["ไวน์ ${KEPT}", "ไวน์ ${KEPT}", "plain"]
    assert [about["env"][name] for name in ("PORT", "D", "E")] == ["80", "a//b/*c*/,]", "$ecret"]
    assert about["cwd"] == str(tmp_path)


@pytest.mark.parametrize(("key", "kind"), [("url", None), ("serverUrl", "streamable-http"), ("httpUrl", "HTTP")])
def test_the_spellings_of_a_remote_server(monkeypatch, key, kind):
    monkeypatch.setenv("TOKEN", "ann")
    with HttpPeer() as peer:
        entry = {key: peer.url, "type": kind, "headers": {"Authorization": "Bearer ${TOKEN}"}}
        [client] = clients_from_config({"mcpServers": {"crm": entry}}, env={"FOR": "stdio only"})
        with closing(client):
            assert client.call_tool("crm_whoami").text == "Bearer ann"


def test_an_entrys_list_of_allowed_tools_holds_under_either_name():
    with HttpPeer() as peer:

        def names(**entry):
            [client] = clients_from_config({"mcpServers": {"crm": {"url": peer.url, **entry}}})
            with client:
                return [each.name for each in client.list_tools()]

        assert names(includeTools=["echo"]) == names(tools=["echo"]) == ["crm_echo"]
        assert names(tools=["*"]) == names() and len(names()) > 1
        assert names(tools=[]) == []


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("npx", "must be an object"),
        ({}, 'either a "command" or a "url"'),
        (REMOTE | {"command": "npx"}, 'either a "command" or a "url"'),
        (REMOTE | {"type": "sse"}, '"sse" is not supported'),
        (REMOTE | {"type": "ws"}, "'ws' is unknown"),
        (REMOTE | {"type": "stdio"}, 'needs a "command"'),
        (REMOTE | {"disabled": "true"}, "true or false"),
        (REMOTE | {"headers": {"Key": "hunter2\nX"}}, "header Key"),
        (REMOTE | {"headers": {"Key": "hunter2${UNSET_HERE}"}}, "headers.Key.* UNSET_HERE, which is not set"),
        ({"url": "mcp.invalid?key=hunter2"}, "must be a URL"),
        ({"command": "npx", "args": "-y hunter2"}, '"args" must be a list'),
        ({"command": "npx", "args": ["${input:key}"]}, "only an editor"),
        ({"command": "npx", "env": ["A=hunter2"]}, '"env" must be an object'),
        ({"command": "npx", "env": {"KEY": "$API_KEY"}}, "env.KEY.* in braces"),
        (REMOTE | {"headers": {"Authorization": "Bearer $TOKEN"}}, "headers.Authorization.* in braces"),
        ({"command": "npx", "disabledTools": ["drop"]}, "includeTools"),
    ],
)
def test_a_bad_entry_is_named_with_its_cause_and_no_value(entry, cause):
    with pytest.raises(ValueError, match=f"server 'bad': .*{cause}") as caught:
        clients_from_config({"mcpServers": {"good": REMOTE, "bad": entry}})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "line 1"),
        (b'/* a\nb */ {"servers": {\n"a" 1}}', "line 3"),
        (b'{"servers": {"caf\xe9": {}}}', "not in UTF-8"),
        (b'{"servers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' is given twice"),
        (b'{"a": {"command": "x"}}', 'must have "mcpServers"'),
        (b"[]", 'must have "mcpServers"'),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, data, cause):
    (tmp_path / "mcp.json").write_bytes(data)
    with pytest.raises(ValueError, match=rf"mcp\.json.*{cause}"):
        clients_from_config(tmp_path / "mcp.json")


def test_an_unknown_option_is_refused():
    with pytest.raises(TypeError, match="prefix is not an option"):
        clients_from_config({"servers": {}}, prefix="a")
