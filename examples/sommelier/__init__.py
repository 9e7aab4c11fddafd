"""A wine-shop assistant whose tools search a SQLite cellar, over MCP on NATS."""
