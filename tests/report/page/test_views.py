"""What each view of the page shows, in a real browser."""

import shlex
from urllib.parse import quote

import pytest

from tests.support.page import FAILED, HOSTILE
from tests.support.results import IGNORED_STRIDES, PICTURE, result

ADVICE = "Index by the strides"


def test_the_first_screen_gives_the_verdict_and_the_counts(tab, small):
    tab.open(small)
    assert "incomplete: 13 of 15 cases ran" in tab.text("h1")
    assert tab.texts(".tile b") == ["13", "3", "1", "1", "1", "4"]
    assert "of 15 planned" in tab.texts(".tile")[0]
    assert tab.is_on_screen("#failures summary")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_status_has_its_own_sign_and_look(tab, small, scheme):
    tab.page.emulate_media(color_scheme=scheme)
    tab.open(small, "grid")
    signs = {"pass": "✓ 42%", "fail": "✗ 40", "known": "◆", "imprecise": "≈", "unsupported": "∅"}
    looks = {}
    for status, text in (signs | {"inconclusive": "?", "not-run": "…"}).items():
        cell = tab.page.locator(f".grid td.{status}").first
        assert text in cell.text_content()
        looks[status] = cell.evaluate(
            "c => [getComputedStyle(c).color, getComputedStyle(c).background]"
        )
    assert len({tuple(look) for look in looks.values()}) == 7
    assert all("gradient" in looks[s][1] for s in ("unsupported", "inconclusive", "not-run"))


def test_a_failure_opens_to_its_map_histogram_cause_and_command(tab, small):
    tab.open(small)
    assert tab.texts("#failures summary b") == ["softmax", "softmax", "tanh", "sin"]
    tab.click("summary:has-text('2 cases')")
    assert tab.text(".case .note") == "behaves like TF32"
    levels = tab.page.eval_on_selector_all(".map > svg rect", "all => all.map(r => r.classList[0])")
    assert [name[-1] for name in levels] == list("004012")
    assert tab.page.get_attribute(".histogram svg", "aria-label") == "4 within, 2 over the budget"
    assert tab.copy(".case .command button") == FAILED["rerun"]
    assert "slow-tanh: It is a table." in tab.text("summary:has-text('tanh')")


def test_a_group_opens_with_its_cause_and_each_of_its_cases_leads_there(tab, report_on):
    tab.open(report_on(IGNORED_STRIDES))
    assert "the strides of input are ignored 2 cases" in tab.text("#failures summary")
    tab.click("#failures summary")
    assert ADVICE in tab.text("details[open] .cause")
    assert tab.text(".case .id") == IGNORED_STRIDES[-1]["id"]
    tab.click("nav >> text=Cases")
    tab.search("strides ignored")
    assert len(tab.listed) == 2
    tab.click("#list a")
    assert ADVICE in tab.text("dialog .cause")
    tab.click("dialog .cause a")
    assert (tab.texts("dialog"), tab.texts("details[open] > summary b")) == ([], ["neg"])


def test_a_passing_case_has_a_command_with_the_options_of_its_run(tab, larger, report_on):
    name = "acme:parity:abs:float32:rows=7"
    tab.open(larger, f"case={name}")
    words = ["opcheck", "repro", name, "-b", "my kernels.py:Acme", "--seed", "3"]
    assert shlex.split(tab.text("dialog .command pre")) == words
    odd = result(case="it's; $(x)")
    tab.open(report_on([odd], plan={"seed": 5}), f"case={quote(odd['id'])}")
    assert shlex.split(tab.text("dialog .command pre"))[2:] == [odd["id"], "--seed", "5"]


def test_the_command_of_a_passing_case_runs_it(tab, command, signs_backend):
    selection = ("--op=neg", "--dtype=float32", "--check=parity", "--sample=1", "--seed=4", "-n0")
    run = command("opcheck", "run", "-b", signs_backend("{'neg': np.negative}"), *selection)
    [passed] = run.results
    tab.open((run.folder / "reports" / "index.html").as_uri(), f"case={quote(passed['id'])}")
    words = shlex.split(tab.text("dialog .command pre"))
    again = command(*words)
    assert (again.status, words[-2:]) == (0, ["--seed", "4"])
    assert f"PASS {passed['id']}" in again.output


