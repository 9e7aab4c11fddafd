"""HTTP on requests, for the model clients and for MCP."""
