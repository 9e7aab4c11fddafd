"""A script that plays the model when there is none. It knows a few sentences, and streams as a model does."""

import json
import re
import time
from collections.abc import Iterator
from typing import Any

from examples.sommelier.model import text_of
from yiemagent.testing import tool_call

HELP = 'Ask me "What goes with steak?", "Order 2 of the Barolo 2017" or "What have I ordered?"'
NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]


def stand_in(request: dict[str, Any]) -> dict[str, Any] | Iterator[str]:
    reply = decide(request["messages"])
    return word_by_word(reply) if isinstance(reply, str) else reply


def word_by_word(text: str) -> Iterator[str]:
    for word in re.findall(r"\S+\s*", text):
        time.sleep(0.06)
        yield word


def decide(messages: list[dict[str, Any]]) -> dict[str, Any] | str:
    question = text_of(next(each for each in reversed(messages) if each["role"] == "user")).lower()
    if messages[-1]["role"] == "user":
        return tool_call("my_orders" if re.search(r"\b(ordered|orders)\b", question) else "list_wines")
    called = next(each for each in reversed(messages) if each.get("tool_calls"))["tool_calls"][0]["function"]["name"]
    result = text_of(messages[-1])
    if called == "place_order":
        placed = re.search(r"Order \d+ is placed.*", result)
        return f"{placed[0]} Enjoy!" if placed else "I am sorry, that order was not placed."
    try:
        found = json.loads(result)
    except ValueError:
        return "I could not look that up. Please ask again."
    if called == "my_orders":
        return f"You have ordered {', '.join(found)}." if found else "You have not ordered anything yet."
    if re.search(r"\b(order|buy|take)\b", question):
        answers = [text_of(each).lower() for each in reversed(messages) if each["role"] == "assistant"]
        return order(question, answers, found)
    return recommend(question, found)


def recommend(question: str, wines: list[dict[str, Any]]) -> str:
    for wine in wines:
        if wine["bottles"] and any(dish in question for dish in wine["goes_with"].split(", ")):
            return f"Try the {wine['name']} at ${wine['price']}: {wine['taste']}. We have {wine['bottles']} in stock."
    return HELP


def order(question: str, answers: list[str], wines: list[dict[str, Any]]) -> dict[str, Any] | str:
    """Of the wine that the customer names, or else the one that was last spoken of."""
    named = (wine for text in [question, *answers] for wine in wines if is_named(wine, text))
    wine = next(named, None)
    if wine is None:
        return f"Which wine would you like? {HELP}"
    counts = re.findall(rf"\b(\d{{1,3}}|{'|'.join(NUMBERS)})\b", question)  # four digits are a vintage
    count = counts[0] if counts else "one"
    bottles = NUMBERS.index(count) + 1 if count in NUMBERS else int(count)
    if not 0 < bottles <= wine["bottles"]:
        return f"I cannot order {bottles} of the {wine['name']}: we have {wine['bottles']} in stock."
    return tool_call("place_order", wine=wine["name"], bottles=bottles)


def is_named(wine: dict[str, Any], text: str) -> bool:
    return any(word in text for word in re.findall("[a-z]+", wine["name"].lower()))
