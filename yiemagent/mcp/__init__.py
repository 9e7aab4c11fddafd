"""A blocking client for MCP servers, with or without an agent."""

from importlib import import_module
from typing import TYPE_CHECKING

from .._base.fork import importing
from .client import MCPClient

__all__ = ["HttpTransport", "MCPClient", "StdioTransport"]

if TYPE_CHECKING:
    from .http import HttpTransport
    from .stdio import StdioTransport
else:
    # Every agent imports this package, and few need subprocess or an HTTP session for it.
    _LAZY = {"HttpTransport": ".http", "StdioTransport": ".stdio"}

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with importing():
            return getattr(import_module(_LAZY[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
