"""In `compare`, any writer of a repeated index may win, and nothing else may."""

from functools import partial

import pytest
import torch

import opcheck
from benchmarks.kernels.sound.selection import PREFERENCES, overwrite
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


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, index, src: x.index_fill(0, index, 0).index_add(0, index, src),
        lambda x, index, src: assign(x, index, src.roll(1, 0)),
        lambda x, index, src: assign(x, index[index < 3], src[index < 3]),
    ],
    ids=["sum", "writer_of_another_place", "nobody"],
)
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
