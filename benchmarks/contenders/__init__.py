"""Each contender has `build(base_url, tools) -> New`; `New()` opens a conversation and returns `Ask`.

Those that can stream also have `build_streaming(base_url) -> Stream`, which collects an answer's pieces of text.
"""

from collections.abc import Callable
from dataclasses import dataclass

Tool = Callable[..., object]
Ask = Callable[[str], str]
New = Callable[[], Ask]
Stream = Callable[[str], list[str]]
SYSTEM = "Use the tools."
LIMIT = 5000  # lifts each peer's default step cap


@dataclass
class Customer:
    name: str
    is_member: bool


def bill(prices: list[int], customer: Customer) -> int:
    """Add up a customer's bill.

    Args:
        prices: The price of each item, in cents.
        customer: Who pays.
    """
    return sum(prices)


def _filler(index: int) -> Tool:
    def lookup(query: str, limit: int, exact: bool) -> str:
        """Look up records in one table.

        Args:
            query: Text to search for.
            limit: Most rows to return.
            exact: Match whole words only.
        """
        return query

    lookup.__name__ = lookup.__qualname__ = f"lookup_{index}"
    return lookup


def make_tools(count: int) -> list[Tool]:
    return [bill, *map(_filler, range(count - 1))]
