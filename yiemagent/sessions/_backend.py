"""Which of the second protocol's methods may be used on a store."""

from typing import cast

from .extended import ExtendedStore
from .store import Store, StoreError

_SECOND_PROTOCOL = [name for name in vars(ExtendedStore) if not name.startswith("_")]


class Backend:
    """A store, which may have only the first protocol.

    It may also be a subclass or a wrapper that replaces some of that protocol's methods, and inherits the second. Such
    a method must not be bypassed: a `read` of its own may be decrypting what its `append` encrypted.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._lacks = [name for name in _SECOND_PROTOCOL if not hasattr(store, name)]
        self._replaces = set() if self._lacks else _replaced(store, "read", "acquire", "renew", "release", "take_abort")

    def _why_not_extended(self) -> str | None:
        name = type(self.store).__name__
        if self._lacks:
            return f"{name} has only the first store protocol, and lacks `{self._lacks[0]}` of sessions.ExtendedStore."
        if "read" in self._replaces:
            return f"{name} has a `read` of its own, so it needs its own `load` of sessions.ExtendedStore too."
        return cast(ExtendedStore, self.store).why_not_extended()

    def extended(self) -> ExtendedStore | None:
        return None if self._why_not_extended() else cast(ExtendedStore, self.store)

    def for_leases(self) -> ExtendedStore | None:
        """The store, if the second protocol's methods may stand in for those that take, keep and end a lease."""
        return None if self._replaces else self.extended()

    def require(self, what: str) -> ExtendedStore:
        if why := self._why_not_extended():
            raise StoreError(f"{what} needs the second store protocol. {why}")
        return cast(ExtendedStore, self.store)


def _replaced(store: object, *names: str) -> set[str]:
    """Those of the methods that are defined nearer to the object than `load` is."""
    layers = [getattr(store, "__dict__", {}), *map(vars, type(store).__mro__)]

    def depth(name: str) -> int:
        return next((at for at, layer in enumerate(layers) if name in layer), len(layers))

    return {name for name in names if depth(name) < depth("load")}
