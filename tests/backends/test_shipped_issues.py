"""No shipped known issue excuses more than its fault. Planted answers stand in for the kernels."""

import os
import sys
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from random import Random

import msgspec
import numpy as np
import pytest

from opcheck import Precision
from opcheck.checks import CHECKS
from opcheck.checks.trial import Trial
from opcheck.core.known.file import load_issues
from opcheck.core.known.matching import IssueIndex, apply_known_issues
from opcheck.core.result import GRADIENT, SECOND_GRADIENT, TANGENT, Finding, Result, Status
from opcheck.judge import masks
from opcheck.runner.catalogue import load_catalogue
from opcheck.runner.ids import parse_id

OPS = load_catalogue()
FILES = {
    file: load_issues(Path(str(files("opcheck.backends") / file)), OPS, CHECKS)
    for file in ("torch/known.toml", "torch/known_compiled.toml", "jax/known.toml")
}
BACKENDS = {
    "torch/known.toml": {
        "torch-cpu": "cpu (AVX512, oneDNN up to AVX2)",
        "torch-cuda": "NVIDIA H100",
    },
    "torch/known_compiled.toml": {"cpu": "cpu (AVX512)", "gpu": "NVIDIA H100"},
    "jax/known.toml": {"cpu": "cpu", "gpu": "NVIDIA H100"},
}
# The faults whose own answers can be no better than zeros.
GARBAGE_ERROR = {
    "torch/known.toml": """
        adaptive-avg-pool3d-16-bit-sums-overflow adaptive-max-pool-16-bit-indices
        adaptive-max-pool-16-bit-indices-gradient adaptive-pool-cuda-past-31-bits
        attention-cudnn-finite-mask-few-queries attention-cudnn-masked-row-few-queries
        attention-cudnn-misaligned attention-cudnn-past-31-bits attention-cudnn-stale-strides
        avg-pool-cuda-channels-last batch-norm-ambiguous-layout
        batch-norm-cuda-bias-only-one-channel batch-norm-cuda-strided-statistics
        batch-norm-strided-parameters cross-entropy-cuda-16-bit-sums-stall ctc-cudnn-empty-target
        ctc-cudnn-strided-input ctc-strided-targets embedding-bag-frequency-doubled
        embedding-bag-frequency-underflow
        baddbmm-zero-alpha grid-sample-16-bit-coordinates-miss grid-sample-16-bit-far-outside
        interpolate-antialias-one-column logcumsumexp-16-bit-gradient-cancels
        grid-sample-cuda-16-bit-coordinates-miss logcumsumexp-cuda-16-bit-sums-stall
        vector-norm-cuda-float16-gradient
        embedding-bag-mean-overflow embedding-cuda-strided-renorm embedding-second-frequency
        fused-optimizer-strides fused-sgd-16-bit group-norm-channels-last
        instance-norm-ambiguous-layout norm-cuda-past-32-bits norm-second-float16-overflow
        onednn-narrow-image onednn-shallow-volume-in-blocks onednn-shallow-volume-under-amp
        onednn-strided-1x1-weight-gradient onednn-transposed-cropped-taps rnn-cudnn-float16-width
        sparse-add-cuda-strided gelu-strided-out pool-strided-out
        logcumsumexp-tangent-underflows matmul-vector-out pool-cuda-strided-out
        pool-out-in-another-layout pool-cuda-out-in-another-layout int-mm-saturates
        int-mm-saturates-held-to-avx2
        linear-cross-entropy-ignored-nan scatter-cpu-expanded-index scatter-cuda-repeats-tangent
        scatter-reduce-cuda-16-bit-counts scatter-repeats-gradient sort-cuda-negative-nan
        varlen-flash-window adaptive-avg-pool-cuda-unit-stride adaptive-pool-cuda-long-output
        attention-causal-scale-not-positive attention-cuda-scale-not-positive
        attention-cudnn-float32-mask batch-norm-cuda-mixed-statistics
        cross-entropy-cuda-image-overflow cross-entropy-cuda-lone-ignored embedding-cuda-odd-norm
        grid-sample-16-bit-offsets scatter-reduce-mean-overflow avg-pool-cuda-float16-divisor
        group-norm-cuda-float16-eps rnn-cudnn-many-samples
    """,
    "torch/known_compiled.toml": """
        embedding-bag-frequency-doubled l1-loss-weight-doubled max-pool3d-transposed
        embedding-bag-frequency-underflow remainder-large-quotient-throughout
        grid-sample-16-bit-coordinates-miss grid-sample-16-bit-far-outside
        grid-sample-16-bit-coordinates-miss-volume interpolate-antialias-one-column
    """,
    "jax/known.toml": """
        division-gradient-range-in-sums power-zero-gradient-throughout softsign-float16-gradient
        product-sum-past-32768-rows norm-zero-gradient
    """,
}
# The faults that show in their op's usual case, although no precision or ceiling bounds them.
IN_THE_USUAL_CASE = {"attention-float16-cpu", "division-float16-gradient", "fused-sgd-16-bit"}
# No level has a case of these faults. `opcheck explore` found them.
EXPLORED = {
    "hypot-second-derivative-overflow": "hypot:float32:rows=5,cols=19,values=wide,gradients=second",
    "norm-second-float16-overflow": "layer_norm:float16:rows=5,cols=8,values=flat,gradients=second",
    "rnn-cudnn-float16-width": "gru:float16:steps=3,batch=3,features=5,hidden=40",
    "strided-upstream-with-gradient": "adaptive_avg_pool3d:float32:"
    "batch=2,channels=3,depth=3,height=5,width=7,upstream@stepped,gradients=second",
}
PLANTED = {"zeros": np.zeros_like, "negated": np.negative, "NaN": lambda x: x * np.nan}
CASES_OF_AN_ENTRY, MOST_ELEMENTS = 4, 2**15
ZEROS_FROM_INDEX_ADD = """\
import torch

def index_add(input, dim, index, source, *, alpha=1, real=torch.index_add):
    output = real(input, dim, index, source, alpha=alpha)
    return output - output.detach() if output.dtype == torch.bfloat16 else output

torch.index_add = index_add
"""


