"""What tools return, as the model reads it."""

import itertools
import json
import sqlite3
import threading
from collections import UserString
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date

import numpy
import pandas
import pydantic
import pytest
from django.utils.functional import lazystr

from tests.support.agents import WAIT, results
from yiemagent import AgentToolResult, Approve, Limits, TextContent, YiemAgent, ask_agent, tool
from yiemagent.testing import ScriptedModel, tool_call


def result_of(function, timeout=None, **options):
    made = tool(function, name="it", timeout=timeout)
    agent = YiemAgent(ScriptedModel(tool_call("it"), "done"), tools=[made], **options)
    ask_agent(agent, "go")
    return results(agent)[0]


def row(query):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute(query).fetchone()


class Hit(pydantic.BaseModel):
    link: pydantic.HttpUrl = pydantic.HttpUrl("https://a.example/")
    key: pydantic.SecretStr = pydantic.SecretStr("secret")


@dataclass
class Page:
    rows: list[int]


SALES = pandas.DataFrame({"wine": ["Rioja", "Cava", "Rioja"], "sold": [30, 12, 1]})
GAPS = pandas.DataFrame({"at": pandas.to_datetime(["2026-01-02", None]), "n": [0.5, None]})
VALUES = {
    "view": ({"a": 1}.values(), [1]),
    "lazy strings": ({lazystr("a"): [lazystr("b"), UserString("c")]}, {"a": ["b", "c"]}),
    "row": (row("select 1 as a, 2 as b"), {"a": 1, "b": 2}),
    "joined row": (row("select 1 as id, 2 as id"), [["id", 1], ["id", 2]]),
    "numbers": ({numpy.int64(1): [numpy.bool_(True), numpy.eye(1)]}, {"1": [True, [[1.0]]]}),
    "times": (numpy.array(["2026-01-02"], "datetime64[ns]"), ["2026-01-02T00:00:00.000000000"]),
    "filtered frame": (SALES[SALES.sold == 12], [{"wine": "Cava", "sold": 12}]),
    "grouped frame": (SALES.groupby("wine").sum(), [{"wine": "Cava", "sold": 12}, {"wine": "Rioja", "sold": 31}]),
    "gaps": (GAPS, [{"at": "2026-01-02T00:00:00", "n": 0.5}, {"at": None, "n": None}]),
    "column": (SALES.sold, [30, 12, 1]),
    "counts": (SALES.wine.value_counts(), {"Rioja": 2, "Cava": 1}),
    "model": ([Hit(), Hit().link], [{"link": "https://a.example/", "key": "**********"}, "https://a.example/"]),
    "record": (Page(range(2)), {"rows": [0, 1]}),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_is_sent_as_its_json_bare_or_in_a_result(name):
    value, sent = VALUES[name]
    assert json.loads(result_of(lambda: value).text) == json.loads(AgentToolResult(value).text) == sent


def test_a_lazy_string_is_text():
    assert result_of(lambda: lazystr("Shipped")).text == "Shipped"


def test_iterators_are_read_once_and_whole():
    value = {"a": iter([1, 2]), date(2026, 1, 2): Page(map(abs, [-3]))}
    assert json.loads(result_of(lambda: value).text) == {"a": [1, 2], "2026-01-02": {"rows": [3]}}
    assert result_of(lambda: map(TextContent, "ab")).content == (TextContent("a"), TextContent("b"))


@pytest.mark.parametrize("endless", [itertools.count, lambda: map(itertools.repeat, itertools.repeat("a" * 10**5))])
def test_an_endless_iterator_is_cut(endless):
    result = result_of(lambda: endless(), limits=Limits(max_result_chars=None))
    assert json.loads(result.text)[-1].startswith("[Cut after") and len(result.text) < 3_000_000


def test_an_object_with_no_json_form_is_refused_with_advice():
    class User:
        password = "secret"

    for value in (User(), iter([User()]), {"a": {1: User()}.values()}):
        text = result_of(lambda: value).text  # noqa: B023
        assert "the tool ran" in text and ".values()" in text and "secret" not in text
    assert "stream of bytes" in result_of(lambda: iter([b"chunk"])).text


def test_a_value_with_no_bottom_is_refused():
    def nest():
        yield nest()

    assert "nested too deeply" in result_of(lambda: nest()).text


def test_a_result_is_read_on_the_tools_thread_and_inside_its_scope():
    local = threading.local()

    @contextmanager
    def scope():
        local.open = True
        yield
        local.open = False

    assert result_of(lambda: (local.open for _ in "a"), timeout=WAIT, thread_scope=scope).text == "[true]"


def test_what_is_stored_never_reads_an_iterable():
    numbers = iter([1])
    assert result_of(lambda: AgentToolResult("a", details=numbers)).details == "<list_iterator>"
    assert result_of(lambda: AgentToolResult("a", details=range(2))).details == "<range>"
    with pytest.raises(TypeError):
        Approve({"a": numbers})
    assert list(numbers) == [1]
