"""Nothing in the folder of `--out` is lost: neither the user's files, nor a run's results."""

import json
import lzma
import os
import shutil
from pathlib import Path

import pytest

from opcheck import UsageError
from opcheck.core.files.editable import open_atomically
from opcheck.core.files.folder import lock_folder, require_replaceable
from tests.support.deadline import DEADLINE
from tests.support.results import result

SAVED = Path(__file__).parents[1] / "saved"
REPORT = ["summary.md", "index.html", "junit.xml", "results.jsonl"]
USERS = {
    "summary.md": "## opcheck: my notes\n",
    "index.html": '<!doctype html>\n<html lang="en"><title>opcheck: a tutorial</title>',
    "junit.xml": '<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests" />',
    "results.jsonl": '{"format": 1, "loss": 0.25}\n',
    "bench.jsonl": '{"format": 1, "tokens per second": 9000}\n',
}
SELECTION = ("op=neg", "dtype=float32", "check=parity", "sample=4")
RUN = ("opcheck", "run", "-n0", *(f"--{option}" for option in SELECTION), "-b")
PYTEST = ("pytest", "--pyargs", "opcheck.suites", "--import-mode=importlib")
PYTEST += (*(f"--opcheck-{option}" for option in SELECTION), "--opcheck-backend")
BENCH = ("opcheck", "bench", "--op=relu", "--dtype=float32", "--size=1", "-b")
WAITING = """
def wait(x):
    open("began", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.05)
    return -x
"""


@pytest.fixture
def reports(here):
    (here / "reports").mkdir()
    return here / "reports"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}


def ids_in(path):
    return [json.loads(line)["id"] for line in path.read_text().splitlines()[1:]]


@pytest.mark.parametrize("name", REPORT)
def test_report_refuses_to_replace_a_file_of_the_users(here, reports, name, cli, write_results):
    (reports / name).write_text(USERS[name])
    status, output = cli("report", write_results(here / "run", [result()]))
    assert (status, f"{name} exists" in output, "another --out" in output) == (2, True, True)
    assert contents(reports) == {name: USERS[name].encode()}
    (reports / name).rename(reports / f"my-{name}")
    assert [cli("report", "run")[0] for _ in range(2)] == [0, 0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("line", "name"),
    [*((RUN, name) for name in REPORT), (PYTEST, "summary.md"), (BENCH, "bench.jsonl")],
)
def test_so_do_the_others_before_any_case(command, signs_backend, reports, line, name):
    (reports / name).write_text(USERS[name])
    run = command(*line, signs_backend("dict.fromkeys(['neg', 'relu'], lambda x: os.mkdir('ran'))"))
    assert (run.status in (2, 4), f"{name} exists" in run.output) == (True, True), run.output
    assert contents(reports) == {name: USERS[name].encode()}
    assert not (reports.parent / "ran").exists()


def test_what_the_first_release_wrote_is_replaced(command, signs_backend, reports):
    shutil.copytree(SAVED / "folder1", reports, dirs_exist_ok=True)
    before = contents(reports)
    source = signs_backend("{'neg': np.negative, 'relu': lambda x: np.maximum(x, 0)}")
    assert command(*RUN, source).status == 0
    assert "timings: " in command(*BENCH, source).output
    assert all(text != before[name] for name, text in contents(reports).items())
    require_replaceable(reports, USERS)


@pytest.mark.long
def test_one_command_writes_a_folder_at_a_time(
    command, numpy_backend, here, background, wait_until, write_results, cli
):
    source = numpy_backend("{'neg': wait}", "backward = {'neg': lambda g, x: -g}", WAITING)
    with background(here, *RUN, source) as first:
        wait_until((here / "began").exists)
        report = ("opcheck", "report", write_results(here / "other", [result()]))
        for line in ((*RUN, source), (*PYTEST, source), (*BENCH, source), report):
            second = command(*line)
            assert second.status in (2, 4), second.output
            assert "another opcheck is writing" in second.output
        assert cli(*report[1:], "--out", "elsewhere")[0] == 0
        (here / "go").touch()
        assert first.wait(DEADLINE) == 0
    assert cli("report", "reports")[0] == 0