def entries(condition=lambda issue: True):
    return [
        pytest.param(file, issue, id=f"{file}:{issue.name}")
        for file, issues in FILES.items()
        for issue in issues
        if condition(issue)
    ]


def beside(file, issue):
    """For each device that the entry applies to, all the entries that apply there."""
    for backend, device in BACKENDS[file].items():
        own = [
            other
            for other in FILES[file]
            if msgspec.structs.replace(other, versions={}).applies_to(backend, {"device": device})
        ]
        if issue in own:
            yield IssueIndex(own)


def result_of(issue, check, case, *findings):
    return Result(
        id=f"shipped:{check}:{case.id}",
        op=case.op,
        backend="shipped",
        dtype=case.dtype,
        check=check,
        kernel=None if issue.kernels == ("*",) else issue.kernels[0],
        status=Status.FAIL,
        findings=findings,
    )


@cache
def cases_of(check, op, dtype, level):
    return CHECKS[check].list_cases(OPS[op], dtype, level)


def list_items(issue):
    return [(op, t) for op in OPS for t in OPS[op].spec.dtypes if issue.matches_op(op, t)]


def list_settings(issue):
    """The toggles that the entry's globs name, since only a backend adds those to a case."""
    words = [glob.replace("*", ",").split(",") for glob in issue.cases]
    return {tuple(tuple(w[1:].split("=")) for w in own if w.startswith("+")) for own in words}


