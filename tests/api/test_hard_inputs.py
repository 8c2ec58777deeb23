"""Each hard input of `compare` finds its kind of fault by default, and passes a sound twin."""

import pytest
import torch
import torch.nn.functional as F

import opcheck
from tests.support.tensors import normal, plain

QUICK = {"level": "quick", "checks": "parity", "where": plain}


def softmax(x):
    return x.softmax(-1)


def online_softmax(x, guard=False, start=-torch.inf, block=8):
    peak, total = torch.full_like(x[..., :1], start), 0
    for part in x.detach().split(block, -1):
        new = torch.maximum(peak.detach(), part.amax(-1, keepdim=True))
        safe = new.nan_to_num(neginf=0) if guard else new
        total, peak = total * (peak - safe).exp() + (part - safe).exp().sum(-1, keepdim=True), new
    return (x - peak).exp() / total


def group_norm(x):
    return F.group_norm(x, 2)


def norm_by_moments(x, centred):
    rows = x.reshape(len(x), 2, -1)
    mean = rows.mean(-1, keepdim=True)
    squares = (rows - mean if centred else rows).square().mean(-1, keepdim=True)
    return ((rows - mean) * (squares - (0 if centred else mean**2) + 1e-5).rsqrt()).view_as(x)


def quantise(x, least=1e-12):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=least) / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float(), scale


class DividingCumprod(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.cumprod(-1)

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return ((g * x.cumprod(-1)).flip(-1).cumsum(-1).flip(-1) / x).nan_to_num()


@torch.no_grad()
def paged(q, keys, values, table, lengths):
    rows = []
    for query, pages, n in zip(q, table, lengths.tolist(), strict=True):
        k, v = (x[pages].flatten(0, 1)[:n] for x in (keys, values))
        rows.append((k @ query).softmax(0) @ v)
    return torch.stack(rows)


def paged_by_mask(q, keys, values, table, lengths, selects=False):
    k, v = (x[table].flatten(1, 2) for x in (keys, values))
    past = (torch.arange(k.shape[1]) >= lengths[:, None])[..., None]
    weights = (k @ q[..., None]).masked_fill(past, -torch.inf).softmax(1)
    return (weights * (v.masked_fill(past, 0) if selects else v)).sum(1)


def paged_inputs():
    q, keys, values = (
        normal(*shape, seed=seed, requires_grad=False)
        for seed, shape in enumerate([(2, 8), (7, 4, 8), (7, 4, 8)])
    )
    return q, keys, values, torch.tensor([[5, 1, 0], [2, 6, 3]]), torch.tensor([5, 10])


def combine(outputs, ids, weights):
    return sum(((ids == e) * weights).sum(-1, keepdim=True) * outputs[e] for e in range(4))


def gathering_combine(outputs, ids, weights, skips=False):
    picked = outputs[ids.clamp(min=0), torch.arange(len(ids))[:, None]]
    return (picked * (weights * (ids >= 0) if skips else weights)[..., None]).sum(1)


def combine_inputs():
    ids = torch.randint(4, (9, 2), generator=torch.Generator().manual_seed(0))
    return normal(4, 9, 6), ids, normal(9, 2, seed=1)


def rotate(x, angles, interleaved=False):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pair = a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()
    return torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)


def attend(q, k, v, start=None):
    scores = q @ k.mT / 8**0.5
    if start is None:
        return scores.softmax(-1) @ v
    powers = (scores - scores.amax(-1, keepdim=True).clamp(min=start).detach()).exp()
    return powers @ v / powers.sum(-1, keepdim=True).clamp(min=1e-30)


def masked_mean(x, keep):
    return (x * keep).sum(-1) / keep.sum(-1)


def prefix_mean(x, keep):
    return masked_mean(x, torch.arange(x.shape[-1]) < keep.sum(-1, keepdim=True))


def multiply_into(a, b, out):
    out.copy_(a @ b)


def multiply_by_columns(a, b, out):
    for j in range(b.shape[1]):
        out[:, j] = a @ b[:, j]


