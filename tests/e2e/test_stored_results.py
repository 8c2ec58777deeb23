"""The results that the repository keeps."""

from pathlib import Path

import pytest

from opcheck.backends.discovery import SHIPPED
from opcheck.reference.ops import OPS
from opcheck.report.outputs import publish
from opcheck.report.reading import read_report
from opcheck.report.summary import CLEAN

STORED = sorted((Path(__file__).parents[2] / "reports").glob("*.jsonl.xz"))


@pytest.fixture(scope="module")
def report():
    return read_report(STORED)


@pytest.fixture(scope="module")
def results(report):
    return next(column.results for column in report.columns if column.label == "torch-cuda")


def test_each_backend_for_a_gpu_has_a_clean_run_of_all_ops_and_they_render(report, tmp_path):
    assert {column.label for column in report.columns} == SHIPPED.keys() - {"torch-cpu"}
    assert report.exit_status == CLEAN
    ops = {name for name, op in OPS.items() if "bfloat16" in op.spec.dtypes}
    for column in report.columns:
        assert column.environment["device"].startswith("NVIDIA")
        assert {result.op for result in column.results} > ops
    assert sum(path.stat().st_size for path in STORED) < 2_000_000
    publish(report, tmp_path)
    assert (tmp_path / "index.html").stat().st_size < 5_000_000


@pytest.mark.parametrize(("op", "tensor"), [("conv2d", "grad.weight"), ("index_add", "output")])
def test_it_shows_atomics_varying_by_default_and_not_in_deterministic_mode(results, op, tensor):
    seen = [r.observed for r in results if r.op == op and "default" in (r.observed or {})]
    assert any(tensor in observed["default"] for observed in seen)
    assert {observed["deterministic"] for observed in seen} == {"repeats"}


@pytest.mark.parametrize(
    ("toggle", "dtype", "growth"), [("TF32", "float32", 1000), ("TRUE_FP16", "float16", 1.2)]
)
def test_it_shows_the_error_moving_as_declared(results, toggle, dtype, growth):
    own = [r for r in results if r.op == "matmul" and r.id.count("+") == 1]
    own = [result for result in own if result.id.endswith(f"+OPCHECK_{toggle}=1")]
    assert {result.status for result in own} == {"pass"}
    assert {r.dtype for r in own if "bits" in r.observed} == {dtype}
    assert min(r.observed["error_growth"] for r in own if r.dtype == dtype) > growth
