"""The MCP error that an application is meant to act on."""

from ..errors import MCPError


class AuthorizationRequired(MCPError):
    """The user has to sign in to an MCP server.

    Send their browser to `url`, and call `OAuth.complete` when it comes back. The message leaves `url` out, because the
    model and the log read the message.

    The methods of `MCPClient` raise this error. In a run it arrives as the `error` of an `ErrorEvent`, and the run goes
    on.
    """

    def __init__(self, message: str = "", *, url: str = "") -> None:
        super().__init__(message)
        self.url = url
