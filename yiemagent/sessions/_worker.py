"""Getting stored runs onto threads: `work`, the default `wake`, and closing for a deploy.

All that matters is in the store, so nothing here needs to be exact. A wake that is lost is made good by the next
watcher or `recover`, and one too many finds the conversation held or with nothing to do.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial

from .._base.cancel import CancelScope
from .._base.fork import PerProcess
from .._base.logs import log
from .._base.threads import Condition, guarded, start_thread
from ._lease import Lease
from ._stored_run import Setup, run_next_job

MAX_THREADS = 64
_WAKE_AGAIN_AFTER = 0.5  # seconds, for a conversation that somebody waits on and that still has no worker


class _Local:
    """This process's part. `changed` guards it."""

    def __init__(self) -> None:
        self.changed = Condition()
        self.working: set[object] = set()  # a token for each call of `work` in progress
        self.threads = 0
        self.due: dict[str, None] = {}  # ids that wait for one of the threads, in order
        self.woken: dict[str, float] = {}  # when ids were last woken, oldest first
        self.waking: set[str] = set()  # ids for which `wake_again` has a call under way


class Worker:
    def __init__(self, setup: Setup, wake: Callable[[str], object] | None) -> None:
        self.setup = setup
        self._wake = wake or self._work_on_a_thread
        self._local = PerProcess(_Local)

    def new_lease(self, ids: tuple[str, str], one_run: CancelScope | None = None) -> Lease:
        return Lease(self.setup.backend, ids, self.setup.lease_seconds, self.wake, one_run)

    def work(self, stored_id: str) -> bool:
        self.setup.backend.require("work")
        local, token = self._local.get(), object()

        def work() -> bool:
            with local.changed:
                local.working.add(token)
            return self._run_jobs(stored_id)

        def leave() -> None:
            with local.changed:
                local.working.discard(token)
                local.changed.notify_all()

        return guarded(work, leave)

    def _run_jobs(self, stored_id: str) -> bool:
        """Each job is run by a new agent, and so under a new lease."""
        had_lease = False
        while not self.setup.closing.is_set():
            lease = self.new_lease((stored_id, stored_id), CancelScope())
            lease.is_for_stored_run = True
            if not guarded(partial(self._run_job, lease), lease.close):
                return had_lease
            had_lease = True
            if not lease.has_left_work:
                return True
        if had_lease:
            self.wake(stored_id)
        return had_lease

    def _run_job(self, lease: Lease) -> bool:
        if not lease.try_to_acquire():
            return False
        run_next_job(self.setup, lease)
        return True

    def wake(self, stored_id: str) -> None:
        local, now = self._local.get(), time.monotonic()
        with local.changed:
            local.woken.pop(stored_id, None)
            local.woken[stored_id] = now
            while now - local.woken[oldest := next(iter(local.woken))] > _WAKE_AGAIN_AFTER:
                del local.woken[oldest]
        try:
            self._wake(stored_id)
        except Exception:
            log.exception("wake raised. The message is stored, and a watcher or sessions.recover() will try again")

    def wake_again(self, stored_id: str) -> None:
        """For those who wait. There may be many, and they have deadlines, so `wake` is called on another thread."""
        local = self._local.get()

        def is_due() -> bool:
            since = time.monotonic() - local.woken.get(stored_id, -math.inf)
            return since > _WAKE_AGAIN_AFTER and stored_id not in local.waking

        def wake() -> None:
            with local.changed:
                if not is_due():  # racing callers may each have started a thread
                    return
                local.waking.add(stored_id)
            guarded(partial(self.wake, stored_id), partial(local.waking.discard, stored_id))

        if is_due():
            with suppress(RuntimeError):  # the process is out of threads, and the caller will ask again
                start_thread("wake", wake)

    def _work_on_a_thread(self, stored_id: str) -> None:
        if self.setup.closing.is_set():
            return
        local = self._local.get()
        with local.changed:
            local.due[stored_id] = None
            has_room = local.threads < MAX_THREADS
        if has_room:
            start_thread("worker", partial(self._serve, local))

    def _serve(self, local: _Local) -> None:
        with local.changed:
            if local.threads >= MAX_THREADS:
                return
            local.threads += 1
        while True:
            with local.changed:
                if not local.due:
                    local.threads -= 1
                    return
                del local.due[stored_id := next(iter(local.due))]
            try:
                Context().run(self.work, stored_id)  # nothing that one user's run sets is there for the next
            except BaseException:
                log.exception("A worker left a stored run of %r unfinished, and another will take it over", stored_id)

    def close(self, timeout: float | None) -> None:
        self.setup.closing.set()
        local = self._local.get()
        if not CancelScope(timeout).wait_until(local.changed, lambda: not local.working):
            log.warning(
                "Some runs did not finish their step in %s s. If the process exits now, they count as crashed", timeout
            )
