"""The check `long`: faults that begin past 2**15, 2**16, 2**17 and 2**24, on each kind of axis."""

import subprocess
import sys
from itertools import count

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck.backends.torch.function import FunctionBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.cases.stretching import LIMITS, Stretch
from opcheck.checks import CHECKS, long, rungs
from opcheck.checks.stretches import find_stretches
from opcheck.checks.trial import Trial
from opcheck.reference.ops import OPS
from opcheck.runner.ids import parse_id

LONG = {"checks": "long", "dtypes": "float32"}


def is_below_top(case):
    return max(operand.size for operand in case.operands.values()) < 2**22


def is_top(case):
    return not is_below_top(case)


def on_rows(change):
    """Return a tanh that reads the rows that `change` gives for their numbers."""

    def kernel(x):
        return x.tanh() if x.ndim != 2 else x[change(torch.arange(len(x)))].tanh()

    return kernel


def elements_through_float32(x):
    places = torch.arange(x.numel(), dtype=torch.float32).long().clamp(max=x.numel() - 1)
    return x.flatten()[places].view(x.shape).tanh()


def one_wrong_row(x):
    y = x.tanh()
    return y.index_fill(0, torch.tensor([65535]), 0) if len(x) > 65535 else y


def wrapped_upstream(x):
    y = x.tanh()
    if y.requires_grad:
        y.register_hook(lambda grad: grad[torch.arange(len(grad)) % 2**16])
    return y


def limited_launch(x):
    if x.ndim == 2 and len(x) > 65535:
        raise RuntimeError("invalid configuration argument")
    return x.tanh()


def norm_with_few_partial_sums(x, shape, weight=None, bias=None, eps=1e-5):
    """With two normalised axes, only the first 65,536 rows reach the weight's gradient."""
    if weight is None or len(shape) < 2:
        return F.layer_norm(x, shape, weight, bias, eps)
    rows = F.layer_norm(x, shape, eps=eps).reshape(-1, *shape)
    y = torch.cat([rows[: 2**16] * weight, rows[2**16 :] * weight.detach()]).view(x.shape)
    return y if bias is None else y + bias


def norm_of_first_columns(x, shape, weight=None, eps=None):
    """The mean square is that of the first 65,536 elements."""
    y = F.rms_norm(x, shape, weight, eps)
    if x.shape[-1] <= 2**16:
        return y
    return y * (x.square().mean(-1, True) / x[..., : 2**16].square().mean(-1, True)).sqrt()


def product_of_first_terms(x, weight, bias=None):
    return F.linear(x[..., : 2**17], weight[:, : 2**17], bias)


def narrow_lookup(narrow):
    return lambda x, dim, index: x.index_select(dim, narrow(index).long() % x.shape[dim])


def float_argmax(*arguments, **options):
    return torch.argmax(*arguments, **options).float().long()


def loss_of_short_labels(x, target, **options):
    labels = target if target.is_floating_point() else target.where(target < 0, target % 2**16)
    return F.cross_entropy(x, labels, **options)


def descent_of_one_grid(params, *arguments, **options):
    kept = [x.flatten()[2**16 :].clone() for x in params]
    KERNELS["sgd"](params, *arguments, **options)
    for x, rest in zip(params, kept, strict=True):
        x.copy_(torch.cat([x.flatten()[: 2**16], rest]).view(x.shape))


FAULTS = {
    "int16 row": ("tanh", on_rows(lambda i: i % 2**15), "output", "rows"),
    "uint16 row": ("tanh", on_rows(lambda i: i % 2**16), "output", "rows"),
    "stride of 65,535": ("tanh", on_rows(lambda i: i % 65535), "output", "rows"),
    "17 bits": ("tanh", on_rows(lambda i: i % 2**17), "output", "rows"),
    "path below 2**16": (
        "tanh",
        on_rows(lambda i: i % 2**15 if len(i) < 2**16 else i),
        "output",
        "rows",
    ),
    "count of 2**16": ("tanh", lambda x: x.tanh() * (2**16 not in x.shape), "output", "rows"),
    "one row": ("tanh", one_wrong_row, "output", "rows"),
    "backward": ("tanh", wrapped_upstream, "grad.input", "rows"),
    "launch": ("tanh", limited_launch, "forward", "rows"),
    "shape": ("tanh", lambda x: x[: 2**16].tanh(), "output", "rows"),
    "weight": ("layer_norm", norm_with_few_partial_sums, "grad.weight", "rows"),
    "normalised axis": ("rms_norm", norm_of_first_columns, "output", "cols"),
    "reduced axis": ("linear", product_of_first_terms, "output", "inputs"),
    "int16 index": ("index_select", narrow_lookup(torch.Tensor.short), "output", "rows"),
    "label": ("cross_entropy", loss_of_short_labels, "output", "classes"),
    "state": ("sgd", descent_of_one_grid, "params.0", "length"),
}


