"""Calling the functions that users give us."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def refuse_async(callback: object, what: str) -> None:
    for candidate in (callback, type(callback).__call__):
        if inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate):
            raise TypeError(f"{what} is an async def, and yiemagent calls blocking code; write it with a plain def")


def with_run(callback: Callable[..., T], what: str, arguments: int = 1) -> Callable[..., T]:
    """Adapt a user's callback, so that it can always be called as `callback(*arguments, run=run)`."""
    if not callable(callback):
        raise TypeError(f"{what} must be callable, not {type(callback).__name__}")
    refuse_async(callback, what)
    if _declares_run(callback, arguments):
        return callback
    return lambda *given, run: callback(*given)


def _declares_run(callback: Callable[..., Any], arguments: int) -> bool:
    """Whether it has a parameter named `run`, other than the first few, which receive the `arguments`."""
    try:
        parameters = inspect.signature(callback).parameters
    except (TypeError, ValueError):  # some builtins have no signature
        return False
    if "run" not in parameters:
        return False
    return parameters["run"].kind is inspect.Parameter.KEYWORD_ONLY or list(parameters).index("run") >= arguments
