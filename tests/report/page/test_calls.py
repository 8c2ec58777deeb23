"""The page of a session of the user's own tests."""

import json
from pathlib import Path

from tests.support.page import HOSTILE, PHONE

SAVED_CALLS = Path(__file__).parents[2] / "saved" / "calls2.jsonl"
RERUN = "pytest 'test_k.py::test_neg[a::b]'"


def test_a_users_calls_lead_to_their_cases_and_commands(tab, here, cli):
    cli("report", SAVED_CALLS)
    tab.open((here / "reports" / "index.html").as_uri())
    assert "1 call raised UsageError: test_k.py::test_refused" in tab.text("h1")
    endings = [
        "test_other failed for another reason",
        "test_neg[a::b]#2 failed",
        "test_no_backward left something unchecked",
        "test_refused raised UsageError",
        "test_caught failed, which its test caught",
        "test_known passed, with known issues",
        "test_neg[a::b] passed",
    ]
    rows = zip(endings, tab.texts("#tests > details > summary"), strict=True)
    assert all(words in text for words, text in rows)
    tab.choose(status="pass")
    tab.click("#tests summary:has-text('test_neg[a::b] passed')")
    assert "Contract(empty=False)" in tab.text("#tests details[open]")
    assert tab.copy("#tests details[open] button") == RERUN
    tab.click("#tests a.all")
    assert tab.texts("#list .chip") == ["✓ pass"]
    case = tab.listed[0].partition(":parity:")[2]
    tab.click("#list a")
    assert tab.texts("dialog .command pre") == [RERUN, f'where="{case}"']
    tab.press("Escape")

    tab.click("nav >> text=Failures")
    tiers = ["New failures", "Failures that their tests expect", "Known issues"]
    assert tab.texts("#failures h3") == tiers
    tab.click("nav >> text=Grid")
    assert "not fully checked" in tab.page.get_attribute("[data-call$=no_backward] td", "title")
    tab.click("[data-call$='#2'] td")
    assert "test_neg[a::b]#2:parity:neg:float32" in tab.listed[0]


def test_a_failing_call_opens_to_its_worst_case_and_its_own_groups(tab, here, cli):
    cli("report", SAVED_CALLS)
    tab.open((here / "reports" / "index.html").as_uri())
    tab.click("#tests summary:has-text('#2')")
    test, alone = tab.texts(".case .command pre")
    assert (test, alone.startswith("opcheck.check(")) == (RERUN, True)
    tab.click(".groups a")
    assert "test_neg[a::b]#2" in tab.text("#failures details[open] > summary")


def test_the_texts_of_a_users_calls_stay_text(tab, here, cli, open_views):
    text = SAVED_CALLS.read_text("utf-8")
    for word in ("test_k.py", "float33", "assert 1", "empty=False", "add it to"):
        text = text.replace(word, json.dumps(HOSTILE)[1:-1])
    (here / "run").write_text(text)
    cli("report", "run")
    tab.page.set_viewport_size(PHONE)
    for view in open_views((here / "reports" / "index.html").as_uri()):
        assert tab.page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], view
        assert view != "tests" or all(HOSTILE in row for row in tab.texts("#tests summary b"))
        assert view != "cases" or all(HOSTILE in name for name in tab.listed)
    assert tab.page.locator("img, [onerror]").count() == 0
