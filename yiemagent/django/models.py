"""The store's tables as Django knows them, for permissions, `flush`, `dumpdata` and `loaddata`.

They are no public API, and the store does not use them. `sessions/_tables.py` defines the tables, with the foreign
keys and indexes that are left out here.
"""

from django.db import models


class _Table(models.Model):  # type: ignore[misc]
    class Meta:
        abstract = True
        default_permissions: tuple[str, ...] = ()
        # True of PostgreSQL and SQLite. It has Django pass over these models in an alias such as MySQL.
        required_db_features = ("supports_partial_indexes",)


class Conversation(_Table):
    id = models.TextField(primary_key=True)
    holder = models.TextField(null=True)
    held_until = models.FloatField()
    abort_requested = models.IntegerField(default=0)
    pending = models.IntegerField(default=0)
    updated = models.FloatField()

    class Meta(_Table.Meta):
        db_table = "yiemagent_sessions"
        default_permissions = ("view", "delete")

    def __str__(self) -> str:
        return str(self.id)


class Record(_Table):
    pk = models.CompositePrimaryKey("session_id", "position")
    session_id = models.TextField()
    position = models.IntegerField()
    record = models.TextField()

    class Meta(_Table.Meta):
        db_table = "yiemagent_records"


class DerivedValue(_Table):
    pk = models.CompositePrimaryKey("session_id", "name")
    session_id = models.TextField()
    name = models.TextField()
    covered = models.IntegerField()
    value = models.TextField()

    class Meta(_Table.Meta):
        db_table = "yiemagent_derived"


class Job(_Table):
    pk = models.CompositePrimaryKey("session_id", "name")
    session_id = models.TextField()
    name = models.TextField()
    anchor = models.TextField(null=True)
    number = models.BigIntegerField()
    lane = models.TextField()
    state = models.TextField()
    aborted = models.IntegerField()
    after_event = models.BigIntegerField()
    note = models.TextField()
    body = models.TextField()

    class Meta(_Table.Meta):
        db_table = "yiemagent_jobs"


class EventBatch(_Table):
    pk = models.CompositePrimaryKey("session_id", "number")
    session_id = models.TextField()
    number = models.BigIntegerField()
    expires = models.FloatField(null=True)
    events = models.TextField()

    class Meta(_Table.Meta):
        db_table = "yiemagent_events"
