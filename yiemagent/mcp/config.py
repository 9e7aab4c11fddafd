"""Clients for the servers in a desktop client's configuration file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._base.jsonable import from_json, to_json
from .client import MCPClient, Transport
from .http import HttpTransport
from .protocol import Json, object_at
from .stdio import StdioTransport

_CLIENT_OPTIONS = ("include", "needs_approval", "on_elicit")
_STDIO_OPTIONS = ("timeout", "era", "env", "cwd")
_HTTP_OPTIONS = ("timeout", "era", "headers", "auth", "verify", "cert")

_URL_KEYS = ("url", "serverUrl", "httpUrl")
_ALLOWED_TOOLS_KEYS = ("tools", "includeTools")
_KINDS = {"stdio": "stdio", "local": "stdio", "http": "http", "streamablehttp": "http", "remote": "http"}
# Other unknown keys are the desktop client's own business. To ignore one of these would give the wrong server or tools.
_UNSUPPORTED = {
    "envFile": "put its variables under env",
    "disabledTools": "list the tools to keep under includeTools",
    "excludeTools": "list the tools to keep under includeTools",
}
_VARIABLE = re.compile(r"\$\{([^{}]*)\}")
# Some clients read "$KEY" or "Bearer $KEY" as a variable, and others as that very text.
_VARIABLE_WITHOUT_BRACES = re.compile(r"(\w+ )?\$[A-Z_][A-Z0-9_]*")
# Editors allow comments and last commas. Strings are matched too, so that nothing inside one is taken for either.
_STRING = r'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])", re.DOTALL)


def clients_from_config(path_or_dict: str | os.PathLike[str] | Mapping[str, Any], **options: Any) -> list[MCPClient]:
    """Return an `MCPClient` for each enabled server in a desktop client's configuration.

    `path_or_dict` is the path of a JSON file, or its content as a dict, with the servers under `mcpServers` or
    `servers`. Each server's name becomes its client's `prefix`, and `${VAR}` is read from the environment. Nothing
    starts until it is used, but a configuration does run commands, so load only one that you trust.

    `options` are the keywords of `MCPClient` (except `prefix`), `StdioTransport` and `HttpTransport`. Each goes to
    every server that takes it, and where an entry has the same setting, the entry's wins.

    A mistake in the configuration raises `ValueError`, which names the entry and the cause. A file that cannot be
    opened raises `OSError`, and an unknown option `TypeError`.
    """
    known = sorted({*_CLIENT_OPTIONS, *_STDIO_OPTIONS, *_HTTP_OPTIONS})
    if unknown := sorted(options.keys() - set(known)):
        raise TypeError(f"{unknown[0]} is not an option of clients_from_config; it takes {', '.join(known)}")
    variables = {"userHome": os.path.expanduser("~")}
    config: object
    if isinstance(path_or_dict, Mapping):
        source, config = "the MCP config", path_or_dict
    elif isinstance(path_or_dict, str | os.PathLike):
        path = Path(path_or_dict).expanduser()
        source, config = str(path), _read(path)
        folder = path.absolute().parent
        variables["workspaceFolder"] = str(folder.parent if folder.name in (".vscode", ".cursor") else folder)
    else:
        raise TypeError(f"clients_from_config takes a file's path or a dict, not {type(path_or_dict).__name__}")
    clients = []
    for name, entry in _entries(config, source).items():
        try:
            if _is_enabled(entry):
                clients.append(_Entry(entry, variables | dict(os.environ)).client(name, options))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source}, server {name!r}: {error}") from None
    return clients


def _read(path: Path) -> object:
    data = path.read_bytes()
    try:
        try:
            return from_json(data, object_pairs_hook=_without_repeats)
        except ValueError as error:
            text = getattr(error, "doc", None)  # a syntax error carries the text, as the parser decoded it
            if text is None:
                raise
        for extra in (_COMMENT, _LAST_COMMA):  # blanked and not cut, so that an error's line and column stay right
            text = extra.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
        return from_json(text, object_pairs_hook=_without_repeats)
    except UnicodeError:
        raise ValueError(f"{path} is not in UTF-8; save it with that encoding") from None
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    found: Json = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
        found[key] = value
    return found


def _entries(config: object, source: str) -> Json:
    top = config if isinstance(config, Mapping) else {}
    sections = [top.get("mcpServers"), top.get("servers"), object_at(top, "mcp").get("servers")]
    present = [section for section in sections if section is not None]
    if not present or not all(isinstance(section, Mapping) for section in present):
        raise ValueError(f'{source} must have "mcpServers" or "servers": an object with an entry for each server')
    try:
        return _without_repeats([pair for section in present for pair in section.items()])
    except ValueError as error:
        raise ValueError(f"{source}: the server {error}") from None


def _is_enabled(entry: object) -> bool:
    if not isinstance(entry, Mapping):
        raise ValueError(f'it must be an object with a "command" or a "url", not {type(entry).__name__}')
    for key in ("disabled", "enabled"):
        if not isinstance(entry.get(key), bool | None):
            raise ValueError(f'"{key}" must be true or false, without quotes')
    return entry.get("disabled") is not True and entry.get("enabled") is not False


class _Entry:
    """One server's settings. No error shows a value, as any may be a key."""

    def __init__(self, entry: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        self._entry = {key: value for key, value in entry.items() if value not in (None, "")}
        self._variables = variables

    def client(self, name: str, options: Json) -> MCPClient:
        for key, advice in _UNSUPPORTED.items():
            if self._entry.get(key):
                raise ValueError(f'"{key}" is not supported; {advice}')
        own: Json = {}
        for key in _ALLOWED_TOOLS_KEYS:
            if key in self._entry and "*" not in (names := self._list(key)):
                own["include"] = names
        transport = self._stdio(options) if self._kind() == "stdio" else self._http(options)
        return MCPClient(transport, prefix=name, **_only(_CLIENT_OPTIONS, options) | own)

    def _kind(self) -> str:
        has = {"stdio": "command" in self._entry, "http": any(key in self._entry for key in _URL_KEYS)}
        stated = self._entry.get("type", self._entry.get("transport"))
        if stated is None:
            if has["stdio"] == has["http"]:
                raise ValueError('it must have either a "command" or a "url"')
            return "stdio" if has["stdio"] else "http"
        spelled = re.sub(r"[-_ ]", "", str(stated).lower())
        if spelled == "sse":
            raise ValueError('the type "sse" is not supported; most such servers also have the type "http", at /mcp')
        if spelled not in _KINDS:
            shown = repr(stated) if isinstance(stated, str) else "given"
            raise ValueError(f'the type {shown} is unknown; write "stdio" or "http"')
        if not has[_KINDS[spelled]]:
            needed = "command" if _KINDS[spelled] == "stdio" else "url"
            raise ValueError(f'its type is "{stated}", so it needs a "{needed}"')
        return _KINDS[spelled]

    def _stdio(self, options: Json) -> Transport:
        is_list = isinstance(self._entry["command"], list)
        program, *words = (self._list("command") or [""]) if is_list else [self._text("command")]
        own: Json = {"env": {**(options.get("env") or {}), **self._mapping("env")}}
        if "cwd" in self._entry:
            own["cwd"] = os.path.expanduser(self._text("cwd"))
        command = [os.path.expanduser(program), *words, *self._list("args")]
        return StdioTransport(command, **_only(_STDIO_OPTIONS, options) | own)

    def _http(self, options: Json) -> Transport:
        url, *others = {self._text(key) for key in _URL_KEYS if key in self._entry}
        if others:
            raise ValueError("it has two different URLs")
        headers, shared = self._mapping("headers"), options.get("headers") or {}
        if headers and callable(shared):
            raise ValueError('its "headers" cannot be combined with a headers function')
        own: Json = {"headers": {**shared, **headers}} if headers else {}
        return HttpTransport(url, **_only(_HTTP_OPTIONS, options) | own)

    def _text(self, key: str) -> str:
        if not isinstance(self._entry[key], str | os.PathLike):
            raise ValueError(f'"{key}" must be a string')
        return self._expand(self._entry[key], key).strip()

    def _list(self, key: str) -> list[str]:
        values = self._entry.get(key, [])
        if not isinstance(values, list | tuple):
            raise ValueError(f'"{key}" must be a list, with an item for each word or name')
        return [self._expand(value, key) for value in values]

    def _mapping(self, key: str) -> dict[str, str]:
        values = self._entry.get(key) or {}
        if not isinstance(values, Mapping):
            raise ValueError(f'"{key}" must be an object of names and values')
        for name, value in values.items():
            if isinstance(value, str) and _VARIABLE_WITHOUT_BRACES.fullmatch(value):
                raise ValueError(f'"{key}.{name}" seems to name a variable; put the name in braces, as in ${{NAME}}')
        return {name: self._expand(value, f"{key}.{name}") for name, value in values.items() if value is not None}

    def _expand(self, value: object, where: str) -> str:
        def look_up(found: re.Match[str]) -> str:
            name, has_default, default = found[1].removeprefix("env:").partition(":-")
            if has_default:
                return self._variables.get(name) or default
            if name.startswith("input:"):
                raise ValueError(f'"{where}" uses ${{{name}}}, which only an editor can ask for; use a variable')
            if name not in self._variables:
                raise ValueError(f'"{where}" uses the environment variable {name}, which is not set')
            return self._variables[name]

        if isinstance(value, bool | int | float):  # people leave the quotes off a port or a flag
            return to_json(value)
        if not isinstance(value, str | os.PathLike):
            raise ValueError(f'"{where}" holds {type(value).__name__}, where a string must be')
        return _VARIABLE.sub(look_up, os.fspath(value))


def _only(names: tuple[str, ...], options: Json) -> Json:
    return {name: options[name] for name in names if name in options}
