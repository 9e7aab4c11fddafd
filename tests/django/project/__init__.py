"""A user's Django project. Django's settings are global, so it always runs in a process of its own.

Its `case_*.py` are tests for Django's own runner, and `tests/django/test_project.py` runs them on each database.
"""

import json
import os
import subprocess
import sys

from tests.support.docs import ROOT


def on_sqlite(path, **more):
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(path), **more}


def on_postgres(server, name=None, **more):
    name = name or server.new_database().rpartition("/")[2]
    where = {"NAME": name, "HOST": "127.0.0.1", "PORT": server.port, "USER": "test"}
    return {"ENGINE": "django.db.backends.postgresql", **where, **more}


def environment(databases, **more):
    given = {"DJANGO_SETTINGS_MODULE": "tests.django.project.settings", "PROJECT_DATABASES": json.dumps(databases)}
    return os.environ | given | more


def python(databases, *arguments):
    """What it printed. The test fails if it does."""
    command = [sys.executable, "-W", "error", *arguments]
    ran = subprocess.run(command, cwd=ROOT, env=environment(databases), capture_output=True, text=True, timeout=110)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout + ran.stderr


def manage(databases, *arguments):
    return python(databases, "-m", "django", *arguments)
