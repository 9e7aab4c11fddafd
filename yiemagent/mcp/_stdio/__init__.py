"""The machinery of `StdioTransport`."""
