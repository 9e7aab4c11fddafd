"""What a `Sessions` was built with."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from attrs import field, frozen

from .._base.fork import PerProcess
from .._base.threads import Event
from ..agent import YiemAgent
from ._recent import Recent
from ._sweeper import Sweeper
from ._texts import Texts
from .spending import Budget
from .store import Codec, Store


@frozen(kw_only=True, eq=False)
class Setup:
    store: Store
    factory: Callable[..., YiemAgent]
    load_deps: Callable[[Any], Any] | None
    lease_seconds: float
    name: str
    codec: Codec | None
    budget: Callable[[str | None], Budget | None] | None = None
    keep_requests: float | None = None  # seconds
    closing: Event = field(factory=Event)
    recent: PerProcess[Recent] = field(factory=lambda: PerProcess(Recent))
    sweepers: PerProcess[Sweeper] = field(factory=lambda: PerProcess(Sweeper))

    def texts(self, stored_id: str) -> Texts:
        return Texts(self.store, self.codec, stored_id)

    def new_agent(self, kw: Mapping[str, Any]) -> YiemAgent:
        agent = self.factory(**kw)
        if not isinstance(agent, YiemAgent):
            raise TypeError(f"the factory must return a YiemAgent, not {type(agent).__name__}")
        return agent

    def check_keywords(self, kw: Mapping[str, Any]) -> None:
        try:
            signature = inspect.signature(self.factory, follow_wrapped=False)  # a wrapper may take keywords of its own
        except (TypeError, ValueError):  # compiled code may have no signature
            return
        try:
            signature.bind_partial(**kw)
        except TypeError as error:
            raise TypeError(f"Extra keywords go to the factory, which {error}. Nothing was stored.") from None

    def deps_from(self, stored: Any, agent: YiemAgent | None = None) -> Any:
        """On a worker, give the run's `agent`: loading may use an ORM, and so belongs in its `thread_scope`."""
        if stored is None or self.load_deps is None:
            return stored
        thread_scope = agent._settings.thread_scope if agent is not None else None
        with (thread_scope or nullcontext)():
            return self.load_deps(stored)