@pytest.mark.parametrize(("op", "kernel", "tensor", "size"), FAULTS.values(), ids=FAULTS)
def test_a_fault_past_a_limit_fails(failure_of, op, kernel, tensor, size):
    failure = failure_of(op, kernel, where=lambda c: is_below_top(c) and c.long == size, **LONG)
    first = next(result for result in failure.results if result.fails())
    assert tensor in [finding.tensor for finding in first.findings]
    assert "too" not in (first.note or "").split()


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("tanh", elements_through_float32),
        ("index_select", narrow_lookup(torch.Tensor.float)),
        ("argmax", float_argmax),
    ],
)
def test_an_index_in_float32_fails_past_2_to_the_24(op, kernel):
    backend = FunctionBackend(op, kernel, "cpu", None)
    backend.timeout = 120
    first = next(filter(is_top, CHECKS["long"].list_cases(OPS[op], "bfloat16", "standard")))
    verdict = long.run(Trial(OPS[op], first.without_gradients(), 0), backend)
    assert verdict.status == "fail"
    assert "it is right at" in verdict.note


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("layer_norm", F.layer_norm),
        ("linear", F.linear),
        ("cross_entropy", F.cross_entropy),
        ("argmax", torch.argmax),
    ],
)
def test_a_sound_kernel_passes_along_every_size(op, kernel):
    results = opcheck.check(op, kernel, where=is_below_top, **LONG)
    assert {result.status for result in results} <= {"pass", "imprecise"}
    cases = [parse_id(result.id).case for result in results]
    assert [case.id for case in cases] == [result.id.split(":", 2)[2] for result in results]
    assert {c.long for c in cases if c.params[c.long] > 2**16} == OPS[op].space.sizes.keys()


def stretches_of(words):
    case = parse_id(f"b:long:{words}").case
    return find_stretches(Trial(OPS[case.op], case, 0).evaluation, case)


@pytest.mark.parametrize(
    "words",
    [
        "layer_norm:float32:rows=2,cols=66597,long=cols",  # even repeats would give the same mean
        "mse_loss:float32:rows=66597,cols=2,long=rows",
        "conv1d:float32:batch=1,inputs=1,outputs=1,width=66597,padding=1,long=width",
        "adaptive_max_pool2d:bfloat16:batch=1,channels=1,height=66597,width=1,output_size=3x4,"
        "long=height",
        "index_put:bfloat16:length=2,picks=132160,width=8,repeats=all,long=picks",
        "embedding_bag:float32:bags=2,length=66597,rows=2,width=3,form=matrix,padding_idx=1,"
        "long=length",
        "grouped_mm:float32:total=8,groups=66597,k=8,n=8,form=depth,load=empty,long=groups",
    ],
)
def test_a_size_whose_entries_mix_is_not_stretched(words):
    assert stretches_of(words) == []


def test_a_spread_has_entries_on_both_sides_of_each_limit():
    places = set(Stretch(23, 2**24 + 1061, {}, is_spread=True).places)
    assert len(places) == 23
    assert places > {0, 2**24 + 1060, *(limit + d for limit in LIMITS for d in (-1, 0, 1))}


@pytest.mark.parametrize(("arrays", "library"), [("numpy", np), ("jax", jnp)])
def test_it_reaches_array_libraries(failure_of, arrays, library):
    options = {
        "arrays": arrays,
        "gradients": False,
        "where": "*:rows=66597,cols=3,gradients=*",
        **LONG,
    }
    assert [result.status for result in opcheck.check("neg", library.negative, **options)] == [
        "pass"
    ]
    assert failure_of("neg", lambda x: -x[library.arange(len(x)) % 2**16], **options)


