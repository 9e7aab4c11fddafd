"""Conversations in a database, for applications with several workers."""

from .manager import Sessions
from .postgres import PostgresStore
from .sqlite import MemoryStore, SQLiteStore
from .store import Store, StoreError

__all__ = ["MemoryStore", "PostgresStore", "SQLiteStore", "Sessions", "Store", "StoreError"]
