"""Which results `--baseline` stands for, when the same command is given again and again."""

import os
import shutil

import pytest

from opcheck import UsageError
from opcheck.report.reading import read_baseline
from tests.support.results import result

GOOD = [result(), result(op="abs")]
BROKEN = [result("fail"), result(op="abs")]
NAMES = ["reports", "reports/results.jsonl", "link"]


@pytest.fixture
def reports(here):
    (here / "reports").mkdir()
    (here / "link").symlink_to("reports/results.jsonl")
    return here / "reports"


@pytest.fixture(scope="module")
def judge(cli, write_results):
    def run(folder, results, baseline="reports", *more):
        new = write_results(folder / "new", results)
        return cli("report", new, "--baseline", baseline, *more)[0]

    return run


@pytest.mark.long
def test_a_broken_kernel_fails_each_time_until_it_is_mended(command, signs_backend, tmp_path):
    def run(neg, *more):
        selection = ("--op=neg", "--dtype=float32", "--check=parity", "--sample=4", "-n0")
        return command(
            "opcheck", "run", "-b", signs_backend(f"{{'neg': {neg}}}"), *selection, *more
        )

    assert run("np.negative").status == 0
    good = (tmp_path / "reports" / "results.jsonl").read_bytes()
    for name in ("reports", "reports", "reports/results.jsonl", "reports/baseline.jsonl"):
        broken = run("np.abs", "--baseline", name)
        assert (broken.status, "new failures" in broken.output) == (1, True), broken.output
        assert (tmp_path / "reports" / "baseline.jsonl").read_bytes() == good
    assert run("np.negative", "--baseline", "reports").status == 0


@pytest.mark.long
def test_zeros_do_not_pass_for_the_smaller_fault_of_the_baseline(command, numpy_backend):
    def run(neg, *more):
        body = "backward = {'neg': lambda g, x: -g}"
        before = "def last_wrong(x):\n    y = np.array(-x)\n    y.flat[-1:] = 9e9\n    return y"
        source = numpy_backend(f"{{'neg': {neg}}}", body, before)
        selection = ("--op=neg", "--dtype=float32", "--check=parity", "-n0")
        return command("opcheck", "run", "-b", source, *selection, *more)

    assert run("last_wrong").status == 1
    for seed in (0, 1):
        options = ("--baseline", "reports", "--out", "new", "--seed", seed)
        assert run("last_wrong", *options).status == 0
        zeros = run("np.zeros_like", *options)
        assert (zeros.status, "from 1 wrong elements to" in zeros.output) == (1, True), zeros.output


@pytest.mark.parametrize("name", NAMES)
def test_report_keeps_the_baseline_too_until_the_user_accepts_another(
    here, reports, name, write_results, cli, judge
):
    good = write_results(reports / "results.jsonl", GOOD).read_bytes()
    assert [judge(here, BROKEN, name) for _ in range(3)] == [1, 1, 1]
    assert (reports / "baseline.jsonl").read_bytes() == good
    status, output = cli("diff", name, "new")
    assert (status, "To accept that run: cp " in output) == (1, True)
    assert [judge(here, results, name) for results in (GOOD, BROKEN)] == [0, 1]
    shutil.copy(reports / "results.jsonl", reports / "baseline.jsonl")
    assert [judge(here, BROKEN, name) for _ in range(2)] == [0, 0]


def test_a_fix_becomes_the_baseline_so_that_the_fault_cannot_return(
    here, reports, write_results, judge
):
    write_results(reports / "results.jsonl", BROKEN)
    assert [judge(here, results) for results in (BROKEN, GOOD, BROKEN, BROKEN)] == [0, 0, 1, 1]


def test_a_baseline_that_is_named_as_such_never_changes(here, reports, write_results, judge):
    pinned = write_results(reports / "baseline.jsonl", BROKEN)
    before = pinned.read_bytes()
    assert [judge(here, results, pinned) for results in (GOOD, BROKEN)] == [0, 0]
    assert pinned.read_bytes() == before


def test_an_error_cannot_grow_a_little_each_time(here, reports, write_results, judge):
    write_results(reports / "results.jsonl", [result("fail", error=0.01)])
    assert [judge(here, [result("fail", error=error)]) for error in (0.019, 0.036)] == [0, 1]


@pytest.mark.parametrize(
    "kill",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(b""),
        lambda path: path.unlink(),
    ],
)
def test_a_killed_run_does_not_become_the_baseline(reports, kill, write_results):
    write_results(reports / "baseline.jsonl", BROKEN)
    kill(write_results(reports / "results.jsonl", GOOD))
    assert list(read_baseline(reports).mtimes) == [reports / "baseline.jsonl"]
    write_results(reports / "results.jsonl", GOOD)
    assert list(read_baseline(reports).mtimes) == [reports / "results.jsonl"]


def test_nor_does_a_shard_that_has_a_fix(reports, write_results, write_shard):
    write_results(reports / "baseline.jsonl", [*BROKEN, result(op="exp")])
    write_shard(reports, 1, "results")
    assert list(read_baseline(reports).mtimes) == [reports / "baseline.jsonl"]


def test_an_unfinished_run_is_refused_as_a_baseline(here, write_results, judge):
    (here / "cut").write_bytes(write_results(here / "whole", BROKEN).read_bytes()[:-9])
    assert [judge(here, BROKEN, name) for name in ("cut", "whole")] == [2, 0]


def test_results_below_the_folder_stay_the_baseline_once_it_has_its_own(
    here, reports, write_results, judge
):
    write_results(reports / "stored.jsonl", GOOD)
    assert [judge(here, results) for results in (BROKEN, BROKEN, GOOD)] == [1, 1, 0]


def test_a_run_does_not_join_the_baseline_from_a_folder_within_it(
    here, reports, write_results, judge
):
    (reports / "1").mkdir()
    write_results(reports / "1" / "results.jsonl", GOOD)
    assert judge(here, BROKEN, "reports", "--out", "reports/2") == 2
    runs = (BROKEN, BROKEN, GOOD)
    assert [judge(here, each, "reports", "--out", "reports/1") for each in runs] == [1, 1, 0]


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_baseline_that_is_a_link_to_the_results_is_kept(
    here, reports, link, write_results, judge
):
    getattr(reports / "baseline.jsonl", link)(write_results(reports / "results.jsonl", GOOD))
    assert [judge(here, results) for results in (BROKEN, BROKEN, GOOD)] == [1, 1, 0]


def test_results_that_another_run_has_written_meanwhile_are_not_kept(here, reports, write_results):
    write_results(here / "later", BROKEN)
    os.utime(write_results(reports / "results.jsonl", GOOD), (0, 0))
    baseline = read_baseline(reports)
    (here / "later").replace(reports / "results.jsonl")
    with pytest.raises(UsageError, match="another opcheck"):
        baseline.keep_from(reports)
    assert not (reports / "baseline.jsonl").exists()
