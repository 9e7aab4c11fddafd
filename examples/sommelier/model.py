"""The model: a real one if the environment names it, or else a script that plays its part."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

from yiemagent import OpenAIChat, OpenAIResponses
from yiemagent.testing import tool_call

SYSTEM_PROMPT = (
    "You are a wine shop's sommelier. Search the cellar, check the stock, and recommend one bottle that we have, "
    "in two sentences."
)


def real_model() -> Callable[..., Any] | None:
    """Says on its first line which model plays."""
    has_server = os.environ.get("OPENAI_BASE_URL", "").strip() or os.environ.get("OPENAI_API_KEY", "").strip()
    name = os.environ.get("OPENAI_MODEL", "").strip()
    if has_server and name:
        print(f"Model: {name}")
        # OpenAI's own models take tools through the Responses API, and other servers speak chat completions.
        return OpenAIChat(name) if os.environ.get("OPENAI_BASE_URL", "").strip() else OpenAIResponses(name)
    missing = [] if has_server else ["OPENAI_BASE_URL or OPENAI_API_KEY"]
    missing += [] if name else ["OPENAI_MODEL to a model's name"]
    print(f"Model: a scripted stand-in, not a real model. For a real one, set {', and '.join(missing)}.")
    return None


def text_of(message: dict[str, Any]) -> str:
    return "".join(block["text"] for block in message["content"] or [])


def stand_in(request: dict[str, Any]) -> Any:
    """Searches, checks the stock of each find until one has bottles, and answers from what the tools returned."""
    messages = request["messages"]
    asked = max(index for index, message in enumerate(messages) if message["role"] == "user")
    question = text_of(messages[asked])
    results = [text_of(message) for message in messages[asked:] if message["role"] == "tool"]
    if not results:
        dish = re.search(r"\b(?:with|for) ([^,.?!]+?)(?: under|[,.?!]|$)", question)
        budget = re.search(r"\$(\d+)", question)
        return tool_call("search_wines", food=dish[1] if dish else "", max_price=int(budget[1]) if budget else None)
    try:
        wines, *stocks = map(json.loads, results)
    except ValueError:
        return f"I could not look in the cellar. {results[-1]}"
    if stocks and (bottles := stocks[-1]["bottles"]):
        wine = wines[len(stocks) - 1]
        return f"Try the {wine['name']} at ${wine['price']}: {wine['taste']}. We have {bottles} bottles."
    if len(stocks) < len(wines):
        return tool_call("check_stock", name=wines[len(stocks)]["name"])
    return "We have nothing in stock that fits. Would another dish or budget do?"
