"""A server on the official SDK, v1 or v2: `sdk_server.py stdio|sse|json|stateless [PORT]`."""

import sys
from typing import Annotated

import anyio
from pydantic import BaseModel, Field

mode = sys.argv[1]
settings = {}
if mode != "stdio":
    settings = {"host": "127.0.0.1", "port": int(sys.argv[2])}
    settings |= {"json_response": mode == "json", "stateless_http": mode == "stateless"}

try:
    from mcp.server.mcpserver import Context, Image, MCPServer

    server = MCPServer("interop", instructions="Mind the cellar.")
except ImportError:
    from mcp.server.fastmcp import Context, FastMCP, Image
    from mcp.server.lowlevel import NotificationOptions

    server, settings = FastMCP("interop", instructions="Mind the cellar.", **settings), {}
    options = server._mcp_server.create_initialization_options
    server._mcp_server.create_initialization_options = lambda: options(NotificationOptions(tools_changed=True))

counts = {"waiting": 0, "cancelled": 0, "met": 0}


class Bottle(BaseModel):
    name: str
    year: int


@server.tool(title="Echo")
def echo(value: str) -> str:
    return value


@server.tool(name="cellar.find")
def find(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> Bottle:
    return Bottle(name=region, year=2019)


@server.tool()
def label() -> Image:
    return Image(data=b"\x89PNG", format="png")


@server.tool()
def fail() -> str:
    raise ValueError("corked")


@server.tool()
async def count(ctx: Context) -> str:
    for step in (1, 2, 3):
        await ctx.report_progress(step, 3, f"step {step}")
    return "counted"


@server.tool()
async def meet(value: str) -> str:
    counts["met"] += 1
    while counts["met"] < 8:
        await anyio.sleep(0.01)
    return value


@server.tool()
async def hang() -> str:
    counts["waiting"] += 1
    try:
        await anyio.sleep(20)
    except anyio.get_cancelled_exc_class():
        counts["cancelled"] += 1
        raise
    return "woke"


@server.tool()
def counted(what: str) -> int:
    return counts[what]


@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "new", name="grown")
    if hasattr(ctx, "notify_tools_changed"):
        await ctx.notify_tools_changed()
    else:
        await ctx.session.send_tool_list_changed()
    return "grew"


class Wish(BaseModel):
    wine: str
    bottles: int = 2


def spelled(outcome):
    return f"{outcome.data.bottles} of {outcome.data.wine}" if outcome.action == "accept" else outcome.action


try:
    from mcp.server.mcpserver import Elicit, ElicitationResult, Resolve

    def ask_wish(who: str) -> Elicit[Wish]:
        return Elicit(f"What for {who}?", Wish)

    @server.tool()
    def order(who: str, wish: Annotated[ElicitationResult[Wish], Resolve(ask_wish)]) -> str:
        return spelled(wish)

except ImportError:

    @server.tool()
    async def order(who: str, ctx: Context) -> str:
        return spelled(await ctx.elicit(f"What for {who}?", Wish))


server.run("stdio" if mode == "stdio" else "streamable-http", **settings)
