"""Wrong kernels, each of which must be given its own cause and no other."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from benchmarks.kernels.faults import faults_in
from opcheck.causes import Kind, group_by_cause
from tests.support.tensors import normal

QUICK = {"level": "quick", "checks": "parity"}


def softmax(x):
    return x.softmax(-1)


def without_the_maximum(x):
    e = x.exp()
    return e / e.sum(-1, keepdim=True)


def with_a_zero_column(x):
    return F.pad(x.softmax(-1)[..., :-1], (0, 1))


def with_an_epsilon(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / (e.sum(-1, keepdim=True) + 1e-3)


def as_if_contiguous(x):
    return x.as_strided(x.shape, (x.shape[1], 1)).softmax(-1) if x.stride(0) else x.softmax(-1)


def sum_of_whole_tiles(x):
    return x[..., : x.shape[-1] // 64 * 64].sum(-1)


def is_own_call_or_larger(case):
    return (
        case.changed in ((), ("scale",)) and case.params["scale"] != "smaller" and not case.layouts
    )


def find_groups(failure):
    return group_by_cause([result for result in failure.results if result.fails()], failure.results)


SOFTMAXES = {
    "no maximum": (without_the_maximum, Kind.OVERFLOW, "overflows"),
    "wrong axis": (lambda x: x.softmax(0), Kind.OPTION, "along another axis"),
    "zero column": (with_a_zero_column, Kind.SIZE, "only at the last index"),
    "epsilon": (with_an_epsilon, Kind.FORMULA, "each row of output is off by a factor of its own"),
    "factor": (lambda x: x.softmax(-1) * 1.001, Kind.FACTOR, "a constant factor of 1.001"),
    "offset": (lambda x: x.softmax(-1) + 1e-6, Kind.FACTOR, "a constant offset of +1e-06"),
    "strides": (as_if_contiguous, Kind.STRIDES, "the strides of x are ignored"),
}


@pytest.mark.parametrize(("kernel", "kind", "words"), SOFTMAXES.values(), ids=SOFTMAXES)
def test_a_wrong_softmax_leads_with_its_one_cause(compare_failure, kernel, kind, words):
    failure = compare_failure(kernel, softmax, normal(8, 100, requires_grad=False), **QUICK)
    assert [group.cause.kind for group in find_groups(failure)] == [kind]
    assert words in str(failure).splitlines()[0]
    assert "precision=" not in str(failure)
    assert len(str(failure).splitlines()) <= 32


@pytest.mark.parametrize("name", ["no maximum", "epsilon"])
def test_a_large_call_gets_the_same_cause(compare_failure, monkeypatch, name):
    monkeypatch.setattr("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", 0)
    monkeypatch.setattr("opcheck.api.torch.sized_runs._SHRINK_SECONDS", 0)
    kernel, kind, _ = SOFTMAXES[name]
    x = normal(8, 100, requires_grad=False)
    failure = compare_failure(
        kernel, softmax, x, where=is_own_call_or_larger, gradients=False, **QUICK
    )
    assert find_groups(failure)[0].cause.kind is kind
    assert "precision=" not in str(failure)


def test_a_true_float16_softmax_is_offered_its_precision(compare_failure):
    def halved(x):
        return x.half().softmax(-1).float()

    failure = compare_failure(halved, softmax, normal(8, 100, requires_grad=False), **QUICK)
    assert "it behaves like a float16 accumulator" in str(failure).splitlines()[0]
    assert "declare precision=opcheck.Precision(accumulator='float16')" in str(failure)


def rms_norm(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


OTHERS = {
    "follows another formula": (partial(F.gelu, approximate="tanh"), F.gelu, [(8, 96)]),
    "axes 0 and 1 of b swapped": (lambda a, b: a @ b.T, lambda a, b: a @ b, [(9, 8), (8, 8)]),
    "it ignores the values of w": (lambda x, w: rms_norm(x, 1), rms_norm, [(8, 96), (96,)]),
    "it gives 0 where all values": (lambda x: x.amax(-1).relu(), lambda x: x.amax(-1), [(8, 96)]),
    "a subtraction cancels": (
        lambda x: x.square().mean(-1) - x.mean(-1).square(),
        lambda x: x.var(-1, correction=0),
        [(8, 96)],
    ),
}


@pytest.mark.parametrize("words", OTHERS)
def test_a_common_mistake_is_named(compare_failure, words):
    kernel, reference, shapes = OTHERS[words]
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    message = str(compare_failure(kernel, reference, *inputs, gradients=False, **QUICK))
    assert words in message.partition("FAIL")[0]
    assert "precision=" not in message


def test_a_sum_that_skips_its_last_tile_at_one_shape(compare_failure):
    x = normal(4, 4097, requires_grad=False)
    failure = compare_failure(sum_of_whole_tiles, lambda x: x.sum(-1), x, **QUICK)
    assert "it reads only the first 4,096 of 4,097 along axis 1 of x" in str(failure)
    assert "precision=" not in str(failure)


def test_a_sum_that_skips_its_last_tile_names_the_tile(compare_failure):
    call = sum_of_whole_tiles, lambda x: x.sum(-1), normal(4, 200, requires_grad=False)
    group = find_groups(compare_failure(*call, sizes={"cols": 200}, **QUICK))[0]
    assert group.cause.kind is Kind.SIZE
    assert group.shared == "every failing case has cols % 64 != 0, and every such case fails"


def test_a_block_that_is_padded_with_zeros(compare_failure):
    def padded(x):
        cols = x.shape[-1]
        return F.pad(x, (0, 2 ** (cols - 1).bit_length() - cols)).softmax(-1)[..., :cols]

    options = {"sizes": {"cols": 1024}, "gradients": False, "checks": "parity"}
    x = normal(4, 1024, dtype=torch.bfloat16)
    group = find_groups(compare_failure(padded, softmax, x, **options))[0]
    assert group.shared.startswith("every failing case has cols != 2^k")
    assert group.headline == "it mishandles the padding of cols"


def test_an_error_in_the_search_for_a_cause_loses_no_failure(failure_of, monkeypatch):
    monkeypatch.setattr("opcheck.checks.reruns.WrongElements", None)
    failure = failure_of("neg", torch.abs, dtypes="float32", where="*:rows=5,cols=19", **QUICK)
    assert "output: got " in str(failure)


def test_an_ignored_option_is_named_with_the_value_that_is_used(failure_of):
    def leaky_relu(input, negative_slope=0.01):
        return F.leaky_relu(input)

    message = str(failure_of("leaky_relu", leaky_relu, dtypes="float32", **QUICK))
    assert message.startswith("leaky_relu: it ignores negative_slope=")
    assert "its answer is the reference's for negative_slope=0.01." in message
    assert "PyTorch's own kernel passes this case" in message


@pytest.mark.parametrize(
    ("name", "where", "kind"),
    [
        ("int4_mm_swaps_nibbles", "*", Kind.FORMULA),
        ("quantize_scaled_swaps_nibbles", "*format=int4*", Kind.FORMULA),
        ("scaled_mm_adds_pairs_of_int8_products_in_16_bits", "*operands=int8*", Kind.OVERFLOW),
    ],
)
def test_a_low_bit_fault_is_not_taken_for_an_accumulator(failure_of, name, where, kind):
    fault = faults_in("batch3")[name]
    failure = failure_of(fault.op, fault.kernel(True), dtypes="bfloat16", where=where, **QUICK)
    assert find_groups(failure)[0].cause.kind is kind
    assert "behaves like" not in str(failure)


def test_two_faults_of_one_kernel_get_a_cause_each(compare_failure):
    def kernel(x):
        return without_the_maximum(x.as_strided(x.shape, (x.shape[1], 1)) if x.stride(0) else x)

    failure = compare_failure(kernel, softmax, normal(8, 100, requires_grad=False), **QUICK)
    assert {group.cause.kind for group in find_groups(failure)} == {Kind.OVERFLOW, Kind.STRIDES}


def test_the_true_relative_error_stands_beside_the_one_that_a_ceiling_bounds(compare_failure):
    x = torch.ones(4, 8).index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(2.0**-10))

    def kernel(x):
        return x.where(x > 0.5, x * 1.25)

    failure = compare_failure(kernel, torch.clone, x, where="*:", **QUICK)
    [finding] = [f for f in failure.results[0].findings if f.tensor == "output"]
    assert "(relative error 0.25, normalised error 0.00024)" in finding.text
    assert finding.error == 0.000244
    assert "error" not in finding.first_line


def test_a_fault_of_pytorchs_own_is_named(failure_of):
    options = {"dtypes": "bfloat16", "where": "*:rows=33,cols=19", **QUICK}
    message = str(failure_of("layer_norm", F.layer_norm, **options))
    assert "it passes on a fault of PyTorch's own: layer-norm-16-bit-sums" in message.split("\n")[0]
    assert "Parameter gradients are added up row by row" in message


def test_a_fault_beside_pytorchs_own_comes_first(failure_of):
    def kernel(*args, **kwargs):
        return F.layer_norm(*args, **kwargs) * 2

    options = {"dtypes": "bfloat16", "where": "*:rows=33,cols=19", **QUICK}
    message = str(failure_of("layer_norm", kernel, **options))
    assert "a constant factor of 2" in message.splitlines()[0]
    assert "passes on a fault" not in message


def test_reruns_keep_to_the_filter_and_the_dtypes(failure_of):
    seen = set()

    def kernel(x):
        seen.add((x.dtype, x.shape))
        return x.relu() + 1

    failure_of("relu", kernel, dtypes="float16", where="*:rows=5,cols=19", **QUICK)
    assert seen == {(torch.float16, (5, 19))}


def test_a_models_wrong_layer_gets_its_cause(model_failure):
    model, kernels = torch.nn.Softmax(-1), {"softmax": lambda x, dim: x.softmax(0)}
    assert "it works along another axis" in str(
        model_failure(model, normal(8, 20), kernels=kernels)
    )


def test_the_rerun_line_calls_an_autograd_function_through_its_class(compare_failure):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 3 * x

        @staticmethod
        def backward(ctx, upstream):
            return 2 * upstream

    failure = compare_failure(Double.apply, lambda x: 2 * x, torch.ones(4, 6), **QUICK)
    assert "opcheck.compare(Double.apply, " in str(failure)
    assert failure.results[0].op == "compare_apply"  # as known issues and baselines name it


def test_a_slight_error_in_the_tail_alone_is_a_tail_in_16_bits_too(failure_of):
    def kernel(x, dim):
        y, tail = x.softmax(dim), x.shape[-1] // 32 * 32 if x.ndim else 0
        return torch.cat([y[..., :tail], y[..., tail:] * 1.02], -1) if tail else y

    failure = failure_of("softmax", kernel, dtypes="float16", **QUICK)
    assert "it mishandles the tail of length" in str(failure).splitlines()[0]
