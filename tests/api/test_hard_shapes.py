"""`compare` empties a sequence, and tries many rows and long views, where that is safe."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import opcheck
from opcheck.api.schedule import Results
from opcheck.api.torch.segments import empty_one_segment
from opcheck.cases.generate import generate_parity_cases
from opcheck.cases.given_space import MANY_ROWS
from opcheck.reference.frontends.aten.operation import Operation
from tests.support.tensors import FEW, normal

MANY = {"checks": "parity", "where": f"*={MANY_ROWS}*", "gradients": False}


@pytest.mark.parametrize(
    ("offsets", "wanted"),
    [
        ({"q": [0, 5, 6, 9]}, {"q": [0, 5, 5, 9]}),
        ({"q": [16, 64, 96]}, {"q": [0, 48, 96]}),
        ({"q": [0, 5, 6, 9], "k": [0, 5, 6, 9]}, {"q": [0, 5, 5, 9], "k": [0, 5, 5, 9]}),
        ({"q": [0, 2, 3, 8, 10], "k": [0, 2, 9, 14, 20]}, {"q": [0, 2, 2, 7, 10]}),
        ({"q": [0, 4, 8, 12]}, {}),
        ({"q": [0, 7, 9, 14], "k": [0, 2, 3, 6]}, {}),
    ],
    ids=["shortest", "aligned", "equal", "below_the_keys", "no_room", "above_the_queries"],
)
def test_an_emptied_segment_keeps_what_a_kernel_may_rely_on(offsets, wanted):
    assert empty_one_segment("q", offsets) == wanted


def sum_segments(x, bounds):
    return torch.stack([x[a:b].sum(0) for a, b in pairwise(bounds.tolist())])


def test_a_loop_that_runs_once_for_an_empty_sequence_is_found(compare_failure):
    def kernel(x, bounds):
        return torch.stack([x[a : max(b, a + 1)].sum(0) for a, b in pairwise(bounds.tolist())])

    def declining(x, bounds):
        assert bounds.diff().min() > 0
        return kernel(x, bounds)

    inputs = normal(9, 6), torch.tensor([0, 5, 6, 9])
    failure = compare_failure(kernel, sum_segments, *inputs, **FEW)
    assert ["inputs=empty.bounds" in r.id for r in failure.results if r.fails()] == [True]
    for sound, status in ((sum_segments, "pass"), (declining, "unsupported")):
        results = opcheck.compare(sound, sum_segments, *inputs, **FEW)
        assert [r.status for r in results if "empty" in r.id] == [status]


def test_offsets_stay_beside_whole_numbers_that_may_repeat_them():
    def kernel(x, bounds, owners):
        return x.new_zeros(3, 6).index_add(0, owners, x)

    inputs = normal(9, 6), torch.tensor([0, 5, 6, 9]), torch.tensor([0, 0, 0, 0, 0, 1, 2, 2, 2])
    assert opcheck.compare(kernel, lambda x, bounds, _: sum_segments(x, bounds), *inputs, **FEW)


def test_a_cache_that_the_reference_views_as_its_own_dtype_is_poisoned(compare_failure):
    def reference(cache, n):
        return cache.view(cache.dtype).detach()[:n].sum(0)

    def kernel(cache, n):
        return (cache * (torch.arange(9) < n)[:, None]).sum(0)

    failure = compare_failure(kernel, reference, normal(9, 6), 4, gradients=False, **FEW)
    assert "inputs=poisoned.cache" in str(failure)


def test_rows_past_the_limit_of_a_grid_are_found(compare_failure):
    def kernel(x):
        return F.pad(x[:65535].exp(), (0, 0, 0, max(len(x) - 65535, 0)))

    failure = compare_failure(kernel, torch.exp, normal(5, 3), sizes={"rows": 5}, **MANY)
    assert {result.status for result in failure.results} == {"fail"}


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (AssertionError(), "unsupported"),
        (RuntimeError("at most 65,535 rows are supported"), "unsupported"),
        (RuntimeError("CUDA error: invalid configuration argument"), "fail"),
        (RuntimeError("Triton Error [CUDA]: invalid argument"), "fail"),
        (IndexError("index 65535 is out of bounds"), "fail"),
    ],
)
def test_only_a_plain_refusal_declines_many_rows_or_an_empty_sequence(error, status):
    def kernel(x, bounds=None):
        if len(x) > 2**16 or (bounds is not None and bounds.diff().min() == 0):
            raise error
        return x.exp() if bounds is None else sum_segments(x, bounds)

    def run(word, *args, **options):
        options |= {"checks": "parity", "where": f"*{word}*", "gradients": False}
        with pytest.raises(opcheck.CheckFailed) as caught:  # if not wrong, nothing was judged
            opcheck.compare(kernel, *args, **options)
        return {result.status for result in caught.value.results}

    case = f"compare_kernel:float32:rows={MANY_ROWS},gradients=off"
    with pytest.raises(opcheck.CheckFailed) as caught:
        opcheck.compare(
            kernel,
            torch.exp,
            normal(5, 3),
            sizes={"rows": 5},
            **MANY | {"where": case, "level": "quick"},
        )
    assert [result.status for result in caught.value.results] == [status]
    assert run("empty", sum_segments, normal(9, 6), torch.tensor([0, 5, 6, 9]), level="quick") == {
        status
    }


def test_a_failed_launch_declines_no_flag(compare_failure):
    def reference(x, flip=False):
        return -x if flip else x.clone()

    def kernel(x, flip=False):
        if flip:
            raise RuntimeError("CUDA error: invalid configuration argument")
        return x.clone()

    assert "flip=true" in str(compare_failure(kernel, reference, normal(5, 3), **FEW))


@pytest.mark.long
def test_a_row_past_100_000_columns_is_tried(compare_failure):
    def kernel(x):
        return x.exp() * (x.shape[-1] < 100_000)

    options = MANY | {"where": "*cols=13????,*"}
    failure = compare_failure(kernel, torch.exp, normal(1, 3), sizes={"cols": 3}, **options)
    assert {result.status for result in failure.results} == {"fail"}


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x @ x.mT, {"rows": 5}),
        (lambda x: torch.cat([part.exp() for part in x.split(64)]), {"rows": 5}),
    ],
    ids=["quadratic", "loop"],
)
def test_only_cheap_rows_become_so_many(function, sizes):
    def reference(x):
        lengths.extend(x.shape)
        return function(x)

    lengths = []
    options = MANY | {"where": lambda case: case.params.items() >= sizes.items()}
    opcheck.compare(function, reference, normal(5, 3), sizes=sizes, **options)
    assert 1024 <= max(lengths) <= 4097


def test_a_long_axis_meets_channels_last(compare_failure):
    def kernel(x):
        is_last = x.stride(1) == 1 and x.shape[2] > 4096
        return (x[..., :4096] if is_last else x).sum(-1)

    options = {"checks": "parity", "where": "*=4097*channels_last*", "sizes": {"length": 7}}
    failure = compare_failure(kernel, lambda x: x.sum(-1), normal(2, 3, 7), **options)
    assert any(result.fails() for result in failure.results)


def test_the_table_of_ctc_counts_before_it_is_made(monkeypatch):
    def make(labels):
        log_probs = normal(2 * labels, 2, 4, requires_grad=False).log_softmax(-1)
        return log_probs, torch.ones(2, labels).long(), [2 * labels] * 2, [labels] * 2

    def run_sample(call, *args):
        lengths.extend(x.shape[0] for x in call.tensors[:1] if "ctc" in call.name)
        return original(call, *args)

    lengths, original = [], Operation.run_sample
    monkeypatch.setattr(Operation, "run_sample", run_sample)
    factory = opcheck.InputFactory(make, labels=3)
    assert opcheck.compare(F.ctc_loss, F.ctc_loss, factory, gradients=False, **FEW)
    assert 66 <= max(lengths) < 4097


@pytest.mark.parametrize(("rounds", "most"), [(1, 4097), (12, 257)])
def test_a_recurrence_is_run_for_as_many_steps_as_are_cheap(rounds, most, monkeypatch):
    def recur(x):
        state = torch.zeros_like(x[0])
        for row in x:
            for _ in range(rounds):
                state = (state + row) / 2
        return state

    def note_sizes(plan, *_):
        sizes.update(plan.ops[plan.items[0].op].space.sizes)
        return Results({})

    sizes = {}
    monkeypatch.setattr("opcheck.api.torch.comparing.run_checks", note_sizes)
    opcheck.compare(recur, recur, normal(5, 3), sizes={"steps": 5, "width": 3}, gradients=False)
    assert (sizes["steps"].most, sizes["width"].most) == (most, 4097)


def test_a_recurrence_still_has_one_case_of_4097_steps(monkeypatch):
    def recur(x):
        state = torch.zeros_like(x[0])
        for row in x:
            state = state + row
        return state

    def note_lengths(plan, *_):
        op = plan.ops[plan.items[0].op]
        cases = generate_parity_cases(op.space, op.spec.name, "float32", "standard")
        lengths.extend(case.params["steps"] for case in cases)
        return Results({})

    lengths = []
    monkeypatch.setattr("opcheck.api.torch.comparing.run_checks", note_lengths)
    monkeypatch.setattr("opcheck.api.torch.comparing.limit_looped_sizes", lambda _: {"steps": 9})
    opcheck.compare(recur, recur, normal(5, 1), sizes={"steps": 5}, gradients=False)
    assert [n for n in lengths if n > 9] == [4097]


def test_a_factory_is_not_asked_for_more_than_has_been_too_large():
    def make(a, b, c):
        volumes.append(a * b * c)
        return normal(a, b, 1), normal(a, 1, c)

    volumes = []
    factory = opcheck.InputFactory(make, a=3, b=4, c=5)
    assert opcheck.compare(torch.mul, torch.mul, factory, **FEW | {"where": "*a=3,b=4,c=5"})
    assert max(volumes) < 2**23


def test_a_reference_may_initialise_a_module_without_storage():
    def reference(x, weight):
        layer = torch.nn.Linear(3, 4, bias=False, device="meta")
        return torch.func.functional_call(layer, {"weight": weight}, x)

    assert opcheck.compare(F.linear, reference, normal(5, 3), normal(4, 3), **FEW)


def test_a_flag_is_not_flipped_where_that_makes_a_loop_of_a_long_axis():
    reached = set()

    def add_rows(x, batch_first=False):
        total = 0 * x.sum(int(batch_first))
        for step, row in enumerate(x.unbind(int(batch_first))):
            total = total + row
            reached.add(step)
        return total

    options = {"sizes": {"batch": 9}, "checks": "parity", "gradients": False}
    opcheck.compare(add_rows, add_rows, normal(3, 9), where="*=9,batch_first=*", **options)
    assert 100 < max(reached) < 2000


def test_a_mask_is_tried_on_rows_as_long_as_a_vocabulary():
    def kernel(x):
        return x.softmax(-1)

    def faulty(x):
        return x.softmax(-1) + 0 * x[:, : 2**14].amax(-1, True) if x.shape[1] > 2**14 else kernel(x)

    def is_chosen(case):
        return case.params["cols"] > 2**14 and "masked" in case.id

    options = {"sizes": {"rows": 5, "cols": 9}, "checks": "parity", "where": is_chosen}
    options |= {"gradients": False}
    assert opcheck.compare(kernel, lambda x: x.softmax(-1), normal(5, 9), **options)
    with pytest.raises(opcheck.CheckFailed, match="inputs=masked"):
        opcheck.compare(faulty, lambda x: x.softmax(-1), normal(5, 9), **options)
