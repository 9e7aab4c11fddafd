import re
import secrets
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from examples.sommelier import model
from yiemagent.testing import tool_call

from .app import create_app


def stand_in(request: dict[str, Any]) -> Any:
    """The sommelier's stand-in, which here also orders the wine that it last recommended."""
    said = [(message["role"], model.text_of(message)) for message in request["messages"]]
    question = next(text for role, text in reversed(said) if role == "user")
    offers = re.findall(r"Try the (.+?) at \$", " ".join(text for role, text in said if role == "assistant"))
    if "order" not in question.lower() or not offers:
        return model.stand_in(request)
    if said[-1][0] == "user":
        return tool_call("place_order", name=offers[-1], bottles=int([*re.findall(r"\d+", question), 1][0]))
    return f"{said[-1][1]} Enjoy!" if said[-1][1].startswith("Ordered") else "Nothing was ordered."


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        app = create_app(model.real_model() or stand_in, Path(folder), secrets.token_hex())
        app.run("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 5000)
