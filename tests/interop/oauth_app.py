"""One worker of a Flask app whose users sign in to an MCP server: `oauth_app.py PORT MCP_URL CALLBACK_URL FOLDER`."""

import os
import sys
from pathlib import Path

from flask import Flask, request

from yiemagent import ErrorEvent, YiemAgent, ask_agent
from yiemagent.mcp import AuthorizationRequired, HttpTransport, MCPClient, OAuth
from yiemagent.testing import ScriptedModel, tool_call


class Files:
    def __init__(self, folder):
        self.folder = Path(folder)

    def __getitem__(self, key):
        try:
            return (self.folder / key).read_text()
        except FileNotFoundError:
            raise KeyError(key) from None

    def __setitem__(self, key, value):
        draft = self.folder / os.urandom(8).hex()
        draft.write_text(value)
        draft.replace(self.folder / key)

    def __delitem__(self, key):
        (self.folder / key).unlink(missing_ok=True)


port, mcp_url, callback_url, folder = sys.argv[1:]
auth = OAuth(callback_url, user=lambda run: run.deps, storage=Files(folder))
client = MCPClient(HttpTransport(mcp_url, auth=auth))
app = Flask(__name__)


@app.get("/chat")
def chat():
    events, model = [], ScriptedModel(tool_call("whoami"), "Done.")
    agent = YiemAgent(model, mcp_server=client, event_sink=events.append)
    response = ask_agent(agent, "Who am I?", deps=request.cookies["user"])
    for event in events:
        if isinstance(event, ErrorEvent) and isinstance(event.error, AuthorizationRequired):
            return {"sign_in": event.error.url}
    offered = [each["function"]["name"] for each in model.requests[0]["tools"]]
    return {"said": response.messages[-2].text, "tools": offered}


@app.get("/callback")
def callback():
    auth.complete(request.url, user=request.cookies["user"])
    return "Signed in."


app.run("127.0.0.1", int(port))