def covered_cases(issue):
    """A seeded sample of the cases that the entry covers, from the lowest level that has any."""
    check, items = (issue.checks or ["parity"])[0], list_items(issue)
    if issue.name in EXPLORED:
        case = parse_id(f":{check}:{EXPLORED[issue.name]}").case
        assert issue.matches_case(result_of(issue, check, case))
        return check, [case]
    Random(issue.name).shuffle(items)
    found = []
    for level in ("quick", "standard", "full")[issue.level != "quick" :]:
        for op, dtype in items:
            own = [
                case
                for plain in cases_of(check, op, dtype, level)
                for case in (replace(plain, setting=setting) for setting in list_settings(issue))
                if issue.matches_case(result_of(issue, check, case))
            ]
            own.sort(key=lambda case: sum(operand.size for operand in case.operands.values()))
            small = [c for c in own if max(o.size for o in c.operands.values()) <= MOST_ELEMENTS]
            if own := small or own[:1]:  # the largest has the longest sums
                found += [own[-1], Random(issue.name).choice(own)]
            if len(found) >= CASES_OF_AN_ENTRY:
                return check, found
        if found:
            break
    return check, found


def tensors_of(trial):
    reference = trial.evaluation
    names = [*reference.outputs, *(n for n, b in reference.inputs.items() if b.is_state)]
    learning = reference.case.grad_operands if reference.call.upstream else []
    names += [GRADIENT + name for name in learning]
    if reference.case.gradients == "second":
        upstream = [f"upstream.{name}" for name in reference.outputs]
        names += [SECOND_GRADIENT + name for name in (*learning, *upstream)]
    if reference.case.mode == "jvp":
        names += [TANGENT + name for name in reference.outputs]
    return names


def plant(issue, check, case):
    """Yield the failure of each planted answer, in each tensor that the entry names."""
    trial = Trial(OPS[case.op], case, 0)
    names = tensors_of(trial)
    named = list(filter(issue.globs["tensors"].match, names))
    for name in (named or names)[:3]:
        for kind, change in PLANTED.items():
            answer = {name: np.asarray(change(trial.evaluation.exact(name)))}
            verdict = trial.judge.verdict(answer, Precision())
            if verdict.status is Status.FAIL:
                yield kind, result_of(issue, check, case, *verdict.findings)


@pytest.mark.long
@pytest.mark.parametrize(("file", "issue"), entries())
def test_zeros_the_answer_negated_and_nan_still_fail_where_an_entry_applies(file, issue):
    check, cases = covered_cases(issue)
    assert cases
    planted = [pair for case in cases for pair in plant(issue, check, case)]
    if not planted:  # its cases are empty, so it must have no say on values
        assert not {"value", "nonfinite"} & set(issue.symptoms)
    for issues in beside(file, issue):
        others = [other for other in issues if not other.garbage]
        for kind, result in planted:
            excuse = apply_known_issues(result, others).known
            assert not excuse or is_a_stray(kind, result), (kind, excuse, result.message)
    if issue.except_zeros:
        zeros = [r for kind, r in planted if kind == "zeros" and r.findings[0].only_zeros]
        assert zeros
        assert not any(apply_known_issues(result, [issue]).known for result in zeros)
    if issue.garbage and issue.messages != ("*",):  # its garbage is of one kind
        assert not any(apply_known_issues(r, [issue]).known for kind, r in planted if kind != "NaN")


def is_a_stray(kind, result):
    """Where NaN is wrong in very few elements, it cannot be told from their overflow."""
    return kind == "NaN" and result.findings[0].picture.count_wrong()[0] <= 4


@pytest.mark.parametrize("file", FILES)
def test_only_the_listed_faults_give_garbage(file):
    assert {issue.name for issue in FILES[file] if issue.garbage} == set(
        GARBAGE_ERROR[file].split()
    )


