"""An agent's tools: its own, those of its MCP servers, and `listTools`."""

from collections.abc import Mapping, Sequence
from operator import is_
from types import MappingProxyType
from typing import TypeAlias

from attrs import define

from .._base.logs import log
from ..errors import MCPError, describe
from ..events import ErrorEvent
from ..results import ToolListing
from ..run import RunContext, raise_if_aborted
from ..tools.definition import AgentTool
from ._catalog import NO_TOOLS, Listing
from .client import BuiltInTransport, MCPClient, Transport
from .protocol import Json, call_error

MCPServer: TypeAlias = MCPClient | Transport | Sequence[MCPClient | Transport]
Tools: TypeAlias = Mapping[str, AgentTool]

LIST_TOOLS = "listTools"
_DESCRIPTION = "List all tools, after asking the tool servers for new ones. Use it when none of your tools fits."
_KEPT_MERGES = 4  # one agent may serve several users, and be looked at from outside a run


@define
class _Server:
    client: MCPClient
    failure: str | None = None  # the one last reported
    failed_in: str | None = None  # the run's id


class Discovery:
    """One for each agent. It takes no lock: its state is replaced whole, and a race costs at most a second merge."""

    def __init__(self, mcp_server: MCPServer, local: Tools) -> None:
        given = mcp_server if isinstance(mcp_server, list | tuple) else [mcp_server]
        self._servers = [_Server(client) for client in dict.fromkeys(map(_client_for, given))]
        self._local = local
        self._merges: tuple[tuple[list[Listing], Tools], ...] = ()
        self._offered: Tools | None = None
        self._reported: dict[str, object] = {}
        self._list_tools: AgentTool | None = None

    def tools(self, run: RunContext) -> Tools:
        """What this run may call: the same object for as long as nothing changes. It raises only on abort."""
        tools = self._merged([self._listing_from(server, run)[0] for server in self._servers], run)
        if run.run_id or self._offered is None:
            self._offered = tools
        return tools

    def _listing_from(self, server: _Server, run: RunContext, refresh: bool = False) -> tuple[Listing, MCPError | None]:
        new_run = not run.run_id or server.failed_in != run.run_id
        try:
            listing, error = server.client._listing(run, refresh=refresh, even_if_slow=False, retry=new_run)
        except Exception as other:  # as when the headers function fails: we cannot tell whose list to use
            raise_if_aborted(run.signal)
            listing, error = NO_TOOLS, other if isinstance(other, MCPError) else call_error(describe(other))
        if error is None:
            server.failure = None
        elif server.failure != str(error) or (run.run_id and new_run):
            server.failure = str(error)
            log.warning("Could not list an MCP server's tools: %s", error)
            run.emit(ErrorEvent(error))
        if error is not None and run.run_id:
            server.failed_in = run.run_id
        return listing, error

    def _merged(self, listings: list[Listing], run: RunContext) -> Tools:
        for known, merged in self._merges:
            if all(map(is_, known, listings)):
                return merged
        tools = dict(self._local)
        taken = {LIST_TOOLS, *tools}
        for listing in listings:
            for problem in listing.problems:
                self._report(problem, run)
            for tool in listing.tools:
                if tool.name not in taken:
                    taken.add(tool.name)
                    tools[tool.name] = tool
                elif tools.get(tool.name) is not tool:
                    self._report(_clash(listing.server_names[tool.name]), run)
        if self._servers:
            self._list_tools = self._list_tools or AgentTool(
                LIST_TOOLS, _DESCRIPTION, {"type": "object", "properties": {}}, self._list, label="List tools"
            )
            tools.setdefault(LIST_TOOLS, self._list_tools)
        merged = MappingProxyType(tools)
        self._merges = ((listings, merged), *self._merges[: _KEPT_MERGES - 1])
        return merged

    def _report(self, problem: str, run: RunContext) -> None:
        mine = object()
        if self._reported.setdefault(problem, mine) is mine:
            run.emit(ErrorEvent(MCPError(problem)))

    def _list(self, args: Json, run: RunContext | None = None) -> ToolListing:
        run = run or RunContext()
        before = self._offered or {}
        outcomes = [self._listing_from(server, run, refresh=True) for server in self._servers]
        tools = self._merged([listing for listing, _ in outcomes], run)
        added = tuple(name for name in tools if name not in before)
        failures = [str(error) for _, error in outcomes if error]
        lines = [
            *failures,
            f"New tools, callable from your next turn: {', '.join(added)}" if added else "No new tools.",
            f"All {len(tools)} tools:",
            *(f"- {name}: {' '.join(tool.description.split())[:160]}" for name, tool in tools.items()),
        ]
        return ToolListing("\n".join(lines), is_error=len(failures) == len(outcomes), added_tool_names=added)


def _client_for(server: object) -> MCPClient:
    if isinstance(server, MCPClient):
        return server
    if isinstance(server, BuiltInTransport):
        return server._client()
    if callable(server) and not isinstance(server, type):
        return MCPClient(server)
    raise TypeError(
        "mcp_server takes an MCPClient, a transport such as StdioTransport([command, ...]) or HttpTransport(url), "
        f"a function of (method, params), or a list of those; not {type(server).__name__}"
    )


def _clash(name: str) -> str:
    return (
        f"The MCP tool {name!r} was left out, as another tool has that name. "
        "Rename it with MCPClient(transport, prefix=...), or drop it with include=."
    )
