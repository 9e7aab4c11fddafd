"""Makes the SQL stores' tables. Those that a `PostgresStore` or `SQLiteStore` has made there stay as they are."""

from typing import Any

from django.db import migrations, models, router

from ...sessions._sql import fill_in
from ...sessions._tables import ADDED_TABLE_NAMES, ADDED_TABLES, FIRST_TABLES, OWNER_PREFIX

_TABLE_NAMES = (*ADDED_TABLE_NAMES, "yiemagent_records", "yiemagent_sessions", "yiemagent_format")


class MakeTables(migrations.RunSQL):  # type: ignore[misc]
    """`RunSQL` in each database's dialect. It passes over an alias that the store cannot use."""

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        self._run(self.sql, app_label, schema_editor)

    def database_backwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        self._run(self.reverse_sql, app_label, schema_editor)

    def _run(self, statements: list[str], app_label: str, schema_editor: Any) -> None:
        connection = schema_editor.connection
        if connection.vendor in OWNER_PREFIX and router.allow_migrate(connection.alias, app_label):
            for statement in statements:
                schema_editor.execute(fill_in(statement, {"prefix": OWNER_PREFIX[connection.vendor]}), params=None)


_MODELS = [
    migrations.CreateModel(
        name="Conversation",
        fields=[
            ("id", models.TextField(primary_key=True, serialize=False)),
            ("holder", models.TextField(null=True)),
            ("held_until", models.FloatField()),
            ("abort_requested", models.IntegerField(default=0)),
            ("pending", models.IntegerField(default=0)),
            ("updated", models.FloatField()),
        ],
        options={
            "db_table": "yiemagent_sessions",
            "abstract": False,
            "default_permissions": ("view", "delete"),
            "required_db_features": ("supports_partial_indexes",),
        },
    ),
    migrations.CreateModel(
        name="DerivedValue",
        fields=[
            (
                "pk",
                models.CompositePrimaryKey(
                    "session_id", "name", blank=True, editable=False, primary_key=True, serialize=False
                ),
            ),
            ("session_id", models.TextField()),
            ("name", models.TextField()),
            ("covered", models.IntegerField()),
            ("value", models.TextField()),
        ],
        options={
            "db_table": "yiemagent_derived",
            "abstract": False,
            "default_permissions": (),
            "required_db_features": ("supports_partial_indexes",),
        },
    ),
    migrations.CreateModel(
        name="EventBatch",
        fields=[
            (
                "pk",
                models.CompositePrimaryKey(
                    "session_id", "number", blank=True, editable=False, primary_key=True, serialize=False
                ),
            ),
            ("session_id", models.TextField()),
            ("number", models.BigIntegerField()),
            ("expires", models.FloatField(null=True)),
            ("events", models.TextField()),
        ],
        options={
            "db_table": "yiemagent_events",
            "abstract": False,
            "default_permissions": (),
            "required_db_features": ("supports_partial_indexes",),
        },
    ),
    migrations.CreateModel(
        name="Job",
        fields=[
            (
                "pk",
                models.CompositePrimaryKey(
                    "session_id", "name", blank=True, editable=False, primary_key=True, serialize=False
                ),
            ),
            ("session_id", models.TextField()),
            ("name", models.TextField()),
            ("anchor", models.TextField(null=True)),
            ("number", models.BigIntegerField()),
            ("lane", models.TextField()),
            ("state", models.TextField()),
            ("aborted", models.IntegerField()),
            ("after_event", models.BigIntegerField()),
            ("note", models.TextField()),
            ("body", models.TextField()),
        ],
        options={
            "db_table": "yiemagent_jobs",
            "abstract": False,
            "default_permissions": (),
            "required_db_features": ("supports_partial_indexes",),
        },
    ),
    migrations.CreateModel(
        name="Record",
        fields=[
            (
                "pk",
                models.CompositePrimaryKey(
                    "session_id", "position", blank=True, editable=False, primary_key=True, serialize=False
                ),
            ),
            ("session_id", models.TextField()),
            ("position", models.IntegerField()),
            ("record", models.TextField()),
        ],
        options={
            "db_table": "yiemagent_records",
            "abstract": False,
            "default_permissions": (),
            "required_db_features": ("supports_partial_indexes",),
        },
    ),
]


class Migration(migrations.Migration):  # type: ignore[misc]
    initial = True
    operations = (
        MakeTables(
            [*FIRST_TABLES, *ADDED_TABLES],
            reverse_sql=[f"DROP TABLE IF EXISTS {name}" for name in _TABLE_NAMES],
            state_operations=_MODELS,
        ),
    )
