"""A second agent talks to the sommelier's service until it leaves: python -m examples.sommelier.customer"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from yiemagent import AgentError, AgentToolResult, YiemAgent, ask_agent
from yiemagent.nats import NatsConnection, serve_tools
from yiemagent.sessions import SQLiteStore
from yiemagent.testing import ScriptedModel, tool_call

from .broker import HOW_TO_INSTALL, find_nats_server, run_broker
from .cellar import Cellar
from .model import real_model, stand_in, text_of
from .service import SUBJECT, serve_sommelier

BRIEF = (
    "You are a customer in a wine shop, and want a bottle for a steak dinner, under $20. Speak as the customer, in "
    "one short sentence. Once you have a good offer, call leave_shop."
)
MAX_EXCHANGES = 8


def leave_shop(outcome: str) -> AgentToolResult:
    """End the chat, saying what you bought or why you did not."""
    return AgentToolResult(outcome, terminate=True)


def scripted_customer() -> ScriptedModel:
    return ScriptedModel(
        "What goes with steak, under $10?",
        "Then what goes with steak, under $20?",
        lambda request: tool_call("leave_shop", outcome=f'Sold on "{text_of(request["messages"][-1])}"'),
    )


def go_shopping(connection: NatsConnection, model: Callable[..., Any], sender: str) -> None:
    heard = "Welcome! What can I find for you?"
    with YiemAgent(model, system_prompt=BRIEF, tools=[leave_shop]) as customer:
        for _ in range(MAX_EXCHANGES):
            print(f"Sommelier: {heard}")
            said = ask_agent(customer, heard, timeout=120)
            if said.stop_reason == "terminated":
                print(f"The customer left. {said.text}")
                return
            print(f"Customer: {said.text}")
            heard = json.loads(connection.request(SUBJECT, {"sender": sender, "text": said.text}, timeout=150))["text"]
    print("The shop closed before the customer had decided.")


def main() -> None:
    model = real_model()
    if not (program := find_nats_server()):
        sys.exit(f"This example needs nats-server. {HOW_TO_INSTALL}")
    with TemporaryDirectory() as folder, run_broker(program) as url, NatsConnection(url) as connection:
        cellar = Cellar(Path(folder, "cellar.db"))
        serve_tools(connection, "cellar.tools", [cellar.search_wines, cellar.check_stock])
        serve_sommelier(connection, model or stand_in, SQLiteStore(Path(folder, "chats.db")))
        go_shopping(connection, model or scripted_customer(), "customer-1")


if __name__ == "__main__":
    try:
        main()
    except (AgentError, ValueError) as error:
        sys.exit(f"The example failed: {error}")
