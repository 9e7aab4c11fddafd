"""The store in a Django project's own database."""

from typing import Any

from ..sessions._sql import Result
from ..sessions._sql_extended import ExtendedSQLStore
from ._aliases import TIMEOUT, alias_named

aliases_in_use: set[str] = set()  # so that the admin finds the conversations without a setting of its own


class DjangoStore(ExtendedSQLStore):
    """A store for `Sessions` that keeps conversations in a Django project's own database.

    `using` is an alias in `DATABASES`, on PostgreSQL or SQLite. To make the tables, put `"yiemagent.django"` in
    `INSTALLED_APPS` and run `manage.py migrate`. Building a store reads no setting and opens nothing, so that may be
    done at import.

    It has connections of its own, so what it writes stays when a view's transaction rolls back. In Django's tests it
    follows the test database, and keeps nothing from one test to the next.

    Its methods are those of `Store` and `ExtendedStore`, and `Sessions` calls them for you. They raise `StoreError` if
    the alias is unknown, is another kind of database, cannot be reached or lacks the tables. They also do so inside a
    transaction on the same SQLite database, where the two would wait for each other: there, give the store an alias of
    its own.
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
        """Close this process's connections for the alias, which all its stores share. A later call connects again."""
        alias_named(self._using).disconnect()

    def _execute(self, *statements: str, durable: bool = True, **values: Any) -> list[Result]:
        return alias_named(self._using).database().execute(statements, values, durable, self._tables_are_set_up)
