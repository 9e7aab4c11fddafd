"""Conversations in a database, for applications with several workers."""

from .extended import Derived, ExtendedStore, Listed, Loaded, Status, StoredJob
from .listing import SessionInfo
from .manager import Sessions
from .postgres import PostgresStore
from .sqlite import MemoryStore, SQLiteStore
from .store import Store, StoreError

__all__ = [
    "Derived",
    "ExtendedStore",
    "Listed",
    "Loaded",
    "MemoryStore",
    "PostgresStore",
    "SQLiteStore",
    "SessionInfo",
    "Sessions",
    "Status",
    "Store",
    "StoreError",
    "StoredJob",
]
