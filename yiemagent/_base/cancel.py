"""Waits that end on abort and at a deadline."""

import math
import threading
import time
from collections.abc import Callable

from ..run import AbortSignal, on_abort, raise_if_aborted


def deadline_after(seconds: float | None) -> float | None:
    return None if seconds is None else time.monotonic() + seconds


def time_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def sooner(deadline: float | None, seconds: float) -> float:
    other = time.monotonic() + seconds
    return other if deadline is None else min(deadline, other)


def wait_until(
    changed: threading.Condition, ready: Callable[[], object], signal: AbortSignal, deadline: float | None = None
) -> bool:
    """Wait, not holding `changed`, until `ready()`. False at the deadline; on abort, the signal's reason is raised."""

    def wake() -> None:
        with changed:
            changed.notify_all()

    with on_abort(signal, wake), changed:
        changed.wait_for(lambda: signal.aborted or ready(), time_left(deadline))
        if ready():
            return True
    raise_if_aborted(signal)
    return False


def check_timeout(timeout: float | None, what: str = "timeout") -> float | None:
    """Seconds as any wait accepts them; None, like infinity, means no limit."""
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"{what} must be a number of seconds or None, not {timeout!r}")
    if math.isnan(timeout) or timeout < 0:
        raise ValueError(f"{what} must be zero or more seconds, not {timeout!r}")
    return None if timeout >= threading.TIMEOUT_MAX / 2 else timeout
