"""Markdown and JUnit, read back by parsers that are not ours."""

import html
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from junitparser import Error, Failure, JUnitXml, Skipped
from markdown_it import MarkdownIt

from quantkit.report import junit, markdown, text
from support.reports import HOSTILE, valid

OURS = {"h3", "p", "code", "table", "thead", "tbody", "tr", "th", "td", "ul", "li", "blockquote", "details", "summary"}


def as_html(source):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(source)


def tags(page):
    return set(re.findall(r"<(\w+)", page))


def words(page):
    return html.unescape(re.sub(r"<[^>]*>", "", page))


@pytest.mark.parametrize(("name", "shown"), [("weights", HOSTILE), ("batch", (*HOSTILE[:2], "<img src=x>"))])
def test_markdown_shows_names_as_text(rendered, name, shown):
    page = as_html((rendered / f"{name}.md").read_text(encoding="utf-8"))
    assert tags(page) <= OURS
    assert all(each in words(page) for each in shown)


MARKS = ["<b>", "`", "``", "*", "_", "__", "|", "\\", "[a]", "(b)", "~~", "&amp;", "#", "- ", "1. ", "> ", "a", " "]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(MARKS), min_size=1, max_size=8).map(lambda parts: "".join(parts) + "x"))
def test_any_text_stays_text_in_a_cell_and_in_a_sentence(value):
    cell = as_html(f"| a | b |\n|--|--|\n| {markdown.code(value)} | end |")
    assert [words(found) for found in re.findall(r"<td>(.*)</td>", cell)] == [value, "end"]
    sentence = as_html(markdown.prose(value))
    assert tags(sentence) <= {"p", "code"}
    assert words(sentence).replace("`", "").split() == value.replace("`", "").split()


@pytest.mark.parametrize("value", ["@everyone", "#12", "https://example.com", "www.example.com", ":smile:", "$x$"])
def test_what_a_forge_would_link_is_set_as_code(value):
    assert as_html(markdown.prose(f"See {value}")) == f"<p>See <code>{value}</code></p>\n"


def test_a_large_batch_fits_in_a_comment(rendered):
    batch = valid(json.loads((rendered / "batch.json").read_text()))
    source = markdown.render(batch | {"jobs": batch["jobs"][:1] * 150})
    assert len(source) < 65_536
    assert "left out" in source


def outcomes(suite):
    return {case.name: [type(result) for result in case.result] for case in suite}


def test_junit_has_a_case_for_each_check(rendered):
    (suite,) = JUnitXml.fromfile(str(rendered / "rows.xml"))
    assert outcomes(suite) == {"finite outputs": [], "size_ratio<=1": [], "kl<=1e-12": [Failure]}
    assert (suite.tests, suite.failures, suite.errors) == (3, 1, 0)
    (suite,) = JUnitXml.fromfile(str(rendered / "weights.xml"))
    assert outcomes(suite) == {"accuracy": [Skipped], "size_ratio<=1": [], "kl<=1e-12": [Failure]}


def test_junit_has_a_suite_for_each_job(rendered):
    suites = JUnitXml.fromfile(str(rendered / "batch.xml"))
    assert [suite.name for suite in suites] == [f"{HOSTILE[0]}-plain", f"{HOSTILE[0]}-{HOSTILE[1]}", "b"]
    assert outcomes(list(suites)[-1]) == {"runs": [Error]}
    assert (suites.tests, suites.failures, suites.errors) == (5, 1, 1)


def test_characters_that_xml_forbids_are_spelled_out(rendered):
    report = json.loads((rendered / "rows.json").read_text()) | {"model": "a\x00\x1b\udcff\uffff]]>"}
    (suite,) = JUnitXml.fromstring(junit.render(report).encode())
    assert suite.name == "a\\x00\\x1b\\udcff\\uffff]]>"


def test_a_figure_that_fails_by_a_hair_is_not_shown_as_its_threshold():
    assert text.check_value({"metric": "kl", "value": 0.00500002, "threshold": 0.005}) == "0.00500002"
