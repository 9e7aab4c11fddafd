"""Django's settings are global, so each test runs in a child."""

import pytest

from tests.support.agents import WAIT, Child, results
from yiemagent import YiemAgent, ask_agent, prompt_agent, take_response, tool
from yiemagent.sessions import PostgresStore, Sessions
from yiemagent.testing import ScriptedModel, tool_call


@pytest.fixture
def in_django(postgres):
    dsn = postgres.new_database()

    def run(function):
        import django
        from django.conf import settings
        from django.db import connection

        database = {"NAME": dsn.rpartition("/")[2], "HOST": "127.0.0.1", "PORT": postgres.port, "USER": "test"}
        settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}})
        django.setup()

        def sql(statement):
            with connection.cursor() as cursor:
                cursor.execute(statement)
                return cursor.description and cursor.fetchone()[0]

        return function(sql, dsn)

    return lambda function: Child(lambda: run(function)).result()


def test_thread_scope_carries_language_and_time_zone_and_closes_connections(in_django):
    def view(sql, dsn):
        from django.db import connections
        from django.utils import timezone, translation

        from yiemagent.django import thread_scope

        used = []

        def where():
            used.append(connections["default"])
            return f"{translation.get_language()} {timezone.get_current_timezone_name()} {sql('SELECT 1')}"

        model = ScriptedModel(tool_call("where"), [tool_call("where"), tool_call("timed")], "done")
        tools = [where, tool(where, name="timed", timeout=WAIT)]
        agent = YiemAgent(model, tools=tools, parallel_tool_execute=True, thread_scope=thread_scope)
        with translation.override("th"), timezone.override("Asia/Bangkok"):
            ticket = prompt_agent(agent, "go")
        take_response(ticket, WAIT)
        return [each.text for each in results(agent)], [each.connection for each in used]

    assert in_django(view) == (["th Asia/Bangkok 1"] * 3, [None] * 3)


def test_a_tool_shares_the_views_transaction_and_a_rollback_leaves_the_record_of_it(in_django):
    def view(sql, dsn):
        from django.db import transaction

        count = tool(lambda: sql("SELECT count(*) FROM wines"), name="count")
        sessions = Sessions(
            lambda: YiemAgent(ScriptedModel(tool_call("count"), "done"), tools=[count]), PostgresStore(dsn)
        )
        sql("CREATE TABLE wines (id int)")
        with pytest.raises(KeyError), transaction.atomic():
            sql("INSERT INTO wines VALUES (1)")
            with sessions.open("s") as agent:
                ask_agent(agent, "go")
            raise KeyError
        return count(), sessions.history("s")[2].text

    assert in_django(view) == (0, "1")
