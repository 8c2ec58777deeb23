"""Shards, machines, GPUs and remote workers."""

import json
import os
import socket
import subprocess
import sys

import pytest

from opcheck import UsageError
from opcheck.core.files.header import Header, StoredPlan
from opcheck.core.options import Options
from opcheck.core.result import Result
from opcheck.core.validation import convert
from opcheck.report.overall import Report
from opcheck.report.reading import read_baseline
from opcheck.report.summary import Summary
from opcheck.runner import cards
from opcheck.runner.plan import make_plan
from opcheck.runner.shards import Shard
from tests.support.results import result

OPS = ["neg", "abs", "exp"]
STALE = """format = 1
[[issue]]
name = "{}"
ops = ["{}"]
dtypes = ["float32", "float16"]
symptoms = ["value"]
ceiling = 9
reason = "x"
"""


def stored(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


@pytest.mark.long
def test_four_shards_give_the_ids_and_statuses_of_one_run(command, signs_backend, tmp_path):
    ops = "{'neg': np.abs, 'abs': np.abs, 'tanh': np.tanh, 'exp': lambda x: 1 // 0}"
    (tmp_path / "opcheck-known.toml").write_text(
        STALE.format("real", "neg") + STALE.format("gone", "abs").partition("\n")[2]
    )
    selection = ["-b", signs_backend(ops, "toggles = [opcheck.Toggle('FAST')]"), "-n", 0]
    selection += [f"--op={op}" for op in (*OPS, "tanh", "sin", "block_graphs_tanh")]
    selection += ["--dtype=float32", "--dtype=float16"]
    whole = command("opcheck", "run", *selection)
    for number in range(1, 5):
        part = command("opcheck", "run", *selection, f"--shard={number}/4", f"--out=s/{number}")
        assert "no longer occurs" not in part.output
        assert 0 < len(stored(tmp_path / "s" / str(number))) - 1 < len(whole.results)
    merged = command("opcheck", "report", "s", "--out", "merged")
    header, *results = stored(tmp_path / "merged")

    def outcomes(lines):
        return sorted((r["id"], r["status"], r.get("known")) for r in lines)

    assert outcomes(results) == outcomes(whole.results)
    assert whole.statuses >= {"pass", "fail", "unsupported"}
    assert (
        convert(header["plan"], StoredPlan).count_results()
        == convert(whole.lines[0]["plan"], StoredPlan).count_results()
    )
    assert (merged.status, merged.output.splitlines()[-1]) == (1, whole.output.splitlines()[-1])
    assert ("gone no longer" in merged.output, "real no longer" in merged.output) == (True, False)


@pytest.mark.long
def test_shards_with_nothing_in_them_pass_but_not_together(command, signs_backend):
    selection = ("-b", signs_backend("{}"), "--op=ne[g]", "--dtype=float32", "--check=parity")
    for number in (1, 2):
        part = command("opcheck", "run", *selection, f"--shard={number}/2", f"--out=s/{number}")
        assert (part.status, "checked nothing" in part.output) == (0, True), part.output
    merged = command("opcheck", "report", "s")
    assert (merged.status, "nothing was checked on own" in merged.output) == (1, True)


@pytest.mark.parametrize(
    ("note", "ops", "dtypes", "status"),
    [
        ("the backend does not list this op", ["neg"], [], 1),
        ("the backend does not list this op", [], [], 0),
        ("no float32", ["neg"], ["float32"], 1),
        ("no float32", ["neg"], [], 0),
    ],
)
def test_a_shard_fails_on_a_named_op_that_no_other_can_check(
    here, note, ops, dtypes, status, write_shard
):
    named = {"named": {"ops": ops, "dtypes": dtypes, "checks": []}}
    header = json.loads(write_shard(here, 1, plan=named).read_text().splitlines()[0])
    declined = Result.from_json(result("unsupported", note=note))
    del header["format"]
    assert Report([Summary(convert(header, Header), [declined])]).exit_status == status


def test_the_split_is_even_and_never_changes():
    items = make_plan(Options()).items
    sizes = [sum(Shard(number, 4).holds(*item) for item in items) for number in range(1, 5)]
    assert (sum(sizes), min(sizes) > len(items) / 5) == (len(items), True)
    assert [n for n in range(1, 1001) if Shard(n, 1000).holds("neg", "float32")] == [673]


@pytest.mark.parametrize("text", ["0/4", "5/4", "1/0", "1", "a/b", "1/1001", "-1/4", ""])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(UsageError, match="I counts from 1"):
        Shard.parse(text)


def test_a_missing_shard_is_named_and_can_be_added_later(here, cli, write_shard):
    status, output = cli("report", write_shard(here, 1), write_shard(here, 3))
    assert (status, "no results of shard 2/3" in output) == (3, True)
    assert "its shard is missing" in (here / "reports" / "index.html").read_text("utf-8")
    assert cli("report", "reports")[0] == 3
    assert cli("report", "reports", write_shard(here, 2))[0] == 0
    assert len(stored(here / "reports")) == 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"plan": {"seed": 1}}, "seed"),
        ({"plan": {"level": "full"}}, "level"),
        ({"count": 4}, "number of shards"),
        ({"environment": {"backends": {"acme": {"lib": "2.0"}}}}, "lib of acme"),
    ],
)
def test_a_foreign_shard_is_named_with_what_differs(here, change, words, write_shard, cli):
    files = [write_shard(here, 3, "odd", **change), write_shard(here, 1), write_shard(here, 2)]
    for more in ([], [write_shard(here, 3)]):
        status, output = cli("report", *files, *more)
        assert (status, "odd.jsonl is foreign" in output, f"in its {words}" in output) == (
            3,
            True,
            True,
        )


