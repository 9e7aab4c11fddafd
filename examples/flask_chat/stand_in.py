"""A script that plays the model, so that the example needs no key. It can recommend a wine, and order one."""

import re
import time
from collections.abc import Iterator
from typing import Any

from examples.sommelier import model
from examples.sommelier.cellar import WINES
from yiemagent.testing import tool_call

SECONDS_PER_WORD = 0.08
_NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]


def stand_in(request: dict[str, Any]) -> Any:
    answer = _reply(request)
    return _word_by_word(answer) if isinstance(answer, str) else answer


def _word_by_word(text: str) -> Iterator[str]:
    for word in re.findall(r"\S+\s*", text):
        time.sleep(SECONDS_PER_WORD)
        yield word


def _reply(request: dict[str, Any]) -> Any:
    said = [(message["role"], model.text_of(message)) for message in request["messages"]]
    question = next(text for role, text in reversed(said) if role == "user")
    if not re.search(r"\b(order|buy)\b", question, re.IGNORECASE):
        return model.stand_in(request)
    last_role, result = said[-1]
    if last_role == "tool":
        return _after_the_order(result)
    offers = re.findall(r"Try the (.+?) at \$", " ".join(text for role, text in said if role == "assistant"))
    wine = _wine_in(question) or (offers[-1] if offers else None)
    if wine is None:
        return "Which wine would you like? Name one, or ask me what goes with a dish."
    return tool_call("place_order", name=wine, bottles=_bottles_in(question))


def _after_the_order(result: str) -> str:
    if result.startswith("Order #"):
        return f"{result} Enjoy!"
    reason = re.search(r"(We have|An order is) .*", result)
    return f"Nothing was ordered. {reason[0] if reason else 'Would you like something else?'}"


def _wine_in(question: str) -> str | None:
    words = set(re.findall(r"[a-z]+", question.lower()))
    return next((name for name, *_ in WINES if words & set(name.lower().split())), None)


def _bottles_in(question: str) -> int:
    """A vintage and a price are numbers too, so they are taken out first."""
    rest = re.sub(r"\$\d+|\b(19|20)\d\d\b(?! bottles)", "", question.lower())
    for word in re.findall(r"\w+", rest):
        if word in _NUMBERS:
            return _NUMBERS.index(word)
        if re.fullmatch(r"[0-9]{1,9}", word):
            return int(word)
    return 1
