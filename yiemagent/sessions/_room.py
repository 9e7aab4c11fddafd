"""Letting a stored run have its process to itself.

A message that kills its worker also kills every run beside it, and each of those would count that death as its own. So
a run that is on its last try waits until no other is in the *room*, and keeps the others out. If the process then dies,
the guilt is clear. The others step out between two turns, and come back after each such run, so neither kind starves.

Only a few such runs wait in the *line* here. The rest are turned away, so that other processes can take them. Places
go to the oldest messages, which every process can agree on. If they went to whoever asked first, one run could find
every line full each time.

Nobody waits on a step for longer than `_PATIENCE`, or one stuck tool would stop the whole process.
"""

import time
from collections.abc import Callable

from .._base.cancel import CancelScope
from .._base.fork import PerProcess
from .._base.threads import Condition
from ..run import AbortSignal

_PATIENCE = 60  # seconds
_MOST_IN_LINE = 2  # runs that wait to be alone
_LOOK_AGAIN = 1  # seconds, as nobody says when a step has grown too old


class Room:
    """A run is known by any object of its own. `_changed` guards everything."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._inside: dict[object, float] = {}  # with the time at which its step began
        self._alone: object = None
        self._line: dict[object, float] = {}  # the runs that wait to be alone, with the times their messages were sent
        self._lone_runs = 0  # how many have left
        self._waiting: dict[object, int] = {}  # the other runs, with `_lone_runs` as it was when they came

    def enter(self, run: object, signal: AbortSignal) -> None:
        def try_to_enter() -> bool:
            has_waited_its_turn = self._waiting.setdefault(run, self._lone_runs) < self._lone_runs
            is_in_the_way = self._alone is not None or (self._line and not has_waited_its_turn)
            if is_in_the_way and not self._is_stuck():
                return False
            self._inside[run] = time.monotonic()
            return True

        self._wait_until(try_to_enter, signal)
        with self._changed:
            self._waiting.pop(run, None)

    def enter_alone(self, run: object, sent: float, signal: AbortSignal) -> bool:
        """False if that cannot be for now, because of older messages in the line, or of a step that takes very long."""

        def try_to_enter() -> bool:
            if run not in self._line:  # it was turned away, so its wait is over
                return True
            is_next = min(self._line, key=self._line.__getitem__) is run
            others_are_due = any(came < self._lone_runs for came in self._waiting.values())
            if is_next and not self._inside and not others_are_due:
                self._alone, self._inside[run] = run, time.monotonic()
            return self._alone is run or self._is_stuck()

        with self._changed:
            self._line[run] = sent
            if len(self._line) > _MOST_IN_LINE:
                newest = max(reversed(self._line), key=self._line.__getitem__)  # in a tie, the one that came last
                del self._line[newest]
                self._changed.notify_all()
        self._wait_until(try_to_enter, signal)
        with self._changed:
            self._line.pop(run, None)
            return self._alone is run

    def is_alone(self, run: object) -> bool:
        return self._alone is run

    def may_stay(self, run: object) -> bool:
        """Between two turns. If not, the run must `leave`, and `enter` again."""
        with self._changed:
            self._inside[run] = time.monotonic()
            return self._alone is not run and not self._line

    def leave(self, run: object) -> None:
        with self._changed:
            self._inside.pop(run, None)
            self._waiting.pop(run, None)
            self._line.pop(run, None)
            if self._alone is run:
                self._alone = None
                self._lone_runs += 1
            self._changed.notify_all()

    def _is_stuck(self) -> bool:
        return bool(self._inside) and time.monotonic() - min(self._inside.values()) > _PATIENCE

    def _wait_until(self, ready: Callable[[], bool], signal: AbortSignal) -> None:
        with self._changed:
            is_ready = ready()
        while not is_ready:
            is_ready = CancelScope(_LOOK_AGAIN, signal).wait_until(self._changed, ready)


rooms = PerProcess(Room)
