"""The closing lines fit a screen, and they and the summary are true about scope."""

import pytest

from opcheck.checks import CHECKS
from opcheck.report.closing import SCREEN_ROWS
from tests.support.results import IGNORED_STRIDES, result

BACKENDS = [f"backend{number}" for number in range(9)]


def list_much_of_everything(backend, status):
    def make(number):
        own = {"backend": backend, "op": f"op{number}"}
        varies = {"default": "varies: output"}
        yield result(status, **own, grades={"output": "float32 inside"})
        yield result("fail", **own, case="rows=6", known=f"entry-{number}")
        yield result(**own, check="toggles", case=f"+TOGGLE{number}=1")
        yield result(**own, check="determinism", observed=varies)
        yield result("unsupported", f"no{number}", backend=backend, note=f"why {number} " * 90)

    return [each for number in range(40) for each in make(number)]


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.parametrize(
    ("status", "backends"), [("pass", 1), ("fail", 1), ("pass", 9), ("fail", 9)]
)
def test_they_fit_a_screen_and_say_where_the_rest_is(
    here, cli, write_results, monkeypatch, width, status, backends
):
    monkeypatch.setenv("COLUMNS", str(width))
    results = [r for name in BACKENDS[:backends] for r in list_much_of_everything(name, status)]
    output = cli("report", write_results(here / "run", results))[1]
    lines = output[output.index("backend0: 40 ") :].splitlines()
    assert sum(-(-len(line) // width) for line in lines) <= SCREEN_ROWS
    assert any(line.startswith("... the report has more on") for line in lines)
    assert (" fails 1 case" in "".join(lines)) == (status == "fail")
    assert (lines[-2], lines[-1][:2]) == (
        "report: reports/index.html",
        {"pass": "OK", "fail": "FA"}[status],
    )


def test_known_issues_take_one_line_with_the_largest_first(here, cli, write_results):
    results = [result("fail", case=f"n={n}", known=f"entry-{min(n, 32)}") for n in range(40)]
    output = cli("report", write_results(here / "run", [result(), *results]))[1]
    assert "\nknown: entry-32 (8), entry-0 (1) and 31 more\n" in output
    assert "the report has more" not in output


def test_an_op_that_fails_counts_for_no_grade(here, cli, write_results):
    results = [result(op=op, grades={"output": "correctly rounded"}) for op in ("neg", "abs")]
    output = cli("report", write_results(here / "run", [*results, result("fail", case="n=6")]))[1]
    assert "acme: tensors by grade: correctly rounded 1\n" in output


def read_outputs(here, output):
    return [
        output,
        *((here / "reports" / name).read_text() for name in ("summary.md", "index.html")),
    ]


def test_each_output_says_that_a_clean_run_was_a_sample_of_some_checks(here, cli, write_results):
    plan = {"checks": ["parity", "random"], "sample": 1}
    status, output = cli("report", write_results(here / "run", [result()], plan))
    checks = f"2 of {len(CHECKS)} checks"
    for text in read_outputs(here, output):
        assert f"Partial on acme: a sample, {checks}" in text
        assert all(words in text for words in ("1 op (neg)", f"{checks} (parity, random)"))
    whole = cli("report", write_results(here / "run", [result()], {"checks": list(CHECKS)}))[1]
    assert (status, "Partial" in whole, "all checks" in whole) == (0, False, True)


def test_each_output_gives_the_cause_of_a_group(here, cli, write_results):
    output = cli("report", write_results(here / "run", IGNORED_STRIDES))[1]
    assert "\nacme: neg fails 2 cases: the strides of input are ignored\n" in output
    for text in [*read_outputs(here, output), (here / "reports" / "junit.xml").read_text()]:
        assert all(words in text for words in ("strides of input are ignored", "Index by the"))


def test_the_counts_of_a_run_that_was_cut_off_hold_what_never_ran(here, cli, write_results):
    run = write_results(here / "run", [result()], {"cases": {"neg:float32": 281}})
    assert "acme: 1 pass, 281 not run" in cli("report", run)[1]


def test_an_op_that_only_raised_is_not_said_to_vary(here, cli, write_results):
    raised = result("fail", "abs", check="determinism", symptom="exception")
    varied = result("fail", "sin", check="determinism", symptom="varies")
    output = cli("report", write_results(here / "run", [result(), raised, varied]))[1]
    assert "acme: vary: sin (output)\n" in output
