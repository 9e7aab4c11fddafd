"""Conversations in a database, for applications with several workers."""

from .extended import ExtendedStore
from .listing import SessionInfo
from .manager import Sessions
from .postgres import PostgresStore
from .sqlite import MemoryStore, SQLiteStore
from .store import Store, StoreError

__all__ = [
    "ExtendedStore",
    "MemoryStore",
    "PostgresStore",
    "SQLiteStore",
    "SessionInfo",
    "Sessions",
    "Store",
    "StoreError",
]