def first_peak(x):
    return (x * (x == x.amax(-1, keepdim=True))).sum(-1)


def constants(*shapes):
    return [normal(*shape, seed=i, requires_grad=False) for i, shape in enumerate(shapes)]


# By the word in the failing case's id: the reference, a sound kernel, a faulty one, and the inputs.
FAULTS = {
    "inputs=masked.x": (
        softmax,
        lambda x: online_softmax(x, guard=True),
        online_softmax,
        lambda: constants((5, 40)),
    ),
    "inputs=sunken.x": (
        softmax,
        lambda x: online_softmax(x, guard=True),
        lambda x: online_softmax(x, start=-5e4),
        lambda: constants((5, 40)),
    ),
    "inputs=opposed.q.k": (
        attend,
        lambda *x: attend(*x, start=-torch.inf),
        lambda *x: attend(*x, start=-3e4),
        lambda: constants((5, 8), (7, 8), (7, 8)),
    ),
    "inputs=offset.x": (
        group_norm,
        lambda x: norm_by_moments(x, True),
        lambda x: norm_by_moments(x, False),
        lambda: [normal(3, 4, 25)],
    ),
    "inputs=zero_rows.x": (
        lambda x: quantise(x),
        lambda x: quantise(x),
        lambda x: quantise(x, 0),
        lambda: constants((5, 32)),
    ),
    "inputs=zeros.x": (
        lambda x: x.cumprod(-1),
        lambda x: x.cumprod(-1),
        DividingCumprod.apply,
        lambda: [normal(6, 5)],
    ),
    "inputs=zeros.p": (
        lambda p: torch.xlogy(p, p).sum(-1),
        lambda p: (p * p.clamp(min=1e-30).log()).sum(-1),
        lambda p: (p * p.log()).sum(-1),
        lambda: [constants((5, 9))[0].softmax(-1)],
    ),
    "inputs=ties.x": (
        lambda x: x.amax(-1),
        lambda x: x.max(-1).values,
        first_peak,
        lambda: [normal(20, 30)],
    ),
    "inputs=near.x": (
        lambda x: x.argmax(-1),
        lambda x: x.topk(1).indices[:, 0],
        lambda x: x.half().argmax(-1),
        lambda: constants((20, 30)),
    ),
    "inputs=signed.x": (
        lambda x: x.relu(),
        lambda x: x.clamp(min=0),
        lambda x: x.clone(),
        lambda: [normal(6, 9, requires_grad=False).abs()],
    ),
    "inputs=poisoned.values": (
        paged,
        lambda *x: paged_by_mask(*x, selects=True),
        paged_by_mask,
        paged_inputs,
    ),
    "inputs=poisoned.out": (
        multiply_into,
        multiply_into,
        lambda a, b, out: out.mul_(0).add_(a @ b),
        lambda: constants((4, 5), (5, 6), (4, 6)),
    ),
    "inputs=sentinels.ids": (
        combine,
        lambda *x: gathering_combine(*x, skips=True),
        gathering_combine,
        combine_inputs,
    ),
    "inputs=sentinels.labels": (
        lambda x, labels: F.cross_entropy(x, labels),
        lambda x, labels: F.nll_loss(x.log_softmax(-1), labels),
        lambda x, labels: F.cross_entropy(x, labels, reduction="sum") / len(x),
        lambda: [normal(9, 7), torch.arange(9) % 7],
    ),
    "inputs=largest.ids": (
        lambda table, ids: table[ids],
        lambda table, ids: table.index_select(0, ids),
        lambda table, ids: table[ids.clamp(max=len(table) - 2)],
        lambda: [normal(50, 4), torch.tensor([3, 1, 7, 1])],
    ),
    "inputs=leading_false.keep": (
        masked_mean,
        lambda x, keep: x.where(keep, 0).sum(-1) / keep.sum(-1),
        prefix_mean,
        lambda: [normal(3, 12), torch.arange(12) < torch.tensor([[12], [4], [7]])],
    ),
    "interleaved=true": (
        rotate,
        lambda x, angles, interleaved=False: rotate(x, angles, interleaved),
        lambda x, angles, interleaved=False: rotate(x, angles),
        lambda: [normal(5, 8), normal(5, 4, seed=1)],
    ),
    "eps=0.125": (
        lambda x, eps: F.rms_norm(x, (9,), eps=eps),
        lambda x, eps: x * (x.square().mean(-1, keepdim=True) + eps).rsqrt(),
        lambda x, eps: F.rms_norm(x, (9,), eps=1e-6),
        lambda: [normal(5, 9), 1e-6],
    ),
    "alias=out.a": (
        multiply_into,
        multiply_into,
        multiply_by_columns,
        lambda: constants((6, 6), (6, 6), (6, 6)),
    ),
    "alias=b.a": (
        lambda a, b: a * b,
        lambda a, b: b * a,
        lambda a, b: a.detach() * a if a is b else a * b,
        lambda: [normal(4, 5), normal(4, 5, seed=1)],
    ),
}