def test_it_reaches_a_users_op(failure_of):
    @opcheck.op({"x": ("rows", "cols"), "scale": ("cols",)}, sizes={"rows": 5, "cols": 19})
    def scaled_row_sum(x, scale):
        return (x * scale).sum(-1)

    options = {"where": is_below_top, **LONG}
    assert opcheck.check(scaled_row_sum, lambda x, scale: x @ scale, **options)
    failure = failure_of(scaled_row_sum, lambda x, scale: x[:, :65535] @ scale[:65535], **options)
    assert {r.id.rpartition("=")[2] for r in failure.results if r.fails()} == {"cols"}


def test_long_cases_keep_to_a_contract():
    def kernel(x):
        assert x.is_contiguous()
        assert x.shape[-1] % 16 == 0
        return x.tanh()

    contract = opcheck.Contract(multiple_of={"cols": 16}, contiguous=True)
    results = opcheck.check("tanh", kernel, contract=contract, where=is_below_top, **LONG)
    assert {result.id.rpartition("=")[2] for result in results} == {"rows", "cols"}


def test_a_kernel_that_is_too_slow_for_a_long_case_does_not_pass(failure_of, monkeypatch):
    lengths, clock = [], count(step=10)
    monkeypatch.setattr(long, "perf_counter", lambda: next(clock))

    def kernel(x):
        lengths.append(len(x))
        return x.tanh()

    def is_chosen(case):
        return case.id.endswith(("rows=5,cols=19", "rows=66597,cols=3,long=rows"))

    failure = failure_of("tanh", kernel, where=is_chosen, dtypes="float32")
    assert "pass" in {result.status for result in failure.results}
    assert "not checked: cases of the check long of tanh in float32: at its pace" in str(failure)
    assert "where=lambda case: not case.long" in str(failure)
    assert max(lengths) < 2**12


def test_a_launch_that_fails_past_2_to_the_24_is_no_refusal(failure_of):
    def argmax(x, *arguments, **options):
        if x.numel() > 2**24:
            raise RuntimeError("invalid configuration argument")
        return torch.argmax(x, *arguments, **options)

    failure = failure_of("argmax", argmax, where=is_top, **LONG)
    assert "invalid configuration argument" in str(failure)


@pytest.mark.parametrize(
    ("op", "kernel", "words"),
    [
        ("neg", "-x[np.arange(len(x)) % 2**16]", "rows=66597,cols=3,gradients=off,long=rows"),
        ("argmax", "np.argmax(x, -1) % 2**16", "length=66597,rows=3,long=length"),
        ("mean", "x[:, : 2**16].mean(-1)", "length=66597,rows=1,gradients=off,long=length"),
    ],
)
def test_a_script_shows_the_fault(numpy_backend, command, tmp_path, op, kernel, words):
    source = numpy_backend(f"{{'{op}': lambda x, *args, **kwargs: {kernel}}}")
    case = f"own:long:{op}:float32:{words}"
    ran = command("opcheck", "repro", case, "-b", source, "--script", "bug.py")
    assert ran.status == 1, ran.output
    script = subprocess.run(
        [sys.executable, "bug.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "elements are wrong" in script.stdout + script.stderr


def test_a_failure_shrinks_to_the_limit(failure_of):
    failure = failure_of("tanh", on_rows(lambda i: i % 2**16), where=is_below_top, **LONG)
    assert "rows=65537,cols=1" in str(failure)


def test_a_filler_that_every_term_of_a_mean_equals_makes_no_spread():
    """A serial sum of its 66,597 terms errs far more than the short case's budget allows."""
    settings = "bags=2,length=66597,rows=2,width=3,form=matrix,padding_idx=1,long=length"
    case = parse_id(f":long:embedding_bag:float64:{settings}").case
    assert find_stretches(Trial(OPS["embedding_bag"], case, 0).evaluation, case) == []


def test_a_filler_does_not_tie_at_the_cut_of_a_ranking():
    """With zeros for fillers, k = 16 falls among them, and a kernel may keep them all."""
    words = "top_k_top_p_filter:float64:tokens=2,vocabulary=66597,long=vocabulary"
    assert [stretch.fillers for stretch in stretches_of(words)] == [{"logits": -1024}]


def test_no_long_case_makes_the_reference_hold_a_square_of_scores():
    op = OPS["varlen_attention"]
    cases = [c for c in rungs.list_cases(op, "float64", "standard") if c.long == "queries"]
    assert cases
    assert all(case.operands["k"].shape[0] < case.params["queries"] for case in cases)
