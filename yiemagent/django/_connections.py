"""Django's own connections on the calling thread."""

from typing import Any

from django.db import connections


def close_idle_connections() -> None:
    """One that is inside `atomic()` stays open: it belongs to a caller further up, such as a test."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()


def blocks_of_test_case(connection: Any) -> list[object]:
    """The `atomic()` blocks that a `TestCase` has opened: one around its class, and then one around the test.

    Django has no public way to tell these from the application's. Should it drop this mark, only tests are affected.
    """
    return [block for block in connection.atomic_blocks if getattr(block, "_from_testcase", False)]


def is_in_transaction(connection: Any) -> bool:
    """Whether the application has opened one. Those of a `TestCase` do not count."""
    if connection.in_atomic_block:
        return len(connection.atomic_blocks) > len(blocks_of_test_case(connection))
    return connection.connection is not None and not connection.autocommit
