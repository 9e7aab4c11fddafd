"""Waits that end on abort and at a deadline."""

import threading
import time
from collections.abc import Callable

from .run import AbortSignal, on_abort, raise_if_aborted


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
