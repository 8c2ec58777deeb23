"""`opcheck diff` and `--baseline`."""

import pytest

from tests.support.results import PICTURE, result

OTHER = result(op="abs")
KNOWN = {"known": "entry"}
BOTH = {"judged": ["output", "grad.input"]}
FORWARD = {"judged": ["output"], "unjudged": {"grad.input": "forward-only"}}
ONE_WRONG = {"error": 1e9, "picture": PICTURE | {"histogram": [99, *[0] * 13, 1]}}
ALL_WRONG = {"error": 1, "picture": PICTURE | {"histogram": [*[0] * 14, 100]}}


def wrong(error, lost):
    failure = result("fail", error=error)
    failure["findings"][0]["lost"] = lost
    return failure


@pytest.mark.parametrize(
    ("old", "new", "status", "heading"),
    [
        (result(), result(), 0, None),
        (result("fail"), result("fail"), 0, None),
        (None, result(), 0, None),
        (result("unsupported"), None, 0, None),
        (result("unsupported"), result("fail", **KNOWN), 0, None),
        (result("fail"), result("fail", **KNOWN), 0, None),
        (result("fail", error=3), result("fail", symptom="nonfinite", error=None), 0, None),
        (result("fail"), result("fail", symptom="nonfinite", error=None), 1, "errors that grew"),
        (result("fail", **ONE_WRONG), result("fail", **ONE_WRONG), 0, None),
        (result("fail", **ONE_WRONG), result("fail", **ALL_WRONG), 1, "errors that grew"),
        (wrong(0.6, lost=0), wrong(1, lost=1), 1, "errors that grew"),
        (result("fail", error=0.6), wrong(1, lost=1), 0, None),
        (result(**BOTH), result(**BOTH), 0, None),
        (result(), result(**FORWARD), 0, None),
        (result(**BOTH), result(), 0, None),
        (result(**FORWARD), result(**BOTH), 0, None),
        (result(**BOTH), result(**FORWARD), 1, "lost coverage"),
        (result(**BOTH), result(judged=["output"]), 1, "lost coverage"),
        (result("fail", tensor="grad.input"), result(**FORWARD), 1, "lost coverage"),
        (result("fail", tensor="grad.input", **BOTH), result(judged=["output"]), 0, "fixes"),
        (result("fail", **FORWARD), result("unsupported", **FORWARD), 0, "fixes"),
        (result("fail", **BOTH), result("unsupported", **FORWARD), 1, "lost coverage"),
        (result("unsupported", **FORWARD), result("fail", **FORWARD), 1, "new failures"),
        (result("unsupported", **FORWARD), None, 1, "lost coverage"),
        (result(budget_used=0.01), result(budget_used=0.2), 0, None),
        (result("fail", error=3), result("fail", error=1e20), 0, None),
        (result("fail", **KNOWN), result("fail", tensor="grad.input", **KNOWN), 0, None),
        (result(), result("fail"), 1, "new failures"),
        (None, result("crash"), 1, "new failures"),
        (result(), result("fail", **KNOWN), 1, "new failures"),
        (result("imprecise"), result("fail"), 1, "new failures"),
        (result("fail", **KNOWN), result("fail"), 1, "new failures"),
        (result("fail"), result("crash", symptom="crash"), 1, "new failures"),
        (result("fail"), result("fail", tensor="grad.input"), 1, "new failures"),
        (result(), None, 1, "lost coverage"),
        (result(), result("unsupported"), 1, "lost coverage"),
        (result(), result("inconclusive"), 1, "lost coverage"),
        (result("fail"), result("unsupported"), 1, "lost coverage"),
        (result(), result("imprecise"), 1, "errors that grew"),
        (result("fail", **KNOWN), result("fail", error=0.05, **KNOWN), 1, "errors that grew"),
        (result(), result(budget_used=0.9), 0, "errors that grew"),
        (result("fail"), result(), 0, "fixes"),
        (result("crash", **KNOWN), result("imprecise"), 0, "fixes"),
    ],
)
def test_each_change_is_listed_and_judged(here, old, new, status, heading, write_results, cli):
    sides = [
        write_results(here / name, [OTHER, *filter(None, [r])])
        for name, r in (("a", old), ("b", new))
    ]
    code, output = cli("diff", *sides)
    *listed, verdict = output.splitlines()
    assert (code, verdict.startswith("OK")) == (status, status == 0)
    assert listed[:1] == ([f"{heading}: 1"] if heading else [])
    assert all("acme:parity:neg:float32:rows=5" in line for line in listed[1:])