def test_the_further_views_show_what_was_seen(tab, small):
    tab.open(small)
    for view, words in {
        "changes": "fail -> pass",
        "determinism": "varies in 1 of 1 case",
        "toggles": "1,200",
        "accuracy": "42% · 42%",
        "timings": "1.250 ms",
        "known": "It is a table.",
        "environment": "level quick",
    }.items():
        tab.go(small, f"view={view}")
        assert words in tab.text("section")
    tab.go(small, "view=blocks&open=block_a")
    assert tab.text(".graph .group") == "fused, giving neg_1:"
    assert tab.page.locator(".graph").first.locator("path").count() == 2


def test_grades_show_beside_the_budgets_and_in_each_case(tab, small):
    tab.open(small, "view=accuracy")
    tab.choose(grade="16-bit chain")
    assert tab.texts(".accuracy td p") == ["16-bit chain", "correctly rounded"]
    assert tab.text(".use.best").startswith("7% · 7%")
    tab.click(".accuracy a")
    tab.choose(grade="16-bit chain")
    tab.click("#list a")
    assert "rounded to 16 bits" in tab.text("dialog dl")


def test_an_op_is_graded_by_its_lowest_case_and_not_at_all_if_it_fails(tab, report_on):
    best = {"output": "correctly rounded", "grad.input": "correctly rounded"}
    results = [result(grades=best), result(case="n=6", grades={"grad.input": "16-bit chain"})]
    results += [result(op="abs", grades=best), result("fail", "abs", "n=6")]
    tab.open(report_on(results), "view=accuracy")
    assert tab.texts(".accuracy td p") == ["16-bit chain (grad.input)"]
    tab.choose(grade="correctly rounded")
    assert tab.texts(".accuracy tbody tr") == []


def test_contracts_say_what_they_give_up_and_lead_to_their_cases(tab, report_on):
    contract = {"empty": False}
    failed = result("fail", contract=contract, explained_by={"contiguous": ["x"]})
    outside = {"contract": contract, "note": "the case is outside the contract: empty"}
    tab.open(report_on([failed, result("unsupported", case="n=0", **outside), result(op="abs")]))
    assert "1 op under a contract" in tab.texts(".scope .limit")
    tab.click("#failures summary")
    assert "It ran under Contract(empty=False), which gives up empty tensors" in tab.text(".case")
    assert "contiguous=['x']) would explain this" in tab.text(".case .note")
    tab.click("nav >> text=Contracts")
    assert tab.texts("#contracts tbody tr > *") == [
        *("Contract(empty=False)", "neg on acme", "empty tensors", "2", "1"),
        *("Contract(contiguous=['x'])", "neg on acme", "strided views of x", "1"),
    ]
    tab.click("#contracts a:has-text('contiguous')")
    assert tab.listed == [failed["id"]]


def test_names_and_messages_stay_text(tab, report_on, open_views):
    names = dict.fromkeys(("op", "case", "dtype", "backend"), HOSTILE)
    texts = dict.fromkeys(("tensor", "symptom", "text", "note", "rerun"), HOSTILE)
    observed = {HOSTILE: HOSTILE, "default": HOSTILE, "deterministic": HOSTILE, "bits": "changed"}
    toggled = names | {"case": f"+{HOSTILE}=1", "contract": {"contiguous": [HOSTILE]}}
    results = [
        result("fail", **names, **texts, picture=PICTURE | {"map": [HOSTILE]}),
        result("fail", **names, check="determinism", known=HOSTILE, observed=observed),
        result(**toggled, check="toggles", observed=observed, counts={HOSTILE: 1}),
    ]
    header = {"device": HOSTILE, "started": HOSTILE, "errors": [HOSTILE]}
    header |= {"known": {"</script><img": HOSTILE}, "graphs": {HOSTILE: {"": HOSTILE}}}
    for view in open_views(report_on(results, [], HOSTILE, **header)):
        assert HOSTILE in tab.page.text_content(f"#{view}"), view
    assert tab.page.locator("img, [onerror]").count() == 0


def test_it_reads_without_scripts_too(browser, small):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(small)
        page.click("summary:has-text('2 cases')")
        assert FAILED["rerun"] in page.text_content("details[open] pre")
        assert page.is_visible(".grid")