def has_gradients(inputs):
    return any(getattr(x, "requires_grad", False) for x in inputs)


@pytest.mark.parametrize("word", FAULTS)
def test_a_fault_that_needs_a_hard_input_is_found_and_its_twin_passes(word, compare_failure):
    reference, sound, faulty, make_inputs = FAULTS[word]
    inputs = make_inputs()
    options = QUICK | {"gradients": has_gradients(inputs)}
    results = opcheck.compare(sound, reference, *inputs, **options)
    assert any(word in result.id and result.status != "unsupported" for result in results)
    failure = compare_failure(faulty, reference, *inputs, **options)
    assert failure.results[0].status == "pass"
    assert any(word in result.id and result.status == "fail" for result in failure.results)
    assert f"  {word}: " in str(failure)


def _logsumexp(x):
    peak = x.amax(-1, keepdim=True).detach()
    return (x - peak).exp().sum(-1).log() + peak[:, 0]


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda x: x.logsumexp(-1), _logsumexp),
        (lambda x: x.var(-1), lambda x: (x - x.mean(-1, keepdim=True)).square().sum(-1) / 95),
        (lambda x: x * (x > 0), lambda x: x.clamp_min(0)),
    ],
    ids=["saved_logsumexp", "saved_mean", "product_with_a_mask"],
)
def test_a_stable_kernel_of_another_form_passes(kernel, reference):
    assert opcheck.compare(kernel, reference, normal(33, 96), **QUICK)


def test_opposed_scores_stay_within_float16():
    inputs = [x.half() for x in constants((5, 8), (7, 8), (7, 8))]
    options = QUICK | {"gradients": False, "where": lambda case: "scale" not in case.changed}
    results = opcheck.compare(attend, F.scaled_dot_product_attention, *inputs, **options)
    assert any("inputs=opposed" in result.id for result in results)


def list_hard_words(function, *inputs, **options):
    results = opcheck.compare(function, function, *inputs, **QUICK | options)
    return {word for result in results for word in result.id.rpartition(":")[2].split(",")}


def test_an_out_argument_is_aliased_and_poisoned_whatever_the_values():
    inputs = torch.ones(6, 6), torch.ones(6, 6), normal(6, 6, requires_grad=False)
    words = list_hard_words(multiply_into, *inputs, gradients=False)
    assert {word for word in words if "out" in word} == {
        "alias=out.a",
        "alias=out.b",
        "inputs=poisoned.out",
    }


def test_running_statistics_are_not_passed_as_a_weight():
    def normalise(x, weight, mean, var):
        return F.batch_norm(x, mean, var, weight, training=True)

    x, weight, mean, var = constants((9, 4), (4,), (4,), (4,))
    words = list_hard_words(normalise, x, weight, mean, var.abs(), gradients=False)
    assert not any(word.startswith("alias=") for word in words)


