"""Raising an exception inside a call at any point where a signal handler could.

Python runs signal handlers on entry to a Python function and after a call returns. A profile hook sees just those
moments, so counting them gives every point a number, and a test can repeat a failure exactly.
"""

import dis
import gc
import random
import sys
import threading

from tests.support.agents import WAIT

_YIELD = dis.opmap["YIELD_VALUE"]


class CtrlC(BaseException):
    """Stands for `KeyboardInterrupt`, which would end pytest if it escaped."""


class SoftTimeLimit(Exception):
    """Stands for Celery's, which any `except Exception` on the way may catch."""


def interrupt(action, point, kind=CtrlC):
    """Call `action`, and raise `kind` at its point number `point`. Returns how many points it passed."""
    passed = 0

    def hook(frame, event, argument):
        nonlocal passed
        # A generator that is thrown into goes straight to its handlers, and no signal is handled on the way.
        thrown_into = event == "call" and frame.f_code.co_code[frame.f_lasti] == _YIELD
        if event in ("call", "c_return") and not thrown_into:
            passed += 1
            if passed == point:
                raise kind

    # Python prints and drops what a finalizer raises, an interrupt included.
    unraisable, sys.unraisablehook = sys.unraisablehook, lambda report: None
    try:
        sys.setprofile(hook)
        action()
    except BaseException:
        if not point or passed < point:
            raise
    finally:
        sys.setprofile(None)
        sys.unraisablehook = unraisable
    return passed


def interruptions(action, count, seed=0):
    """Interrupt `action` at `count` seeded points, and yield each one's name for the caller to check what is left."""
    action()  # so that imports and caches are not what is interrupted
    points, chance = interrupt(action, None), random.Random(seed)
    gc.disable()  # nothing may depend on a collection to be let go
    try:
        for point in chance.sample(range(1, points + 1), min(count, points)):
            kind = chance.choice([CtrlC, SoftTimeLimit])
            interrupt(action, point, kind)
            yield f"{kind.__name__} at point {point} of {points}"
    finally:
        gc.enable()


def from_another_thread(action):
    """`action`'s result. The interrupted thread itself could pass a lock that it leaked, as most are reentrant."""
    outcome = ["it hung"]

    def run():
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[0] = error

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(WAIT)
    return outcome[0]
