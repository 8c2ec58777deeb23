from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opcheck
from benchmarks.kernels.fused import LAYERS
from tests.support.sampling import mark_long_except
from tests.support.tensors import normal, plain


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.usefixtures("undiagnosed")
def test_fused_layers_pass_when_sound_and_fail_when_subtly_wrong(
    name, dtype, findings_of, compare_failure
):
    layer = LAYERS[name]
    inputs = layer.inputs(dtype)
    for label, kernel in layer.sound.items():
        is_thorough = (label, dtype) == ("fused", torch.float16)
        options = {} if is_thorough else {"checks": "parity", "where": plain}
        assert opcheck.compare(kernel, layer.reference, *inputs, **options)[0].status == "pass"
    for fault, kernel in layer.faulty.items():
        where = "*up@*" if fault == "strides_ignored" else plain
        assert findings_of(
            compare_failure(kernel, layer.reference, *inputs, checks="parity", where=where)
        )


def _masked_attention(q, k, v):
    scores = q @ k.mT / 8**0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


def _written_in_place(x, y):
    out = torch.empty_like(x)
    out[:, :3] = x[:, :3].exp()
    out[:, 3:] = y[:, 3:]
    return out.mul_(y).relu_()


def _routed(x, y):
    weights, chosen = (x * y).softmax(-1).topk(2)
    return (y.gather(1, chosen) * weights).sum(-1), chosen


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 3).round() / 3

    @staticmethod
    def backward(ctx, g):
        return g


class _OtherSte(_StraightThrough):
    @staticmethod
    def backward(ctx, g):
        return g.clone()