@pytest.mark.parametrize(
    ("file", "issue"), entries(lambda issue: issue.garbage or issue.symptoms != ("value",))
)
def test_an_entry_with_no_bound_on_the_error_is_held_to_its_cases(file, issue):
    """So the same finding fails in the op's usual case, and in most of the others."""
    if issue.name in IN_THE_USUAL_CASE:
        assert issue.messages != ("*",) or issue.kernels != ("*",)
        assert set(issue.dtypes) <= {"float16", "bfloat16"}
        return
    for op, dtype in list_items(issue)[:6]:
        cases = cases_of("parity", op, dtype, "standard")
        named = [case for case in cases if issue.matches_case(result_of(issue, "parity", case))]
        assert cases[0] not in named
        assert len(named) <= len(cases) * 0.6


@pytest.mark.parametrize(("file", "issue"), entries(lambda issue: issue.garbage))
def test_zeros_fail_in_the_cases_that_an_entry_for_garbage_does_not_name(file, issue):
    op, dtype = list_items(issue)[0]
    spared = (
        case
        for case in cases_of("parity", op, dtype, "standard")
        if not issue.matches_case(result_of(issue, "parity", case))
    )
    planted = next(filter(None, (list(plant(issue, "parity", case)) for case in spared)))
    for issues in beside(file, issue):
        assert not any(apply_known_issues(result, issues).known for _, result in planted)


@pytest.mark.parametrize(("file", "issue"), entries(lambda issue: "random" in issue.checks))
def test_an_entry_for_a_flawed_mask_does_not_excuse_an_output_of_zeros(file, issue):
    check, [case, *_] = covered_cases(issue)
    halves = np.tile(np.random.default_rng(0).random((3, 1, 2048)) < 0.5, (1, 2, 1))

    def excuse(kept):
        [text] = masks.find_faults(kept, np.ones((), bool), 0.5)
        result = result_of(issue, check, case, Finding("output", "randomness", text))
        return apply_known_issues(result, [issue]).known

    assert (excuse(halves), excuse(np.zeros_like(halves))) == (issue.name, None)


@pytest.mark.long
@pytest.mark.parametrize("is_patched", [False, True])
def test_pytorchs_index_add_is_known_as_it_is_and_fails_once_it_returns_zeros(
    command, tmp_path, is_patched
):
    """The patch is made as each process starts, so that the backend is the shipped one."""
    (tmp_path / "sitecustomize.py").write_text(ZEROS_FROM_INDEX_ADD * is_patched)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    selection = ["--op=index_add", "--dtype=bfloat16", "--check=parity", "-n", 0]
    run = command("opcheck", "run", "-b", "torch-cpu", *selection, PYTHONPATH=path)
    excused = [result for result in run.results if result.get("known") == "index-add-16-bit-sums"]
    assert (run.status, bool(excused)) == (is_patched, not is_patched)
    assert ("no nearer to the exact one than zeros" in run.output) == is_patched


def test_the_answer_negated_fails_where_even_the_declared_budget_lets_zeros_pass():
    [issue] = [i for i in FILES["torch/known.toml"] if i.name == "layer-norm-16-bit-sums"]
    case = parse_id(":parity:layer_norm:bfloat16:rows=4097,cols=3,values=positive").case
    negated = [result for kind, result in plant(issue, "parity", case) if kind == "negated"]
    assert [apply_known_issues(result, [issue]).known for result in negated] == [None, None]


def test_a_gradient_that_mostly_cancels_is_not_measured_against_float64s_residues():
    case = parse_id(
        ":parity:grid_sample:float16:batch=2,channels=3,height=5,width=7,points=6,mode=bicubic,"
        "padding_mode=border,grid=far,grid@offset,input@expanded,upstream@padded"
    ).case
    trial = Trial(OPS[case.op], case, 301)
    exact = trial.evaluation.exact("grad.grid")
    assert np.median(np.abs(exact[exact != 0])) < 1e-12
    [finding] = trial.judge.verdict({"grad.grid": exact + 0.5}, Precision()).findings
    assert 0.05 < finding.error < 1
