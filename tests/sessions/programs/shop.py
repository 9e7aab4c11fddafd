"""The agent that the recipes' workers run. It tells the test what it does through files in $SHOP."""

import os
from pathlib import Path

from tests.support.agents import texts, until
from yiemagent import YiemAgent
from yiemagent.testing import tool_call


def hold(what):
    """Note that this process has got here, and wait until the test opens the gate."""
    folder = Path(os.environ["SHOP"])
    with (folder / "reached").open("a") as file:
        file.write(f"{what} {os.getpid()}\n")
    until((folder / "gate").exists, seconds=100, pause=0.02)


def pay() -> str:
    hold("pay")
    return "paid"


def model(request):
    question = texts(request, "user")[-1]
    if request["messages"][-1]["role"] == "tool":
        return f"The till says: {texts(request, 'tool')[-1]}"
    if question == "Pay.":
        return tool_call("pay")
    if question == "Think.":
        hold("think")
    return f"{question} from {os.getpid()}"


def make_agent():
    return YiemAgent(model, tools=[pay])
