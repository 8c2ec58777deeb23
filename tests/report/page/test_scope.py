"""The page is true about what was run, and about what was not."""

import re

import pytest

from opcheck.checks import CHECKS
from tests.support.page import DESKTOP, PHONE
from tests.support.results import result


@pytest.mark.parametrize("screen", [DESKTOP, PHONE])
def test_the_first_screen_says_that_a_backend_ran_some_checks_and_a_sample(tab, larger, screen):
    tab.page.set_viewport_size(screen)
    tab.open(larger)
    assert tab.texts(".backends > :first-child .limit")[-2:] == [
        f"3 of {len(CHECKS)} checks (parity, toggles, determinism)",
        "a sample (at most 3 cases per check, op and dtype)",
    ]
    assert tab.is_on_screen(".backends > :first-child .limit:last-child")


def test_cases_that_never_ran_count_as_not_checked_and_can_be_listed(tab, report_on):
    results = [result(), result("unsupported", case="rows=6")]
    tab.open(report_on(results, plan={"cases": {"neg:float32": 281}}))
    assert tab.texts(".tile:last-child > *") == ["Not checked", "282", "281 not run, 1 unsupported"]
    tab.click(".tile:last-child")
    assert tab.text("#found").startswith("282 cases, of which 281 did not run")
    assert tab.texts("#list .chip") == ["… not run", "∅ unsupported"]
    tab.click("nav >> text=Grid")
    tab.choose(check="parity")
    assert tab.text(".grid td") == "…"


def test_no_search_turns_a_cell_green_whose_gradient_was_not_judged(tab, report_on):
    unjudged = result(judged=["output"], unjudged={"grad.input": "no-backward"})
    tab.open(report_on([unjudged]), "view=grid&q=neg")
    assert (tab.text(".grid td"), "grad.input of neg" in tab.text("header > pre")) == ("?", True)
    tab.click(".grid td")
    assert "not checked: grad.input of neg" in tab.texts("#list tbody tr")[0]


def test_determinism_tells_varying_raising_repeating_and_untested_apart(tab, larger):
    tab.open(larger, "view=determinism&backend=acme")
    assert tab.texts("#determinism tbody tr > :nth-child(-n+2)") == [
        *("cumsum", "varies in 1 of 1 case"),
        *("sin", "not tested"),
    ]
    assert tab.texts("#determinism tbody td:nth-child(6)") == ["", "1 case"]
    assert tab.texts(".repeats a") == ["abs"]
    assert "1 varying, 1 repeating, 16 not tested" in tab.text(".tally")
    tab.search("lstm")
    assert (tab.texts(".repeats a"), tab.texts(".untested a")) == ([], ["lstm"])


def test_all_that_was_left_out_is_named(tab, report_on):
    ops = [f"op{number}" for number in range(40)]
    notes = ["it lacks them"] * 15 + ops[15:]
    declined = [result("unsupported", op, note=note) for op, note in zip(ops, notes, strict=True)]
    tab.open(report_on([result(), *declined]), "open=omissions")
    assert set(ops) <= set(re.findall(r"\w+", tab.text("#omissions")))
