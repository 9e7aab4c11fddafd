"""A server on the official SDK, v1 or v2, that is also its own authorization server: `sdk_oauth_server.py PORT`.

Its consent page agrees at once, for the account that the browser adds to the `state` after a "~".
"""

import secrets
import sys
import time

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.shared.auth import OAuthToken

try:
    from mcp.server.mcpserver import MCPServer

    is_v1 = False
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer

    is_v1 = True

place = {"host": "127.0.0.1", "port": int(sys.argv[1])}
origin = "http://{host}:{port}".format(**place)
LIFETIME = 4


def named(user):
    return f"{user}.{secrets.token_hex(16)}"


def user_of(token):
    return token.partition(".")[0]


class Provider:
    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.refreshes = 0

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        state, _, user = params.state.partition("~")
        code = named(user)
        asked = params.model_dump(exclude={"state"})
        self.codes[code] = AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=time.time() + 60, **asked
        )
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=state)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, authorization_code):
        return self.issue(client, user_of(authorization_code.code), authorization_code.scopes)

    async def load_refresh_token(self, client, refresh_token):
        return self.refresh.pop(refresh_token, None)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        self.refreshes += 1
        return self.issue(client, user_of(refresh_token.token), scopes)

    async def load_access_token(self, token):
        return self.access.get(token)

    def issue(self, client, user, scopes):
        access, refresh, common = named(user), named(user), {"client_id": client.client_id, "scopes": scopes}
        expiry = int(time.time()) + LIFETIME + 1
        self.access[access] = AccessToken(token=access, expires_at=expiry, subject=user, **common)
        self.refresh[refresh] = RefreshToken(token=refresh, **common)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=LIFETIME)


class Server(MCPServer):
    async def list_tools(self):
        others = {"for_ann", "for_bob"} - {f"for_{user_of(get_access_token().token)}"}
        return [tool for tool in await super().list_tools() if tool.name not in others]


provider = Provider()
auth = AuthSettings(
    issuer_url=origin,
    resource_server_url=f"{origin}/mcp",
    required_scopes=["cellar"],
    client_registration_options=ClientRegistrationOptions(enabled=True),
    validate_token_resource=False,
)
server = Server("interop", auth_server_provider=provider, auth=auth, **(place if is_v1 else {}))


def whoami() -> str:
    return f"{user_of(get_access_token().token)} {provider.refreshes}"


for name in ("whoami", "for_ann", "for_bob"):
    server.add_tool(whoami, name=name)
server.run("streamable-http", **({} if is_v1 else place))
