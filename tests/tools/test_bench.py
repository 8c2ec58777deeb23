"""`opcheck bench`."""

import json
from pathlib import Path

import pytest

from opcheck.backends.timing import measure_median_seconds
from opcheck.core.files.timings import Timing
from opcheck.core.result import Status
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ops import OPS
from opcheck.report.reading import read_timings
from opcheck.report.timings import build_timings_table
from opcheck.tools.bench import WORKLOADS

SAVED = Path(__file__).parents[1] / "saved"
SMALL = ("--dtype", "float32", "--size", 1)


def timings_of(run):
    header, *lines = map(json.loads, (run.folder / "reports/bench.jsonl").read_text().splitlines())
    assert header["format"] == 1
    return lines


@pytest.mark.long
def test_it_sets_backends_side_by_side_and_sparse_beside_dense(command, backend_file):
    backends = ("-b", "torch-cpu", "-b", backend_file('{"relu": torch.relu}'))
    run = command("opcheck", "bench", *backends, "--op", "relu", "--op", "sparse_*", *SMALL)
    assert run.status == 0, run.output
    rows = [line for line in run.output.splitlines() if " ms" in line]
    assert [(row.endswith("x"), "of dense" in row) for row in rows] == [
        *[(True, False)] * 2,
        (False, False),
        *[(False, True)] * 4,
    ]
    first, second, *rest = timings_of(run)
    assert first["seconds"].keys() == second["seconds"].keys() == {"forward", "both"}
    assert first["repeats"] == 16
    assert {timing["status"] for timing in rest if timing["backend"] == "acme"} == {"unsupported"}


@pytest.mark.long
@pytest.mark.parametrize("where", ["[0]", "[40:41]"])
def test_a_kernel_that_is_wrong_when_small_or_large_gets_no_time(command, backend_file, where):
    body = f"@staticmethod\ndef scale(x):\n    s = torch.ones_like(x); s{where} = 2; return s"
    source = backend_file('{"relu": lambda x: x.relu() * Acme.scale(x)}', body)
    run = command("opcheck", "bench", "-b", source, "--op", "relu", *SMALL)
    [timing] = timings_of(run)
    assert (run.status, timing["status"], "seconds" in timing) == (1, "fail", False)
    assert "not timed, since it is wrong" in run.output


def test_a_known_fault_gets_no_time_either_but_fails_nothing(command, backend_file, tmp_path):
    entry = 'name = "off"\nops = ["relu"]\nsymptoms = ["value"]\nceiling = 2.0\nreason = "It is."'
    (tmp_path / "known.toml").write_text(f"format = 1\n[[issue]]\n{entry}")
    kernels = '{"relu": {"off": lambda x: 1.5 * x.relu(), "sound": torch.relu}}'
    source = backend_file(kernels, 'known_issues = "known.toml"')
    run = command("opcheck", "bench", "-b", source, "--op", "relu", *SMALL)
    assert [(t.get("known"), "seconds" in t) for t in timings_of(run)] == [
        ("off", False),
        (None, True),
    ]
    assert (run.status, "known issue: off" in run.output) == (0, True)


def test_timing_nothing_is_no_success(command, bare_backend):
    source = bare_backend("{'add': lambda a, b: a + b}")
    run = command("opcheck", "bench", "-b", source, "--op", "relu", *SMALL)
    assert (run.status, "nothing was timed" in run.output) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--op", "erf"), "Choose from: relu"),
        (("--dtype", "int32"), "float64"),
        (("--size", 0), "from 1 to 16,384"),
        (("-b", "cupy"), "the backend cupy cannot run here"),
    ],
)
def test_bad_usage_is_refused(command, arguments, words):
    run = command("opcheck", "bench", *arguments)
    assert (run.status, words in run.output) == (2, True), run.output


def test_every_workload_is_a_case_with_something_to_repeat():
    for workload in WORKLOADS:
        [count] = workload.make_tiling(workload.make_case("bfloat16"), 2**29).counts
        assert count > 200


@pytest.mark.parametrize(
    ("op", "label", "indices", "step", "traffic"),
    [
        ("kv_cache_write", "plain cache", "slot_mapping", 160, 128 * (2048 * (2 + 2) + 8)),
        ("kv_cache_write", "float8 cache", "slot_mapping", 160, 128 * (2048 * (2 + 1) + 8)),
        ("paged_attention", "float8 cache", "block_tables", 66, 1024 * 2048 + 4 * (4096 + 64)),
    ],
)
def test_a_repeat_has_its_own_pages_and_spare_slots_do_not_count(op, label, indices, step, traffic):
    [workload] = [w for w in WORKLOADS if (w.op, w.label) == (op, label)]
    case = workload.make_case("float16")
    tiling = workload.make_tiling(case, 2**20)
    assert {name: tile.step for name, tile in tiling.tiles.items() if tile.step} == {indices: step}
    assert workload.traffic(Evaluation(OPS[op], case, 0), tiling) == traffic


def test_a_share_of_bandwidth_is_that_of_the_best_copy_in_the_dtype():
    def timing(op, backend, seconds, traffic, dtype="float16"):
        passes = {"forward": seconds, "both": 9.0}
        given = {"status": Status.PASS, "seconds": passes, "traffic": traffic}
        return Timing(op=op, dtype=dtype, backend=backend, case="", **given)

    copies = [timing("clone", "a", 1, 100), timing("clone", "b", 2, 100)]
    copies.append(timing("clone", "b", 1, 900, "float32"))
    *_, forward, both = build_timings_table([*copies, timing("silu_and_mul", "b", 2, 150)], ["b"])
    assert (forward[-1], both[-1]) == ("2000.000 ms, 75% of a copy", "9000.000 ms")


def test_the_median_leaves_out_the_first_runs():
    costs, clock = iter([9, 1, 2, 7, 3]), [0]
    seconds = measure_median_seconds(
        lambda: clock.append(clock[-1] + next(costs)), lambda: clock[-1], lambda a, b: b - a
    )
    assert seconds == 3


@pytest.mark.parametrize(("end", "words"), [(-9, "cut off at line"), (9, "cut off in its first")])
def test_timings_that_are_cut_off_are_named(tmp_path, cli, capsys, end, words):
    whole = (SAVED / "bench1.jsonl").read_text()
    (tmp_path / "bench.jsonl").write_text(whole[:end])
    kept = [timing for bench in read_timings(tmp_path) for timing in bench.timings]
    assert len(kept) == max(whole[:end].count("\n") - 1, 0)
    assert words in capsys.readouterr().err
    status, output = cli("report", SAVED / "results1.jsonl", tmp_path / "bench.jsonl")
    assert (status, words in output) == (3, True)