def test_a_copy_of_a_shard_counts_once_and_a_second_try_is_refused(here, write_shard, cli):
    files = [write_shard(here, number) for number in (1, 2, 3)]
    assert cli("report", *files, write_shard(here, 2, "copy"))[0] == 0
    status, output = cli("report", *files, write_shard(here, 2, "retry", started="later"))
    assert (status, "retry.jsonl came before" in output) == (3, True)


def test_shards_may_run_on_different_devices_and_be_joined_with_cat(here, write_shard, cli):
    files = [write_shard(here, number, device=f"card {number % 2}") for number in (1, 2, 3)]
    (here / "all").write_text("".join(file.read_text() for file in files))
    status, output = cli("report", "all")
    assert (status, "acme: device card 0 | card 1" in output) == (0, True)


def test_machines_stand_side_by_side_and_stay_so(here, write_shard, write_results, cli):
    files = [
        write_shard(here, n, f"{card}{n}", device=card)
        for card in ("A100", "H100")
        for n in (1, 2, 3)
    ]
    files.append(write_results(here / "other", [result("fail", backend="jax")]))
    status, output = cli("report", *files)
    assert status == 1
    assert all(
        text in output for text in ("acme (A100): 3 pass", "acme (H100): 3 pass", "jax: 1 fail")
    )
    assert cli("report", "reports") == (1, output)


def test_a_shard_loses_no_coverage_that_lies_in_the_others(here, write_results, write_shard):
    baseline = read_baseline(write_results(here / "old", [result(op=op) for op in (*OPS, "sin")]))
    header, line = map(json.loads, write_shard(here, 1).read_text().splitlines())
    del header["format"]
    report = Report([Summary(convert(header, Header), [Result.from_json(line)])], baseline)
    assert [change.result.op for change in report.changes] == ["sin"]


@pytest.mark.parametrize(
    ("visible", "count", "wanted"),
    [
        (None, 3, ["0,1,2", "1,2,0", "2,0,1", "0,1,2"]),
        ("GPU-a, 5", 2, ["GPU-a,5", "5,GPU-a"]),
        ("3,1,9", 2, ["3,1", "1,3"]),
        ("0,-1,1", None, ["0,-1,1"] * 2),
        ("", 0, ["", ""]),
        (None, 1, [None, None]),
        (None, None, [None, None]),
    ],
)
def test_each_worker_gets_a_card_and_keeps_the_others(monkeypatch, visible, count, wanted):
    monkeypatch.setattr(cards, "_count_cards", lambda: count)
    for worker, order in enumerate(wanted):
        monkeypatch.setattr(
            os, "environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
        )
        cards.select_card(worker)
        assert os.environ.get("CUDA_VISIBLE_DEVICES") == order


@pytest.mark.skipif(
    bool(cards.read_compute_capabilities()), reason="the driver would not know these GPUs"
)
def test_the_workers_backends_see_their_own_card_and_the_header_says_so(command, signs_backend):
    body = "def environment(self): return {'device': os.environ['CUDA_VISIBLE_DEVICES']}"
    backend = signs_backend("{'neg': np.negative}", body)
    run = command(
        "opcheck",
        "run",
        "-b",
        backend,
        "--op=neg",
        "--check=parity",
        "-n",
        2,
        CUDA_VISIBLE_DEVICES="4,7",
    )
    assert (run.status, run.lines[0]["environment"]["backends"]) == (
        0,
        {"own": {"device": "4,7 | 7,4"}},
    )


@pytest.mark.long
def test_remote_workers_give_the_results_of_local_ones(command, signs_backend, tmp_path):
    body = "def environment(self): return {'device': os.environ.get('MACHINE', 'here')}"
    backend = signs_backend("{'neg': np.negative, 'abs': np.negative}", body)
    options = ["--pyargs", "opcheck.suites", f"--opcheck-backend={backend}", "--opcheck-op=neg"]
    options += ["--opcheck-op=abs", "--opcheck-dtype=float32", "--opcheck-dtype=float16"]
    local = sorted((r["id"], r["status"]) for r in command("pytest", *options).results)
    servers = []
    try:
        for name in ("one", "two"):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            (tmp_path / name).mkdir()
            server = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
            inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
            servers.append(
                subprocess.Popen(
                    server,
                    cwd=tmp_path / name,
                    env=inherited | {"MACHINE": name},
                    stdout=subprocess.PIPE,
                )
            )
            servers[-1].stdout.readline()
            options += [f"--tx=socket={address}//chdir={tmp_path / name}"]
        remote = command("pytest", *options, "--dist=worksteal")
    finally:
        for server in servers:
            server.kill()
            server.communicate()
    assert remote.status == 1, remote.output
    assert sorted((r["id"], r["status"]) for r in remote.results) == local
    assert remote.lines[0]["environment"]["backends"] == {"own": {"device": "one | two"}}
    assert [path for name in ("one", "two") for path in (tmp_path / name).glob("*pytest")] == []


@pytest.mark.parametrize("level", ["quick", "standard"])
def test_workers_count_the_plan_as_one_process_does(command, signs_backend, level):
    def run(workers):
        options = [f"--level={level}", "--sample=20", *(f"--op={op}" for op in OPS)]
        options += [f"--check={check}" for check in ("parity", "determinism", "toggles")]
        done = command("opcheck", "run", "-b", backend, *options, "--dtype=float32", "-n", workers)
        ids = sorted(result["id"] for result in done.results)
        return done.lines[0]["plan"], ids, done.status

    backend = signs_backend("{'neg': np.negative, 'abs': np.abs}", "toggles=[opcheck.Toggle('X')]")
    assert run(2) == run(0)
