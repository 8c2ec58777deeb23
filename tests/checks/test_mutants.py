"""The benchmark of mutants: its rules, its search, and what it makes of crashes and deadlines."""

import ast
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.mutants import cuda_rules, python_rules, search
from benchmarks.mutants.__main__ import main
from benchmarks.mutants.batch import draw_batch
from benchmarks.mutants.cuda_reach import find_reached, read_file
from benchmarks.mutants.record import DIFFERS, INVALID, SAME, Edit, Mutant, read_records
from benchmarks.mutants.search.probe import Probe
from benchmarks.mutants.subject import Site
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.torch.function import FunctionBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.reference.ops import OPS

ROOT = Path(__file__).parents[2]
KERNEL = """template <int N>
KERNEL(256) add(Args a) {  // a + b
  int64 first = blockIdx.x * a.step;
  for (int i = 0; i < a.count; i += 2) total += a.x[first + i];
  while (low < high) low += 1;
  __syncthreads();
}
"""


def test_cuda_rules_edit_the_code_and_leave_comments_and_loop_steps_alone():
    edits = list(cuda_rules.list_edits("add.cu", KERNEL))
    assert {edit.rule for edit in edits} == {*cuda_rules.RULES}
    for text in (edit.apply(KERNEL) for edit in edits):
        assert text != KERNEL
        for kept in ("KERNEL(256)", "// a + b", "; i += 2)", "while (low < high) low += 1;"):
            assert kept in text


def test_python_rules_keep_the_syntax_and_the_refusals():
    text = (
        "def f(x: int, eps=1e-5):\n    if x < 0:\n        raise ValueError('é')\n"
        "    x = 'é' and wide(x)[1:].clamp(0)\n    return x[0] * 2 if x > eps else -x\n"
    )
    edits = list(python_rules.list_edits("f.py", text))
    assert {edit.rule for edit in edits} == {*cuda_rules.RULES} - {"barrier"}
    for edited in (edit.apply(text) for edit in edits):
        assert ast.dump(ast.parse(edited)) != ast.dump(ast.parse(text))
        assert "if x < 0:" in edited


def test_a_kernel_reaches_what_it_calls_and_nothing_else():
    reached = {name for d in find_reached(Source("indexing.cu", "ranks")) for name in d.names}
    assert {"ranks", "rank_in", "thread_index", "THREADS"} <= reached
    assert not {"merge_runs", "across_lanes"} & reached


def test_a_batch_is_seeded_and_even_and_shares_little_with_another():
    sizes = {"operator": 2000, "bound": 400}
    edits = [Edit(r, f, n, 0, "", "") for r in sizes for f in "ab" for n in range(sizes[r])]
    sites = [Site(edit, [("sum", "")]) for edit in edits]
    first, again, other = (
        [mutant.edit for mutant in draw_batch(sites, "cuda", seed)][:100] for seed in (1, 1, 2)
    )
    assert first == again
    assert len({*first} & {*other}) < 10
    assert [edit[:2] for edit in first].count(("bound", "a")) == 25


def test_the_search_imports_no_cases_reference_or_judge():
    for path in Path(search.__file__).parent.glob("*.py"):
        for package in ("cases", "reference", "judge", "checks", "api", "runner"):
            assert f"opcheck.{package}" not in path.read_text()


def spoil_input(x, dim):
    y = x.softmax(dim)
    return y if x.requires_grad or not x.is_contiguous() else x.copy_(y).clone()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("op", "kernel", "difference"),
    [
        ("softmax", lambda x, dim: x.softmax(dim) * 1.0001, "output 0"),
        ("softmax", lambda x, dim: x.softmax(dim).detach() + 0 * x.nan_to_num(), "gradient of"),
        ("softmax", spoil_input, "input afterwards"),
        ("softmax", lambda x, dim: x.softmax(dim + 9), "raises"),
        ("le", torch.lt, "output 0"),
        ("softmax", lambda x, dim: x.double().softmax(dim).to(x.dtype), None),
        ("relu", lambda x: x.clamp(min=0), None),  # its slope at 0 is 1
    ],
)
def test_the_search_tells_faults_from_rounding_and_conventions(op, kernel, difference):
    backends = [FunctionBackend(op, own, "cpu", None) for own in (kernel, KERNELS[op])]
    probes = (Probe(OPS[op].spec, str(seed), ["float32"], 256) for seed in range(60))
    found = (probe.tell(*(each.execute(probe.call) for each in backends)) for probe in probes)
    first = next(filter(None, found), None)
    assert first.startswith(difference) if difference else first is None


