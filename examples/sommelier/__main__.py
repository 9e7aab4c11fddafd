"""Ask the sommelier one question: python -m examples.sommelier [QUESTION]"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from yiemagent import AgentError, Event, ToolExecEndEvent, ToolExecStartEvent, YiemAgent, prompt_agent, take_response
from yiemagent.nats import NatsConnection, NatsTransport, serve_tools

from .broker import HOW_TO_INSTALL, find_nats_server, run_broker
from .cellar import Cellar
from .model import SYSTEM_PROMPT, real_model, stand_in


def show(event: Event) -> None:
    if isinstance(event, ToolExecStartEvent):
        print(f"  -> {event.tool_name}({json.dumps(event.arguments, ensure_ascii=False)})")
    elif isinstance(event, ToolExecEndEvent):
        print(f"  <- {event.result.text}")


def main(question: str) -> None:
    model = real_model() or stand_in
    with ExitStack() as stack:
        cellar = Cellar(Path(stack.enter_context(TemporaryDirectory()), "cellar.db"))
        tools = [cellar.search_wines, cellar.check_stock]
        if program := find_nats_server():
            url = stack.enter_context(run_broker(program))
            connection = stack.enter_context(NatsConnection(url))
            serve_tools(connection, "cellar.tools", tools)  # this line could run on any other machine
            source = {"mcp_server": NatsTransport(connection, "cellar.tools")}
            print(f"Tools: over MCP on {url}, subject cellar.tools")
        else:
            source = {"tools": tools}
            print(f"Tools: in this process, as nats-server was not found. {HOW_TO_INSTALL}")

        agent = stack.enter_context(YiemAgent(model, system_prompt=SYSTEM_PROMPT, event_sink=show, **source))
        print(f"\nCustomer: {question}")
        prompt_agent(agent, question)
        print(f"Sommelier: {take_response(agent).text}")


if __name__ == "__main__":
    try:
        main(" ".join(sys.argv[1:]).strip() or "Which wine goes with green curry, under $30?")
    except (AgentError, ValueError) as error:
        sys.exit(f"The demo failed: {error}")