REFERENCES = {
    "attention": (_masked_attention, [(2, 9, 8)] * 3),
    "sdpa": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), [(1, 2, 9, 8)] * 3),
    "in_place": (_written_in_place, [(40, 7)] * 2),
    "routed": (_routed, [(200, 5)] * 2),
    "peak": (lambda x, y: (x * y).amax(-1), [(300, 9)] * 2),
    "kink": (lambda x, w: F.relu(x @ w).clamp(max=2), [(64, 16), (16, 32)]),
    "own_backward": (lambda x, y: _StraightThrough.apply(x * y), [(30, 9)] * 2),
    "held": (lambda x, y: x * (x + y).detach(), [(5, 9)] * 2),
    "norms": (lambda x, w: F.gelu(F.layer_norm(x, (33,), w)).std(0), [(9, 33), (33,)]),
    "image": (lambda x, w: F.max_pool2d(F.conv2d(x, w), 2), [(2, 2, 7, 7), (3, 2, 1, 1)]),
    "fake_float8": (lambda x, y: x.detach().to(torch.float8_e4m3fn).to(y.dtype) * y, [(9, 9)] * 2),
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "dtype"),
    mark_long_except(12, product(REFERENCES, [torch.float64, torch.float32, torch.bfloat16])),
    ids=str,
)
@pytest.mark.usefixtures("undiagnosed")
def test_a_reference_passes_as_its_own_kernel_and_a_scaled_one_fails(
    name, dtype, findings_of, compare_failure
):
    function, shapes = REFERENCES[name]
    inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    options = {"checks": "parity", "where": plain}
    # PyTorch's fused attention has a short polynomial for exp.
    right = ("pass", "imprecise") if name == "sdpa" else ("pass",)
    # The two sides may not share a Function.
    kernel = (lambda x, y: _OtherSte.apply(x * y)) if name == "own_backward" else function
    assert opcheck.compare(kernel, function, *inputs, **options)[0].status in right

    def scaled(*inputs):
        y, *others = kernel(*inputs) if name == "routed" else [kernel(*inputs)]
        return y * min(1 + 2000 * torch.finfo(dtype).eps, 1.1), *others

    assert findings_of(compare_failure(scaled, function, *inputs, level="quick", **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usefixtures("undiagnosed")
def test_a_kernel_may_hold_the_peak_constant_where_the_reference_does_not(
    dtype, compare_failure, findings_of
):
    def reference(x):
        powers = (x - x.max(-1, keepdim=True).values).exp()
        return powers / powers.sum(-1, keepdim=True)

    x, options = normal(20, 9, dtype=dtype), {"checks": "parity", "where": plain}
    assert opcheck.compare(lambda x: x.softmax(-1), reference, x, strict=True, **options)
    failure = compare_failure(lambda x: x - x.amax().detach(), lambda x: x - x.amax(), x, **options)
    assert findings_of(failure) == {("grad.x", "value")}


def test_a_wrong_index_fails_where_the_choice_is_clear(compare_failure, findings_of):
    x, options = normal(50, 9, requires_grad=False), {"checks": "parity", "gradients": False}
    failure = compare_failure(lambda x: x[:, :-1].argmax(1), lambda x: x.argmax(1), x, **options)
    assert findings_of(failure) == {("output", "value")}


def test_a_small_calls_sizes_grow_only_while_the_tensors_on_the_way_stay_small():
    def gram(x):
        return (x[:, None] * x).sum(0)

    seen = []
    options = {"checks": "parity", "sizes": {"n": 5}, "level": "quick"}
    opcheck.compare(
        gram, gram, normal(5), where=lambda c: not seen.append(c.params["n"]), **options
    )
    assert max(seen) < 2048


def test_tuples_keywords_integers_and_nested_inputs(findings_of, compare_failure):
    def reference(table, ids, *, parts, scale=1.0, seed=0):
        rows = table[ids] * scale + parts["shift"][0]
        return {"rows": rows, "more": (None, ids + seed, rows > 0)}

    table, ids = normal(7, 5), torch.tensor([[6, 0], [3, 3]], dtype=torch.int32)
    keywords = {"parts": {"shift": [normal(5, seed=1)]}, "scale": 0.3, "kwargs": {"seed": 2}}
    results = opcheck.compare(reference, reference, table, ids, level="quick", **keywords)
    assert any("parts_shift_0@" in result.id for result in results)

    def ignoring(table, ids, scale, **others):
        return reference(table, ids, **others)

    found = findings_of(compare_failure(ignoring, reference, table, ids, level="quick", **keywords))
    assert {("output.2", "value"), ("grad.table", "value")} <= found


def test_layouts_are_tried_and_the_given_strides_are_kept(compare_failure):
    seen = []

    def kernel(x):
        seen.append(x.stride())
        return x.exp()

    opcheck.compare(
        kernel, torch.exp, normal(4, 12)[:, 1::3].detach().requires_grad_(), level="quick"
    )
    assert seen[0] == (12, 3)
    assert (1, 4) in seen

    def flat(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).exp()

    assert "strides of input0 are ignored" in str(compare_failure(flat, torch.exp, normal(4, 6)))


def test_the_usual_checks_run(compare_failure, findings_of):
    cache = {}

    def stale(x):
        return cache.setdefault(x.data_ptr(), x.detach().exp())

    def overwriting(x):
        y = x.exp()
        x.data.zero_()
        return y

    x = normal(4, 6, requires_grad=False)
    assert "stale" in str(
        compare_failure(stale, torch.exp, x, gradients=False, where="*after_data")
    )
    failure = compare_failure(overwriting, torch.exp, x, gradients=False, checks="memory")
    assert ("input0", "side-effect") in findings_of(failure)


def test_a_cache_that_holds_the_calls_own_answer_is_stale_too(compare_failure):
    cache, x = {}, normal(4, 6, requires_grad=False)

    def stale(x):
        return cache.setdefault(x.shape, x.exp()).clone()

    options = {"gradients": False, "where": "*after_data"}
    assert "stale" in str(compare_failure(stale, torch.exp, x, **options))
    assert opcheck.compare(torch.sign, torch.sign, x, **options)


def test_second_derivatives_on_request(compare_failure, findings_of):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.y = x.exp()
            return ctx.y.clone()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.y

    def reference(x):
        return x.exp(), x.sin() * x

    assert opcheck.compare(reference, reference, normal(3, 4), checks="second")[0].status == "pass"
    assert "second" in opcheck.compare(Exp.apply, torch.exp, normal(3, 4), level="quick").not_run
    failure = compare_failure(Exp.apply, torch.exp, normal(3, 4), checks="second")
    assert ("grad.grad.input0", "missing") in findings_of(failure)


def test_inputs_that_the_reference_writes_are_judged(compare_failure, findings_of):
    def reference(x, residual):
        residual += x

    def doubled(x, residual):
        residual += 2 * x

    x, residual = (normal(4, 6, seed=seed, requires_grad=False) for seed in range(2))
    before = residual.clone()
    assert opcheck.compare(reference, reference, x, residual, gradients=False, level="quick")
    failure = compare_failure(doubled, reference, x, residual, gradients=False, level="quick")
    assert findings_of(failure) == {("residual", "value"), ("x", "value")}  # x as the residual too
    assert torch.equal(residual, before)


def test_a_module_as_the_reference_is_left_as_it_was():
    reference, kernel = torch.nn.BatchNorm1d(6), torch.nn.BatchNorm1d(6)
    assert opcheck.compare(kernel, reference, normal(9, 6), level="quick")[0].status == "pass"
    assert not reference.running_mean.any()
    assert reference.num_batches_tracked == 0
    assert reference.weight.grad is None


def test_gradients_of_unmarked_inputs_are_checked_where_the_kernel_gives_them(
    compare_failure, findings_of
):
    x = normal(4, 6, requires_grad=False)
    failure = compare_failure(lambda x: x * x.detach(), torch.square, x, level="quick")
    assert findings_of(failure) == {("grad.input0", "value")}
    with pytest.warns(UserWarning, match="no gradient of input0"):
        results = opcheck.compare(lambda x: x.detach() ** 2, torch.square, x, level="quick")
    assert "gradients of input0" in results.not_run
    failure = compare_failure(lambda x: x.detach() ** 2, torch.square, normal(4, 6), level="quick")
    assert ("grad.input0", "missing") in findings_of(failure)


def test_other_dtypes_and_a_declared_precision(compare_failure):
    def halved(a, b):
        return (a.half() @ b.half()).to(a.dtype)

    inputs = normal(8, 16), normal(16, 8, seed=1)
    options = {"checks": "parity", "level": "quick", "where": lambda case: not case.changed}
    results = opcheck.compare(
        torch.mm, torch.mm, *inputs, dtypes=["float64", torch.half], **options
    )
    assert {result.dtype for result in results} == {"float64", "float16"}
    assert "behaves like" in str(compare_failure(halved, torch.mm, *inputs, **options))
    declared = opcheck.Precision(matmul_input="float16", accumulator="float16")
    assert opcheck.compare(halved, torch.mm, *inputs, precision=declared, **options)


def test_a_fault_from_row_257_on_is_found_and_shrunk(compare_failure):
    def kernel(x, labels):
        losses = F.cross_entropy(x, labels, reduction="none")
        return torch.cat([losses[:256], losses[256:] * 1.01])

    def reference(x, labels):
        return F.cross_entropy(x, labels, reduction="none")

    inputs = normal(20, 7), torch.arange(20) % 7
    options = {"checks": "parity", "level": "quick", "sizes": {"rows": 20, "classes": 7}}
    assert opcheck.compare(reference, reference, *inputs, **options)
    text = str(compare_failure(kernel, reference, *inputs, **options))
    assert "passes with 256 rows, fails with 257" in text
    small = text.partition("shrunk:")[2].partition("where='")[2].partition("'")[0]
    assert "rows=257" in small
    assert len(compare_failure(kernel, reference, *inputs, where=small, **options).results) == 1


def test_a_known_issue_names_the_kernel(tmp_path):
    def off(x):
        return x.exp() * 1.001

    entries = (
        f'[[issue]]\nname = "{name}"\nops = "compare_{name}"\nsymptoms = "value"\nceiling = 0.01\n'
        'reason = "It is a little large."\n'
        for name in ("off", "another")
    )
    (tmp_path / "known.toml").write_text("format = 1\n" + "".join(entries))
    results = opcheck.compare(
        off, torch.exp, normal(4), known=tmp_path / "known.toml", checks="parity"
    )
    assert results[0].known == "off"


@torch.library.custom_op("opcheck_tests::twice", mutates_args=())
def _twice(x: torch.Tensor) -> torch.Tensor:
    return x @ (2 * torch.eye(len(x)))


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: x.to_sparse().to_dense(), "sparse"),
        (lambda x: F.dropout(x, 0.5), "draws random numbers"),
        (lambda x: torch.from_numpy(np.exp(x.detach().numpy())), "outside PyTorch"),
        (lambda x: _twice(x), "opcheck_tests::twice, which fails in float64"),
        (lambda x: ((x + x.exp()).view(torch.int32) >> 1).float(), "bits as another type"),
        (lambda x: x[x * 3 > x + x + x], "depend on a rounded value"),
    ],
)
def test_what_cannot_be_modelled_is_named_with_its_line(reference, words, compare_refusal):
    text = compare_refusal(reference, reference, normal(8, 8))
    assert "cannot model" in text
    assert words in text
    assert "test_compare.py" in text


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((torch.exp, "exp", normal(3)), {}, "two functions"),
        ((torch.exp, torch.exp), {}, "no input is a PyTorch tensor"),
        ((torch.exp, torch.exp, np.ones(3)), {}, "no input is a PyTorch tensor"),
        ((torch.exp, torch.exp, torch.zeros(1).expand(2**42)), {}, "needs at least"),
        ((torch.exp, torch.exp, torch.ones(3).to_sparse()), {}, "dense tensor"),
        ((torch.exp, torch.mm, normal(3)), {}, "the reference fails"),
        ((torch.exp, lambda x: 3.0, normal(3)), {}, "returns a float"),
        ((torch.exp, lambda x: None, normal(3)), {}, "returns no tensor"),
        ((torch.exp, torch.exp, normal(3)), {"precison": None}, "Nearest: precision"),
        ((torch.exp, torch.exp, normal(3)), {"device": "cuda"}, "no device="),
        ((torch.exp, lambda x, seed=0: x, normal(3)), {"seed": 1}, "kwargs={'seed'"),
        ((torch.exp, torch.exp, normal(3)), {"dtypes": "int32"}, "unknown dtype"),
        ((torch.exp, torch.exp, normal(3)), {"sizes": {"n": 4}}, "lengths above 1: 3"),
        ((torch.exp, torch.exp, normal(3)), {"sizes": {"a,b": 3}}, "cannot name a size"),
        ((torch.exp, lambda x: x.view(3), normal(3)), {"sizes": {"n": 3}}, "takes no n but 3"),
    ],
)
def test_bad_input_is_refused_with_its_fix(arguments, options, words, compare_refusal):
    assert words in compare_refusal(*arguments, **options)


def test_a_comparison_that_tells_nothing_fails(compare_failure):
    def cancelling(x):
        return (x + 2**20) - 2**20

    failure = compare_failure(
        cancelling, cancelling, normal(50, dtype=torch.bfloat16), gradients=False
    )
    assert "zeros would pass too" in str(failure)