def test_growth_within_the_budget_fails_a_strict_run_on_the_same_data(here, write_results, cli):
    old, grown = write_results(here / "a", [result()]), [result(budget_used=0.9)]
    assert cli("diff", old, write_results(here / "b", grown, {"strict": True}))[0] == 1
    assert cli("diff", old, write_results(here / "b", grown, {"strict": True, "seed": 1}))[0] == 0


@pytest.mark.parametrize(
    ("new", "is_luck"),
    [
        (result("inconclusive", check="toggles"), True),
        (result("fail", **KNOWN), True),
        (result("fail", "block_a", **KNOWN), True),
        (result("fail"), False),
        (result("unsupported"), False),
        (result("inconclusive"), False),
    ],
)
def test_what_chance_explains_is_no_regression_of_a_kernel_that_may_vary(
    here, new, is_luck, write_results, cli
):
    old = write_results(here / "a", [OTHER, result(op=new["op"], check=new["check"])])
    graphs = {"block_a": {"": "neg_1 = neg(input=x) -> float32[3]"}}
    for varying, status in (("n?g", int(not is_luck)), ("abs", 1)):
        plan = {"nondeterministic": {"acme": [varying]}}
        assert (
            cli("diff", old, write_results(here / "b", [OTHER, new], plan, graphs=graphs))[0]
            == status
        )


@pytest.mark.parametrize(
    ("error", "check", "symptom", "status"),
    [
        (1e9, "determinism", "varies", 0),
        (0.5, "determinism", "varies", 1),
        (1e9, "memory", "out-of-bounds", 1),
        (1e9, "modes", "value", 1),
    ],
)
def test_nor_is_it_whether_garbage_repeats(here, error, check, symptom, status, write_results, cli):
    wrong = result("fail", error=error)
    old = write_results(here / "a", [wrong, result(check=check)])
    assert (
        cli(
            "diff",
            old,
            write_results(here / "b", [wrong, result("fail", check=check, symptom=symptom)]),
        )[0]
        == status
    )


def test_garbage_in_one_call_does_not_excuse_a_wrong_answer_in_another(here, write_results, cli):
    garbage, other = result("fail", error=1e9), {"check": "memory", "case": "rows=9,ordeal=guards"}
    old = write_results(here / "a", [garbage, result(**other)])
    for error, status in ((None, 0), (0.5, 1)):
        new = write_results(here / "b", [garbage, result("fail", error=error, **other)])
        assert cli("diff", old, new)[0] == status


@pytest.mark.parametrize("plan", [{"seed": 1}, {"nondeterministic": {"acme": ["neg"]}}])
@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ({"error": 0.001}, {"error": 0.03}, 0),
        ({"error": 0.001}, {"error": 1}, 1),
        (ONE_WRONG, ONE_WRONG, 0),
        (ONE_WRONG, ALL_WRONG, 1),
    ],
)
def test_errors_that_may_scatter_are_held_to_the_worst_of_their_op(
    here, plan, old, new, status, write_results, cli
):
    worst = result("fail", case="rows=6", error=0.01)
    write_results(here / "a", [worst, result("fail", **old)])
    write_results(here / "b", [worst, result("fail", **new)], plan)
    assert cli("diff", "a", "b")[0] == status