def test_a_hard_case_does_not_make_up_for_values_that_tell_nothing(compare_failure):
    def cancelling(x):  # only rows that are all zero keep a small budget
        large = x.abs().amax(-1, keepdim=True) * 2**12
        return (x + 0.5 + large) - large

    x = normal(3, 8, dtype=torch.bfloat16, requires_grad=False)
    options = QUICK | {"gradients": False, "where": lambda case: "scale" not in case.changed}
    failure = compare_failure(cancelling, cancelling, x, **options)
    assert any("zero_rows" in result.id and result.judged for result in failure.results)
    assert "zeros would pass too" in str(failure)


@torch.library.custom_op("opcheck_hard_inputs::pick", mutates_args=())
def pick(x: torch.Tensor, places: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    SEEN_BY_PICK.append(places.tolist() + rows.tolist())
    return x[rows.clamp(0, 3)][:, places.nan_to_num().long().clamp(0, 5)]


SEEN_BY_PICK = []


def test_a_custom_op_in_the_reference_gets_no_other_indices():
    inputs = constants((4, 6))[0], torch.tensor([4.0, 1.0, 2.0]), torch.tensor([2, 0])
    results = opcheck.compare(
        lambda x, p, r: x[r][:, p.long()], pick, *inputs, gradients=False, **QUICK
    )
    assert any("inputs=zeros.input0" in result.id for result in results)
    assert {tuple(seen) for seen in SEEN_BY_PICK} == {(4, 1, 2, 2, 0)}


def test_no_case_leaves_the_references_domain():
    words = list_hard_words(lambda x: x.log().amax(-1), normal(4, 6).detach().exp())
    assert "inputs=ties.x" in words
    assert not words & {"inputs=signed.x", "inputs=sunken.x", "inputs=zero_rows.x"}


def test_a_reference_that_raises_keeps_such_inputs_from_the_kernel():
    def reference(x):
        assert x.min() >= 0
        return x.relu()

    assert opcheck.compare(
        torch.clone, reference, normal(6, 9).detach().abs() + 1, gradients=False, level="quick"
    )


def test_tables_gates_and_probabilities_keep_their_structure():
    def function(x, cos, decay, p):
        assert torch.equal(*cos.chunk(2, -1))
        assert (p.sum(-1) - 1).abs().max() < 1e-5
        return x * cos * decay.exp() * p

    cos = normal(6, 4, seed=1).detach().mul(3).cos().repeat(1, 2)
    decay, p = -normal(6, 8, seed=2).detach().abs(), normal(6, 8, seed=3).detach().softmax(-1)
    words = list_hard_words(function, normal(6, 8), cos, decay, p)
    assert {word for word in words if word.endswith((".cos", ".decay", ".p"))} == {
        "inputs=zeros.decay",
        "inputs=zeros.p",
    }


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[n],
        lambda x, n: (x * (torch.arange(9) < n[:, None, None])).sum(-1),
        lambda x, n: x[:4] * n[:, None],
    ],
    ids=["from_the_end", "length", "number"],
)
def test_a_negative_number_that_is_no_sentinel_is_not_planted(function):
    assert "inputs=sentinels.n" not in list_hard_words(
        function, normal(7, 9), torch.tensor([3, 1, 6, 2])
    )


def test_an_ignored_row_is_poisoned_only_if_no_gradient_is_judged():
    def loss(x, weight, labels):
        return F.cross_entropy(x @ weight, labels)

    inputs = normal(4, 6), normal(6, 5, seed=1), torch.tensor([1, -100, 4, 0])
    assert "inputs=poisoned.x" not in list_hard_words(loss, *inputs)
    assert "inputs=poisoned.x" in list_hard_words(loss, *inputs, gradients=False)


def test_values_that_a_comparison_reads_are_not_poisoned():
    assert "inputs=poisoned.x" not in list_hard_words(lambda x: x.where(x > 0, 0), normal(6, 9))


