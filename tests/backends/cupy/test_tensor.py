"""The views and loops behind every launch, against NumPy's."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from opcheck.backends.cupy.layout import MAX_RANK, Layout
from opcheck.backends.cupy.tensor import Tensor, dense_strides

SEEDED = settings(derandomize=True, deadline=None, database=None)


def addresses(x):
    grids = np.indices(x.shape, sparse=True)
    return x.address + sum(map(np.multiply, grids, x.strides), np.zeros(x.shape, int))


@st.composite
def views(draw):
    """A tensor of bytes at address 0, and the addresses that NumPy gives its elements."""
    shape = draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    axes = draw(st.permutations(range(len(shape))))
    index = tuple(draw(st.slices(shape[axis]) | st.just(slice(None))) for axis in axes)
    x = Tensor(0, None, "uint8", shape, dense_strides(shape)).permute(axes)[index]
    return x, np.arange(math.prod(shape)).reshape(shape).transpose(axes)[(*index, ...)]


@SEEDED
@given(views(), st.data())
def test_a_view_is_reshaped_just_where_numpy_needs_no_copy(view, data):
    x, array = view
    factors = data.draw(
        st.permutations([1, *(f for n in x.shape for f in {4: (2, 2)}.get(n, (n,)))])
    )
    cut = data.draw(st.integers(0, len(factors)))
    shape = (math.prod(factors[:cut]), *factors[cut:])
    viewed, wanted = x.try_view(shape), array.reshape(shape)
    assert (viewed is not None) == (np.shares_memory(wanted, array) or not array.size)
    assert viewed is None or np.array_equal(addresses(viewed), wanted)


@SEEDED
@given(views())
def test_a_merged_loop_pairs_the_same_elements(view):
    x, array = view
    layout = Layout.merge_axes(x.shape, [x.strides, dense_strides(x.shape)])
    own, numbers = (
        addresses(Tensor(start, None, "uint8", layout.sizes, strides)).ravel()
        for start, strides in zip((x.address, 0), zip(*layout.strides, strict=True), strict=True)
    )
    assert np.array_equal(own[np.argsort(numbers)], array.ravel())


def test_too_many_axes_are_declared():
    shape = (2,) * (MAX_RANK + 1)
    with pytest.raises(NotImplementedError, match="more than 8 axes"):
        Layout.merge_axes(shape, [dense_strides(shape), dense_strides(shape)[::-1]])
