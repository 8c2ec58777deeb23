"""The GPU results that the repository keeps, against today's reader, cases and known issues.

A backend may lack ops, and the catalogue may grow, without any need for fresh results.
"""

from importlib.resources import files
from pathlib import Path
from random import Random

import pytest

from opcheck.backends.torch.shipped import TorchCpu
from opcheck.checks import CHECKS, parity
from opcheck.checks.trial import Trial
from opcheck.core.known.file import load_issues
from opcheck.core.known.matching import IssueIndex, find_matches
from opcheck.report.outputs import publish
from opcheck.report.reading import read_report
from opcheck.report.summary import CLEAN
from opcheck.runner.catalogue import load_catalogue
from opcheck.runner.ids import parse_id

STORED = sorted((Path(__file__).parents[2] / "reports").glob("*.jsonl.xz"))
OPS = load_catalogue()
SEED = 201
KNOWN_ISSUES = {
    "jax": "jax/known.toml",
    "torch-compile": "torch/known_compiled.toml",
    "torch-cuda": "torch/known.toml",
}


@pytest.fixture(scope="module")
def report():
    return read_report(STORED)


@pytest.fixture(scope="module")
def columns(report):
    return {column.label: column for column in report.columns}


@pytest.fixture(scope="module")
def results(columns):
    return columns["torch-cuda"].results


def test_they_are_clean_and_render(report, columns, tmp_path):
    assert columns.keys() == {"cupy", *KNOWN_ISSUES}
    assert report.exit_status == CLEAN
    assert all(column.environment["device"].startswith("NVIDIA") for column in report.columns)
    assert sum(path.stat().st_size for path in STORED) < 2_000_000
    publish(report, tmp_path)
    assert (tmp_path / "index.html").stat().st_size < 5_000_000


def test_the_ids_of_a_whole_quick_run_still_lead_to_their_cases(columns):
    """The report offers `opcheck repro ID` for each."""
    for result in Random(0).sample(columns["cupy"].results, 100):
        named = parse_id(result.id, OPS)
        assert result.id == f"cupy:{named.check}:{named.case.id}"


@pytest.mark.parametrize("backend", KNOWN_ISSUES)
def test_todays_known_issues_still_cover_each_stored_failure(columns, backend):
    column = columns[backend]
    issues = load_issues(Path(str(files("opcheck.backends") / KNOWN_ISSUES[backend])), OPS, CHECKS)
    issues = IssueIndex(i for i in issues if i.applies_to(backend, column.environment))
    failed = [result for result in column.results if result.status in ("fail", "crash")]
    assert failed
    assert {result.id for _, result in find_matches(issues, failed)} == {r.id for r in failed}


def test_a_correctly_rounded_op_gets_its_stored_verdicts_today(columns):
    """Each element is one product, so every processor gives the bits that the GPU gave.

    Only the same data, reference and budgets then use the same share of the budget.
    """
    op = "leaky_relu"
    stored = [r for r in columns["cupy"].results if (r.op, r.check) == (op, "parity")]
    stored = [result for result in stored if result.budget_used]
    assert len(stored) > 30
    for result in stored:
        verdict = parity.run(Trial(OPS[op], parse_id(result.id, OPS).case, SEED), TorchCpu())
        assert verdict.status == result.status, result.id
        assert verdict.budget_used == pytest.approx(result.budget_used, rel=0.06), result.id


@pytest.mark.parametrize(("op", "tensor"), [("conv3d", "grad.input"), ("index_add", "output")])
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