def test_a_large_error_in_one_tensor_hides_no_growth_in_another(here, cli, write_results):
    def both(error):
        [output], [gradient] = (
            result("fail", **fields)["findings"]
            for fields in ({"error": 0.9}, {"tensor": "grad.input", "error": error})
        )
        return [result("fail", findings=[output, gradient])]

    status, output = cli(
        "diff", write_results(here / "a", both(0.01)), write_results(here / "b", both(0.5))
    )
    assert (status, "grad.input from a normalised error of 0.01 to 0.5" in output) == (1, True)


@pytest.mark.parametrize(("cause", "status"), [("undefined", 0), ("forward-only", 1)])
def test_on_other_data_a_tensor_is_lost_only_by_the_kernels_doing(
    here, cause, status, write_results, cli
):
    same = result(case="rows=6", **BOTH)
    write_results(here / "a", [same, result(**BOTH)])
    lacking = result(judged=["output"], unjudged={"grad.input": cause})
    code, output = cli("diff", "a", write_results(here / "b", [same, lacking], {"seed": 1}))
    assert (code, "without grad.input" in output) == (status, bool(status))


def test_a_backend_that_is_gone_is_lost_coverage(here, write_results, cli):
    old = write_results(here / "a", [result(), result(backend="other")])
    status, output = cli("diff", old, write_results(here / "b", [result()]))
    assert (status, "other:parity:neg:float32:rows=5: pass -> not run" in output) == (1, True)


def test_each_machine_is_compared_with_its_own_past(here, write_results, cli):
    for side in ("old", "new"):
        (here / side).mkdir()
    write_results(here / "old" / "1.jsonl", [result("fail")], device="A100")
    write_results(here / "old" / "2.jsonl", [result()], device="H100")
    write_results(here / "new" / "1.jsonl", [result("fail")], device="H100")
    write_results(here / "new" / "2.jsonl", [result("fail")], device="A100")
    status, output = cli("diff", "old", "new")
    assert (status, output.count("rows=5"), "on acme (H100)" in output) == (1, 1, True)


def test_an_incomplete_run_is_no_verdict(here, write_results, cli):
    whole = write_results(here / "a", [result(), OTHER])
    (here / "b").write_bytes(whole.read_bytes()[:-9])
    assert cli("diff", "a", "b")[0] == 3
    status, output = cli("diff", "b", "a")
    assert (status, "the baseline is incomplete" in output) == (0, True)


def test_a_long_list_shows_every_op_and_all_of_it_on_request(here, write_results, cli):
    cases = [{"case": f"rows={n}"} for n in range(60)] + [{"op": "abs"}]
    write_results(here / "a", [result(**case) for case in cases])
    write_results(here / "b", [result("fail", **case) for case in cases])
    assert ":abs:" in cli("diff", "a", "b")[1]
    assert [cli("diff", "a", "b", *more)[1].count("-> fail") for more in ([], ["--all"])] == [
        40,
        61,
    ]


def test_a_run_with_a_baseline_fails_only_on_what_is_worse(command, signs_backend, tmp_path):
    def run(ops, *more):
        selection = ("--op=neg", "--op=abs", "--dtype=float32", "--check=parity")
        return command("opcheck", "run", "-b", signs_backend(ops), *selection, *more)

    assert run("{'neg': np.abs, 'abs': np.abs}").status == 1
    first = (tmp_path / "reports" / "results.jsonl").read_text()
    same = run("{'neg': np.abs, 'abs': np.abs}", "--baseline", "reports")
    assert (same.status, "no regression from reports" in same.output) == (0, True), same.output
    assert (tmp_path / "reports" / "baseline.jsonl").read_text() == first
    worse = run("{'neg': np.negative, 'abs': np.negative}", "--baseline", "reports/baseline.jsonl")
    assert (worse.status, "new failures" in worse.output, "fixes" in worse.output) == (
        1,
        True,
        True,
    )
    absent = run("{}", "--baseline", "absent")
    assert (absent.status, "absent: cannot read" in absent.output) == (2, True)
