"""The MCP error that an application is meant to act on."""

from ..errors import MCPError


class AuthorizationRequired(MCPError):
    """The user has to sign in to a server. Send their browser to `url`.

    The message leaves `url` out, because the model and the log read the message.
    """

    def __init__(self, message: str = "", *, url: str = "") -> None:
        super().__init__(message)
        self.url = url
