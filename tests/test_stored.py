"""The results that the repository keeps."""

import json
import lzma
from pathlib import Path

import pytest

from opcheck.report.summary import CLEAN, Summary
from opcheck.result import Result

STORED = Path(__file__).parents[1] / "reports" / "torch-cuda-standard.jsonl.xz"


@pytest.fixture(scope="module")
def summary():
    header, *lines = map(json.loads, lzma.decompress(STORED.read_bytes()).splitlines())
    return Summary(header, [Result.from_json(line) for line in lines], stale=[], errors=[])


def test_the_stored_gpu_run_is_complete_and_clean(summary):
    assert (summary.header["format"], summary.header["plan"]["backends"]) == (1, ["torch-cuda"])
    assert summary.exit_status == CLEAN
    assert STORED.stat().st_size < 2_000_000


@pytest.mark.parametrize(("op", "tensor"), [("conv2d", "grad.weight"), ("index_add", "output")])
def test_it_shows_atomics_varying_by_default_and_not_in_deterministic_mode(summary, op, tensor):
    seen = [r.observed for r in summary.results if r.op == op and "default" in (r.observed or {})]
    assert any(tensor in observed["default"] for observed in seen)
    assert {observed["deterministic"] for observed in seen} == {"repeats"}


@pytest.mark.parametrize(
    ("toggle", "dtype", "growth"), [("TF32", "float32", 1000), ("TRUE_FP16", "float16", 1.2)]
)
def test_it_shows_the_error_moving_as_declared(summary, toggle, dtype, growth):
    own = [r for r in summary.results if r.op == "matmul" and r.id.count("+") == 1]
    own = [result for result in own if result.id.endswith(f"+OPCHECK_{toggle}=1")]
    assert {result.status for result in own} == {"pass"}
    assert {r.dtype for r in own if "bits" in r.observed} == {dtype}
    assert min(r.observed["error_growth"] for r in own if r.dtype == dtype) > growth