def test_a_killed_run_does_not_block_the_next(numpy_backend, here, background, wait_until):
    source = numpy_backend("{'neg': wait}", "", WAITING)
    with background(here, *RUN, source):
        wait_until((here / "began").exists)
    with lock_folder(here / "reports"):
        require_replaceable(here / "reports", REPORT)


def test_the_stored_results_are_shown_without_losing_the_last_run(
    here, reports, write_results, cli
):
    last = write_results(reports / "results.jsonl", [result()]).read_bytes()
    stored = write_results(here / "gpu", [result(backend="gpu")]).read_bytes()
    (reports / "gpu.jsonl.xz").write_bytes(lzma.compress(stored))
    for _ in range(2):
        status, output = cli("report", "reports/gpu.jsonl.xz")
        assert (status, "reports/merged.jsonl" in output) == (0, True)
        assert (reports / "results.jsonl").read_bytes() == last
    assert ids_in(reports / "merged.jsonl") == [result(backend="gpu")["id"]]
    assert "gpu" in (reports / "summary.md").read_text("utf-8")


def test_a_run_that_is_merged_with_others_stays_as_it_is(here, reports, write_shard, cli):
    own = write_shard(reports, 1, "results").read_bytes()
    assert cli("report", "reports", write_shard(here, 2), write_shard(here, 3))[0] == 0
    assert (reports / "results.jsonl").read_bytes() == own
    assert len(ids_in(reports / "merged.jsonl")) == 3


def test_a_merged_file_of_the_users_is_not_replaced(here, reports, write_results, cli):
    write_results(reports / "results.jsonl", [result()])
    own = write_results(reports / "merged.jsonl", [result(op="abs")]).read_bytes()
    status, output = cli("report", "reports", "reports/merged.jsonl")
    assert (status, "merged.jsonl exists" in output) == (2, True)
    assert (reports / "merged.jsonl").read_bytes() == own


@pytest.mark.parametrize(
    ("shards", "named", "merged"),
    [
        ("shards", "shards", "results.jsonl"),
        ("reports", "reports", "merged.jsonl"),
        ("shards", ".", "merged.jsonl"),
    ],
)
def test_each_merge_of_shards_is_of_their_latest_results(
    here, shards, named, merged, write_shard, cli
):
    for number in (1, 2, 3):
        (here / shards / str(number)).mkdir(parents=True)
        write_shard(here / shards / str(number), number, "results")
    last = here / shards / "3" / "results.jsonl"
    shutil.copy(last, last.with_name("baseline.jsonl"))
    assert cli("report", named)[0] == 0
    last.write_text(last.read_text().replace('"pass"', '"fail"'))
    assert cli("report", named)[0] == 1
    assert len(ids_in(here / "reports" / merged)) == 3


@pytest.mark.parametrize(
    "line",
    [
        "explore -b torch-cpu --op=neg --time=1 --finds",
        "expect run --known",
        "repro torch-cpu:parity:neg:float32: --script",
    ],
)
@pytest.mark.parametrize("text", ["import numpy\n", "[project]\nname = 'mine'\n"])
def test_the_other_commands_leave_a_users_file_alone(here, line, text, write_results, cli):
    write_results(here / "run", [result("fail")])
    (here / "mine.py").write_text(text)
    status, output = cli(*line.split(), "mine.py")
    assert (status, "mine.py" in output, (here / "mine.py").read_text()) == (2, True, text)


def test_a_file_that_appears_during_the_run_is_kept_too(command, signs_backend, reports):
    run = command(*PYTEST, signs_backend("{'neg': np.negative}"), "--junitxml=reports/junit.xml")
    assert (run.status, "junit.xml exists" in run.output) == (4, True), run.output
    assert ("Traceback" in run.output, run.statuses) == (False, {"pass"})
    assert 'name="pytest"' in (reports / "junit.xml").read_text()


def test_no_device_or_pipe_is_replaced_by_a_file(here):
    os.mkfifo(here / "pipe")
    with (
        pytest.raises(UsageError, match="no regular file"),
        open_atomically(here / "pipe", "entries"),
    ):
        pass
    assert (here / "pipe").is_fifo()
