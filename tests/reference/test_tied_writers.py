"""In `compare`, any writer of a repeated index may win, and nothing else may."""

from functools import partial

import pytest
import torch

import opcheck
from benchmarks.kernels.sound.selection import PREFERENCES, overwrite
from tests.support.large_ties import DEVICES, judge_as_large
from tests.support.ties import is_as_given, normal

INDEX = torch.tensor([3, 0, 3, 1, 0, 3, 0, 3])


def assign(x, index, src):
    y = x.clone()
    y[index] = src
    return y


def spread(index):
    return index[:, None].expand(-1, 3)


def locate(index):
    return index[:, None] * 3 + torch.arange(3)


WRITES = {
    "assignment": assign,
    "index_copy": lambda x, index, src: x.index_copy(0, index, src),
    "scatter": lambda x, index, src: x.scatter(0, spread(index), torch.cat([src, src])),
    "put": lambda x, index, src: x.put(locate(index), src.flatten()),
    "columns": lambda x, index, src: assign(x.T, (slice(None), index - 5), src.T[None]).T,
}


FAULTS = {
    "sum": lambda x, index, src: x.index_fill(0, index, 0).index_add(0, index, src),
    "writer_of_another_place": lambda x, index, src: assign(x, index, src.roll(1, 0)),
    "nobody": lambda x, index, src: assign(x, index[index < 3], src[index < 3]),
}


def write(way, x, index, src):
    return overwrite(PREFERENCES[way], x, locate(index).flatten(), src.flatten())


def make_inputs(dtype=torch.float32):
    return (9 * normal(5, 3)).to(dtype), INDEX, (9 * normal(8, 3, seed=2)).to(dtype)


@pytest.mark.parametrize("way", ["first", "random"])
@pytest.mark.parametrize("name", WRITES)
def test_any_writer_may_win(name, way, passes):
    passes(partial(write, way), WRITES[name], *make_inputs())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_what_follows_is_judged_under_the_same_winners(dtype, passes, fails):
    def twice(first, second):
        return lambda *inputs: (first(*inputs) * 3, second(*inputs).square())

    first, random = partial(write, "first"), partial(write, "random")

    def reference(*inputs):
        y = assign(*inputs)
        return y * 3, y.square()

    passes(twice(random, random), reference, *make_inputs(dtype))
    fails(twice(random, first), reference, *make_inputs(dtype))


@pytest.mark.parametrize("kernel", FAULTS.values(), ids=FAULTS)
def test_no_other_value_passes(kernel, fails):
    fails(kernel, assign, *make_inputs())


def test_gradients_are_the_references_own_at_the_values_that_won():
    def kernel(x, index, src):
        return assign(x, index.flip(0), src.flip(0)).sin()

    options = {"checks": "parity", "level": "quick", "where": is_as_given}
    results = opcheck.compare(
        kernel, lambda *given: assign(*given).sin(), *make_inputs(), **options
    )
    assert {(result.status, result.unjudged or None) for result in results} == {("pass", None)}
    assert any(name.startswith("grad.") for result in results for name in result.judged)


def make_many(writers, places, dtype=torch.bfloat16):
    index = torch.randint(places, (writers,), generator=torch.Generator().manual_seed(0))
    return normal(places + 1, 3, dtype=dtype), index, normal(writers, 3, dtype=dtype, seed=2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", PREFERENCES)
@pytest.mark.parametrize("name", WRITES)
def test_any_writer_may_win_in_a_large_case(name, way, device):
    inputs = make_inputs()
    assert judge_as_large(partial(write, way), WRITES[name], *inputs, device=device) == "pass"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", FAULTS.values(), ids=FAULTS)
def test_no_other_value_passes_in_a_large_case(kernel, device):
    assert judge_as_large(kernel, assign, *make_inputs(), device=device) == "fail"


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_case_reads_the_winner_among_a_thousand_writers(device):
    inputs = make_many(2000, 2)
    assert judge_as_large(partial(write, "random"), assign, *inputs, device=device) == "pass"
    assert judge_as_large(FAULTS["sum"], assign, *inputs, device=device) == "fail"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("follow", [lambda y: y.T.flip(0), lambda y: y.exp()[1:]])
def test_a_large_case_finds_winners_that_are_not_returned_in_place(follow, device):
    def judge(kernel):
        functions = [lambda *x, f=f: follow(f(*x)) for f in (kernel, assign)]
        return judge_as_large(*functions, *make_many(900, 300), device=device)

    assert judge(partial(write, "random")) == "pass"
    assert judge(lambda *x: write("random", *x) * 1.03) == "fail"


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_cases_gradients_follow_the_winners(device):
    def kernel(x, index, src, gain=1):
        return assign(x, index.flip(0), (src + (gain - 1) * (src - src.detach())).flip(0)).sin()

    def judge(kernel):
        x, index, src = make_many(60, 20, torch.float32)
        inputs = x.requires_grad_(), index, src.requires_grad_()
        return judge_as_large(kernel, lambda *x: assign(*x).sin(), *inputs, device=device)

    assert judge(kernel) == "pass"
    assert judge(partial(kernel, gain=1.01)) == "fail"


@pytest.mark.parametrize("device", DEVICES)
def test_winners_that_a_large_answer_hides_raise_no_alarm(device):
    def judge(way):
        functions = [lambda *x, f=f: f(*x).sum(0) for f in (partial(write, way), assign)]
        return judge_as_large(*functions, *make_many(60, 20, torch.float32), device=device)

    assert (judge("first"), judge("random")) == ("pass", "inconclusive")


def test_compare_judges_a_large_cache_that_is_written_in_place(monkeypatch, passes, fails):
    def store(order):
        def kernel(cache, slots, rows):
            cache[order(slots)] = order(rows)
            return rows + 1

        return kernel

    monkeypatch.setattr("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", 0)
    reference, inputs = store(lambda x: x), make_many(60, 20)
    passes(store(lambda x: x.flip(0)), reference, *inputs)
    fails(store(lambda x: x[:1]), reference, *inputs)
