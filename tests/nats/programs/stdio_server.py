"""A small MCP server on stdio, of the kind that needs a handshake."""

import json
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for line in sys.stdin.buffer:
    match json.loads(line):
        case {"id": id, "method": "initialize"}:
            send(id=id, result={"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}})
        case {"id": id, "method": "tools/list"}:
            schema = {"type": "object", "properties": {"text": {"type": "string"}}}
            send(
                id=id, result={"tools": [{"name": "text.echo", "description": "Repeat a text.", "inputSchema": schema}]}
            )
        case {"id": id, "params": {"name": "text.echo", "arguments": {"text": text}, "_meta": meta}}:
            send(
                method="notifications/progress",
                params={"progressToken": meta["progressToken"], "progress": 1, "total": 2},
            )
            content = [{"type": "text", "text": text}]
            send(id=id, result={"content": content, "structuredContent": {"length": len(text)}, "isError": not text})
        case {"id": id}:
            send(id=id, error={"code": -32601, "message": "unknown"})
