"""Runs beside the official MCP SDK: `serve` is a stdio server, and `call N` times the SDK's client against it."""

import asyncio
import sys
import time

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.server.mcpserver import MCPServer


def add(a: int, b: int) -> int:
    return a + b


async def call(times: int) -> None:
    server = StdioServerParameters(command=sys.executable, args=[__file__, "serve"])
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        await session.call_tool("add", {"a": 0, "b": 1})
        wall, cpu = time.perf_counter(), time.process_time()
        for number in range(times):
            assert (await session.call_tool("add", {"a": number, "b": 1})).content[0].text == str(number + 1)
        print((time.perf_counter() - wall) / times, (time.process_time() - cpu) / times)


if sys.argv[1] == "serve":
    app = MCPServer("bench", log_level="ERROR")
    app.tool()(add)
    app.run()
else:
    asyncio.run(call(int(sys.argv[2])))