def test_a_call_proves_nothing_if_the_original_is_wrong_too():
    probe = Probe(OPS["exp"].spec, "0", ["float32"], 256)
    right, wrong = (FunctionBackend("exp", f, "cpu", None) for f in (torch.exp, torch.sin))
    assert probe.tell("crashes", right.execute(probe.call)) == "crashes"
    assert probe.tell("crashes", wrong.execute(probe.call)) is None


def plant(number, file, old, new, op, kernel=""):
    is_cuda = file.endswith(".cu")
    text = read_file(file) if is_cuda else (ROOT / "benchmarks/kernels/sound" / file).read_text()
    edit = Edit.at("operator", file, text, text.index(old), text.index(old) + len(old), new)
    return Mutant(0, "cuda" if is_cuda else "python", number, edit, op, kernel)


def finish(mutants, folder, source):
    given, out = folder / "given.jsonl", folder / "out.jsonl"
    given.write_text("".join(mutant.to_line() for mutant in mutants))
    command = ["-m", "benchmarks.mutants", "--resume", given, "--out", out, "--source", source]
    subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
    return read_records([out])


@pytest.mark.long
def test_python_mutants_are_searched_and_scored_though_they_kill_their_process(tmp_path):
    changes = ["(x * 0.501)", "(0.5 * x)", "(x * __import__('os')._exit(1))", "(x * half)"]
    wrong, same, crashing, invalid = finish(
        [
            plant(n, "basics.py", "x * 0.5", c, "gelu", "unfused gelu")
            for n, c in enumerate(changes)
        ],
        tmp_path,
        "python",
    )
    assert [m.verdict for m in (wrong, same, crashing, invalid)] == [
        DIFFERS,
        SAME,
        DIFFERS,
        INVALID,
    ]
    assert wrong.caught["quick"].startswith("parity:gelu:")
    assert crashing.caught["standard"].endswith("(crashes)")


@pytest.mark.long
def test_a_cuda_mutant_is_scored_on_the_emulator(tmp_path):
    [mutant] = finish([plant(0, "scan.cu", "__syncthreads();", "x;", "cumsum")], tmp_path, "cuda")
    assert mutant.verdict == INVALID
    (tmp_path / "out.jsonl").unlink()
    [mutant] = finish(
        [plant(0, "pooling.cu", "+= value", "= value", "avg_pool1d")], tmp_path, "cuda"
    )
    assert mutant.caught["quick"].startswith("parity:avg_pool1d:")


def test_records_merge_and_an_unfinished_mutant_counts_for_neither_side(tmp_path, capsys):
    begun = Mutant(1, "cuda", 0, Edit("bound", "a.cu", 1, 0, "<", "<="), "sum", verdict=DIFFERS)
    ended = replace(begun, caught={"quick": None, "standard": "a case", "assert_close": None})
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_text(begun.to_line() + ended.to_line())
    second.write_text(replace(begun, number=1).to_line() + ended.to_line()[:40])
    main(["--show", str(first), str(second)])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "all 1 0 0.0% 1 100.0% 0 0.0%" in lines
    assert "all, if the unfinished miss 2 0 0.0% 1 50.0% 0 0.0%" in lines
    assert lines[-1].startswith("unfinished: cuda-1-1")

    first.write_text(ended.to_line().replace('"version": 1', '"version": 9'))
    with pytest.raises(SystemExit):
        main(["--show", str(first)])
    assert "its version is 9" in capsys.readouterr().err
