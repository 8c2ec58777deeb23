"""A new failure of a shipped backend is put to its library's own float64 code."""

import os
from dataclasses import replace

import pytest

from opcheck.backends.torch.kernels import KERNELS
from opcheck.checks import CHECKS
from opcheck.checks.trial import Trial
from opcheck.core.result import Finding, Result, Status
from opcheck.reference.frontends.blocks import load_shipped_blocks
from opcheck.runner.catalogue import load_catalogue
from opcheck.runner.process import HUNG, TIMEOUT
from opcheck.runner.second_opinion import LIBRARIES, SecondOpinion

OPS = load_catalogue()
# Python imports this at start-up. It stands for a vendor kernel that one processor gets wrong.
PLANTED = """
import sys
if any("opcheck.runner" in word for word in sys.orig_argv):
    import torch
    sound = torch.tensordot
    torch.tensordot = lambda a, b, dims=2: sound(a, b, dims) * (3 if a.dtype in {dtypes} else 1)
"""


@pytest.fixture(scope="module")
def opinion():
    return SecondOpinion(LIBRARIES["torch-cpu"], TIMEOUT)


def failure_in(case, symptom="value", text="wrong", **fields):
    own = {"op": case.op, "dtype": case.dtype, "backend": "torch-cpu", "check": "parity"}
    findings = (Finding("output", symptom, text),)
    return Result(id=case.id, status=Status.FAIL, findings=findings, **own, **fields)


def usual_trial(op="neg"):
    return Trial(OPS[op], CHECKS["parity"].list_cases(OPS[op], "float32", "quick")[0], 0)


@pytest.mark.long
def test_every_op_and_block_can_be_confirmed(opinion):
    unconfirmed = {}
    for op in (OPS[name] for name in [*KERNELS, *load_shipped_blocks()]):
        dtype = next(d for d in ("bfloat16", "float16", *op.spec.dtypes) if d in op.spec.dtypes)
        for check in ("parity", "modes"):
            for case in CHECKS[check].list_cases(op, dtype, "quick")[:1]:
                result = opinion.review(failure_in(case), Trial(op, case, 0))
                unconfirmed |= {} if result.confirmed else {case.id: result.note}
    assert unconfirmed == {}


def test_second_derivatives_can_be_confirmed(opinion):
    case = CHECKS["second"].list_cases(OPS["tanh"], "bfloat16", "quick")[0]
    assert opinion.review(failure_in(case), Trial(OPS["tanh"], case, 0)).confirmed


def test_a_wrong_reference_is_not_confirmed(opinion):
    case, wrong = usual_trial().case, replace(OPS["neg"], maths=lambda input: input * -1.001)
    result = opinion.review(failure_in(case), Trial(wrong, case, 0))
    assert result.confirmed is False
    assert "differs from the reference too" in result.note


@pytest.mark.parametrize(("symptom", "text"), [("crash", HUNG), ("out-of-bounds", "it wrote")])
def test_a_failure_that_a_plain_call_cannot_speak_to_is_not_confirmed(opinion, symptom, text):
    trial = usual_trial()
    assert opinion.review(failure_in(trial.case, symptom, text), trial).confirmed is False


def test_a_known_failure_needs_no_second_opinion(opinion):
    trial = usual_trial()
    assert opinion.review(failure_in(trial.case, known="listed"), trial).confirmed is None


@pytest.fixture
def run_planted(command, tmp_path):
    def run(dtypes, *options):
        (tmp_path / "site").mkdir(exist_ok=True)
        (tmp_path / "site" / "sitecustomize.py").write_text(PLANTED.format(dtypes=dtypes))
        path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.getenv("PYTHONPATH")]))
        selection = ["--op", "tensordot", "--dtype", "float32", "--check", "parity", "--sample", 3]
        return command("opcheck", "run", "-n", 0, *selection, *options, PYTHONPATH=path)

    return run


@pytest.mark.long
def test_a_confirmed_failure_fails_the_run_unless_it_is_allowed(run_planted):
    assert run_planted("[torch.float32]").status == 1
    done = run_planted("[torch.float32]", "--allow-confirmed")
    assert done.status == 0
    assert "opcheck found faults in PyTorch" in done.output.splitlines()[-3]
    assert "tensordot in float32" in done.output.splitlines()[-3]
    assert {result.get("confirmed") for result in done.results if "findings" in result} == {True}
    assert "FAILED" in done.page


def test_an_unconfirmed_failure_is_never_allowed(run_planted):
    done = run_planted("[torch.float32, torch.float64]", "--allow-confirmed")
    assert done.status == 1
    assert "so the fault may be opcheck's: tensordot" in done.output.splitlines()[-1]


def test_a_users_backend_gets_no_second_opinion(command, signs_backend):
    source = signs_backend("{'neg': np.abs}")
    done = command("opcheck", "run", "-n", 0, "-b", source, "--op", "neg", "--allow-confirmed")
    assert done.status == 1
    assert not any("confirmed" in result for result in done.results)
