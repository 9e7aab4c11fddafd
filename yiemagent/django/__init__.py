"""Django: conversations in the project's database, streamed responses, and per-thread state on the library's threads.

A settings module may import this, so it imports no model and reads no setting until it is used.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import tzinfo

from django.utils import timezone, translation

from ._connections import close_idle_connections
from .store import DjangoStore
from .streaming import streaming_response

__all__ = ["DjangoStore", "streaming_response", "thread_scope"]


def thread_scope() -> AbstractContextManager[None]:
    """For `YiemAgent(thread_scope=...)`: carries the sender's language and time zone, and closes ORM connections."""
    return _scope(translation.get_language(), timezone.get_current_timezone())


@contextmanager
def _scope(language: str | None, zone: tzinfo) -> Iterator[None]:
    try:
        with translation.override(language), timezone.override(zone):
            yield
    finally:
        close_idle_connections()
