"""The store in a Django project's own database."""

from typing import Any

from ..sessions._sql import Result
from ..sessions._sql_extended import ExtendedSQLStore
from ._aliases import TIMEOUT, alias_named

aliases_in_use: set[str] = set()  # so that the admin finds the conversations without a setting of its own


class DjangoStore(ExtendedSQLStore):
    """Conversations in the PostgreSQL or SQLite database that `DATABASES` has under `using`.

    The migrations of "yiemagent.django" make its tables. It has connections of its own, so its writes are no part of
    a view's transaction. Building one reads no setting and opens nothing.
    """

    def __init__(self, using: str = "default") -> None:
        super().__init__(TIMEOUT)
        if not isinstance(using, str):
            raise TypeError(f'using is an alias in DATABASES, such as "default", not {type(using).__name__}')
        self._using = using
        self._tables_are_set_up()  # a migration makes all of them or none, and with none each call raises
        aliases_in_use.add(using)

    def __repr__(self) -> str:
        return f"DjangoStore({self._using!r})"

    def close(self) -> None:
        alias_named(self._using).disconnect()

    def _execute(self, *statements: str, durable: bool = True, **values: Any) -> list[Result]:
        return alias_named(self._using).database().execute(statements, values, durable, self._tables_are_set_up)
