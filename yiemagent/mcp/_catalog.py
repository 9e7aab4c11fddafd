"""A client's cached tool lists: one for each caller whom the server can tell apart."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping

from attrs import define, field, frozen

from .._base.cancel import wait_until
from ..errors import AgentTimeoutError, MCPError
from ..run import RunContext
from ..tools.definition import AgentTool
from .protocol import INTERNAL_ERROR, call_error, status_of

MAX_CALLERS = 256
DEFAULT_LIFETIME = 300.0  # of a list whose server states none

# A failure quicker than this costs a run little, so each run may try again. After a slower one, runs leave the
# server alone for a multiple of the time lost.
_SLOW = 0.5
_FIRST_PAUSE_FACTOR = 5
_LONGEST_PAUSE = 300.0


@frozen
class Listing:
    """What a server offered. Two are equal when they hold the same tools."""

    tools: tuple[AgentTool, ...] = ()
    server_names: Mapping[str, str] = field(factory=dict)  # by our name
    problems: tuple[str, ...] = ()
    lifetime: float = field(default=DEFAULT_LIFETIME, eq=False)
    per_session: bool = field(default=False, eq=False)


NO_TOOLS = Listing()


@define
class _Pause:
    """Slow failures in a row, and when the next try is due."""

    failures: int = 0
    until: float = 0.0

    def extend(self, lost: float) -> None:
        self.failures += 1
        self.hold(lost)

    def hold(self, lost: float) -> None:
        seconds = lost * _FIRST_PAUSE_FACTOR * 2 ** min(self.failures - 1, 10)
        self.until = time.monotonic() + min(seconds, _LONGEST_PAUSE)


@define
class _Entry:
    listing: Listing = NO_TOOLS
    version: object = None
    expires: float = 0.0
    error: MCPError | None = None
    pause: _Pause = field(factory=_Pause)
    fetching: bool = False


class Catalog:
    """One thread at a time lists for a caller, and those who come meanwhile share its outcome."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._per_session = False
        # When it fails slowly for several callers, the server is at fault, and each newcomer need not find that out.
        self._outage = _Pause()
        self._outage_cost = 0.0
        self._outage_error = call_error("the server is not answering, and will be tried again later")

    def get(
        self,
        caller: Hashable,
        version: object,
        fetch: Callable[[RunContext], Listing],
        run: RunContext,
        *,
        refresh: bool = False,
        even_if_slow: bool = True,
        retry: bool = True,
    ) -> tuple[Listing, MCPError | None]:
        """The newest list that we have, and the reason if it could not be renewed.

        A change of `version` makes the list stale. Unless `even_if_slow`, a server known to be slow is left alone.
        Without `retry`, the last failure stands.
        """
        while True:
            with self._changed:
                entry = self._entry(caller, run)
                if not refresh and (known := self._known(entry, version, even_if_slow, retry)):
                    return known
                if not entry.fetching:
                    entry.fetching = True
                    break
                earlier_error = entry.error
            wait_until(self._changed, lambda: not entry.fetching, run.signal)  # noqa: B023
            if not refresh and entry.error not in (None, earlier_error):
                return entry.listing, entry.error
        try:
            return self._renew(entry, caller, version, fetch, run)
        finally:
            with self._changed:
                entry.fetching = False
                self._changed.notify_all()

    def _entry(self, caller: Hashable, run: RunContext) -> _Entry:
        key = (caller, run.session_id) if self._per_session else caller
        if key in self._entries:
            self._entries.move_to_end(key)
        else:
            self._entries[key] = _Entry()
            if len(self._entries) > MAX_CALLERS:
                self._entries.popitem(last=False)
        return self._entries[key]

    def _known(
        self, entry: _Entry, version: object, even_if_slow: bool, retry: bool
    ) -> tuple[Listing, MCPError | None] | None:
        """The outcome, if there is no need to ask or wait for the server."""
        now = time.monotonic()
        listed = entry.expires and entry.version == version and not entry.error
        if listed and (now < entry.expires or (entry.fetching and not even_if_slow)):
            return entry.listing, None
        if even_if_slow:
            return None
        if entry.error and (not retry or now < entry.pause.until or (entry.fetching and entry.pause.failures)):
            return entry.listing, entry.error
        if self._outage.failures > 1:
            if now < self._outage.until:
                return entry.listing, self._outage_error
            self._outage.hold(self._outage_cost)  # this caller tries for all
        return None

    def _renew(
        self, entry: _Entry, caller: Hashable, version: object, fetch: Callable[[RunContext], Listing], run: RunContext
    ) -> tuple[Listing, MCPError | None]:
        started = time.monotonic()
        try:
            listing = fetch(run)
        except MCPError as error:
            self._failed(entry, error, time.monotonic() - started)
            return entry.listing, error
        except AgentTimeoutError:
            # Where runs have less time than the transport, every one of them would otherwise end here.
            if (lost := time.monotonic() - started) >= _SLOW:
                self._failed(entry, call_error(f"the server listed no tools in {lost:.1f} s"), lost)
            raise
        with self._changed:
            if listing.per_session and not self._per_session:
                self._per_session = True
                self._entries.clear()
            if self._per_session:
                entry = self._entry(caller, run)
            if listing != entry.listing:  # agents know by identity that nothing has changed
                entry.listing = listing
            entry.version, entry.expires, entry.error = version, time.monotonic() + listing.lifetime, None
            entry.pause, self._outage = _Pause(), _Pause()
            return entry.listing, None

    def _failed(self, entry: _Entry, error: MCPError, lost: float) -> None:
        with self._changed:
            entry.error = error
            if lost < _SLOW:
                entry.pause, self._outage = _Pause(), _Pause()
                return
            if 400 <= status_of(error) < 500 or error.code not in (None, INTERNAL_ERROR):
                self._outage = _Pause()  # it refused this caller, and may well serve the others
            elif not entry.pause.failures:
                self._outage.extend(lost)
                self._outage_cost = lost
            entry.pause.extend(lost)
