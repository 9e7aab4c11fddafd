"""Django's per-thread state on the library's threads."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import tzinfo

from django.db import connections
from django.utils import timezone, translation

__all__ = ["thread_scope"]


def thread_scope() -> AbstractContextManager[None]:
    """For `YiemAgent(thread_scope=...)`: carries the sender's language and time zone, and closes ORM connections."""
    return _scope(translation.get_language(), timezone.get_current_timezone())


@contextmanager
def _scope(language: str | None, zone: tzinfo) -> Iterator[None]:
    try:
        with translation.override(language), timezone.override(zone):
            yield
    finally:
        connections.close_all()
