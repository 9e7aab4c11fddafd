"""docs/reference.md is complete, and says what the docstrings say."""

import inspect
import re

import pytest

from scripts import reference
from tests.test_public_api import exports

pytestmark = pytest.mark.no_cover  # these only read the source


@pytest.fixture(scope="module")
def page():
    return reference.page()


def test_the_page_is_up_to_date(page):
    is_current = reference.PAGE.read_text(encoding="utf-8") == page
    assert is_current, "docs/reference.md is stale. Run `make reference`, and commit the page."


def test_every_public_name_is_in_one_section():
    listed = [f"{reference.module_name(of)}.{name}" for _, of, names in reference.SECTIONS for name in names.split()]
    public = [name for name, value in exports() if not inspect.ismodule(value)]
    assert sorted(listed) == sorted(public), "Bring SECTIONS in scripts/reference.py up to date."


def test_every_public_name_and_member_has_a_docstring(page):
    entries = re.split(r"^#+ ", page, flags=re.MULTILINE)
    assert [each.partition("\n")[0] for each in entries if reference.NO_DOCSTRING in each] == []


def test_a_missing_docstring_is_noticed(monkeypatch):
    monkeypatch.setattr(reference.ast, "get_docstring", lambda node: None)
    for name in ("ask_agent", "Limits"):
        assert reference.NO_DOCSTRING in reference.describe(name)
    assert "\n".join(reference.describe("AbortSignal")).count(reference.NO_DOCSTRING) == 4  # itself, and each member


def test_no_two_headings_share_an_anchor(page):
    anchors = [reference.anchor(each) for each in re.findall(r"^#+ (.*)", page, re.MULTILINE)]
    assert [each for each in anchors if anchors.count(each) > 1] == []


def test_no_signature_shows_a_private_name_or_a_path(page):
    signatures = re.findall(r"^```text\n(\w+\(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert len(signatures) > 100
    assert [each for each in signatures if re.search(r"\b_[A-Za-z]|<|yiemagent\.", each)] == []