def test_a_kernel_that_raises_on_another_flag_has_declined_it():
    def kernel(x, angles, interleaved=False):
        assert not interleaved
        return rotate(x, angles)

    results = opcheck.compare(kernel, rotate, normal(5, 8), normal(5, 4, seed=1), **QUICK)
    assert [r.status for r in results if "interleaved=true" in r.id] == ["unsupported"]


def test_a_flag_that_the_reference_ignores_or_the_kernel_lacks_stays_as_it_is():
    def reference(x, fast=False, flip=False):
        return -x if flip else x.clone()

    def kernel(x, fast=False, **others):
        return x.half().float() if fast else x.clone()

    assert opcheck.compare(kernel, reference, normal(5, 8), **QUICK)


def test_a_flag_may_add_outputs(compare_failure):
    def reference(x, with_sums=False):
        return (x.exp(), x.sum(-1)) if with_sums else x.exp()

    def kernel(x, with_sums=False):
        return (x.exp(), x.mean(-1)) if with_sums else x.exp()

    def declining(x, with_sums=False):
        assert not with_sums
        return x.exp()

    assert opcheck.compare(reference, reference, normal(5, 8), **QUICK)
    assert opcheck.compare(declining, reference, normal(5, 8), **QUICK)
    assert "with_sums=true" in str(compare_failure(kernel, reference, normal(5, 8), **QUICK))


def test_a_label_past_the_given_vocabulary_is_tried(compare_failure):
    def reference(x, labels):
        return F.cross_entropy(x, labels, reduction="none")

    def kernel(x, labels):
        return reference(x, labels.where(labels < 0, labels % 128))

    options = {"sizes": {"vocab": 96}, "checks": "parity", "where": lambda c: "largest" in c.id}
    inputs = normal(5, 96), torch.tensor([3, 90, 41, 7, 60])
    assert "passes with vocab=128, fails with 129" in str(
        compare_failure(kernel, reference, *inputs, **options)
    )


def test_a_width_that_must_be_even_is_tried_off_the_powers_of_two(compare_failure):
    def reference(x):
        assert x.shape[-1] % 2 == 0
        return rotate(x, torch.ones(()))

    def kernel(x):
        half = 1 << (x.shape[-1] // 2 - 1).bit_length()
        return reference(F.pad(x, (0, 2 * half - x.shape[-1])))[..., : x.shape[-1]]

    options = {"sizes": {"width": 64}, "checks": "parity", "where": plain}
    assert "width=6" in str(compare_failure(kernel, reference, normal(5, 64), **options))


def test_a_large_call_masks_its_rows_at_their_given_length(compare_failure):
    def kernel(x):
        return online_softmax(x, block=2**15) if x.shape[-1] > 2**16 else softmax(x)

    x = normal(3, 100_000, requires_grad=False)
    options = {"checks": "parity", "gradients": False, "where": lambda case: "masked." in case.id}
    failure = compare_failure(kernel, softmax, x, **options)
    statuses = {(result.status, "x_axis1" in result.id) for result in failure.results}
    assert statuses == {("pass", True), ("fail", False)}


def test_a_hard_case_reruns_by_its_id(compare_failure):
    x, options = normal(5, 40, requires_grad=False), {"gradients": False, "checks": "parity"}
    text = str(compare_failure(online_softmax, softmax, x, level="quick", **options))
    where = text.partition("where='")[2].partition("'")[0]
    assert "inputs=masked.x" in where
    assert len(compare_failure(online_softmax, softmax, x, where=where, **options).results) == 1


def test_a_size_may_have_the_name_of_a_hard_option():
    words = list_hard_words(torch.exp, normal(4, 6), sizes={"inputs": 6})
    assert {"inputs=33", "inputs_=zeros.input0"} <= words


def test_a_factor_is_not_masked_though_the_reference_replaces_its_nan():
    def attend_or_zero(q, k, bias):
        return (q @ k.mT + bias).softmax(-1).nan_to_num(0)

    words = list_hard_words(attend_or_zero, *constants((5, 8), (7, 8), (5, 7)))
    assert {word for word in words if "masked" in word} == {"inputs=masked.bias"}
