"""Each contender has `build(base_url, tools) -> New`; `New()` opens a conversation and returns `Ask`."""

from collections.abc import Callable

Tool = Callable[..., object]
Ask = Callable[[str], str]
New = Callable[[], Ask]
SYSTEM = "Use the tools."
LIMIT = 5000  # lifts each peer's default step cap


def add(a: int, b: int) -> int:
    """Add two integers.

    Args:
        a: First number.
        b: Second number.
    """
    if a < 0:
        raise ValueError("a must not be negative")
    return a + b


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
    return [add, *map(_filler, range(count - 1))]
