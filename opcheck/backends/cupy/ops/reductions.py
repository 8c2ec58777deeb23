"""Reductions along axes, running sums and the softmaxes."""

import math
from collections.abc import Sequence
from functools import reduce

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import converted
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.formulas import assign, computed, empty_for, reduced, summed
from opcheck.backends.cupy.ops.arguments import Axes, axes_of, axis_of, need
from opcheck.backends.cupy.ops.shape import reshape, squeeze
from opcheck.backends.cupy.rows import over_rows, running_sums
from opcheck.backends.cupy.tensor import Tensor
from opcheck.core.dtypes import FLOAT_DTYPES, Shape

_SAMPLE = 128


def count_along(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def greatest(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduced(["x"], axes, "Max", x=x)[0]


def total_of(parts: Sequence[Tensor]) -> Tensor:
    return reduce(lambda a, b: computed("a + b", a.dtype, a=a, b=b), parts)


def moments(shards: Sequence[Tensor], axes: Shape) -> tuple[Tensor, Tensor]:
    """The mean, and the sum of the squared distances from it, over all the shards.

    One pass sums the distances from the mean of a sample, which is so near that nothing cancels.
    """
    sample = max(shards, key=lambda x: x.size)
    for axis in axes:
        step = count_along(sample, axes) // _SAMPLE
        sample = sample.along(axis, slice(None, None, step)) if step > 1 else sample
    near = summed("x * share", axes, x=sample, share=1 / (count_along(sample, axes) or 1))
    sums = [reduced(["x - near", "square(x - near)"], axes, x=x, near=near) for x in shards]
    first, second = map(total_of, zip(*sums, strict=True))
    mean, squares = empty_for(near.dtype, near), empty_for(near.dtype, near)
    assign(
        "mean = near + first / n; squares = larger(second - first * (first / n), T(0))",
        {"mean": mean, "squares": squares},
        **{"near": near, "first": first, "second": second},
        n=sum(count_along(x, axes) for x in shards) or 1,
    )
    return mean, squares


def _in_shape(y: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    return y if keepdim else squeeze(y, axes)


def total(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    axes, shape = axes_of(dim, input.ndim), input.shape
    dtype = input.dtype if input.dtype in FLOAT_DTYPES else "int64"
    y = converted(reduced(["x"], axes, "Sum", dtype, x=input)[0], dtype)
    return _in_shape(record_vjps(y, (input, lambda g: g.broadcast(shape))), axes, keepdim)


def mean(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    axes, shape, dtype = axes_of(dim, input.ndim), input.shape, input.dtype
    n = count_along(input, axes)
    y = computed("x / n", dtype, x=summed("x", axes, x=input), n=n)
    y = record_vjps(y, (input, lambda g: computed("x / n", dtype, x=g, n=n).broadcast(shape)))
    return _in_shape(y, axes, keepdim)


def amax(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(dim, input.ndim)
    need(count_along(input, axes), "an empty axis has no greatest element")
    y = converted(greatest(input, axes), input.dtype)

    def pull(g: Tensor) -> Tensor:
        ties = summed("x == y", axes, x=input, y=y)
        return computed("x == y ? g / ties : 0", g.dtype, x=input, y=y, g=g, ties=ties)

    return _in_shape(record_vjps(y, (input, pull)), axes, keepdim)


def var(input: Tensor, dim: Axes = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
    axes = axes_of(dim, input.ndim)
    n = max(count_along(input, axes) - correction, 0)
    mean, squares = moments([input], axes)

    def pull(g: Tensor) -> Tensor:
        return computed("2 * g / n * (x - mean)", g.dtype, x=input, mean=mean, g=g, n=n)

    y = record_vjps(computed("x / n", input.dtype, x=squares, n=n), (input, pull))
    return _in_shape(y, axes, keepdim)


def log_partition(x: Tensor, axes: Shape) -> dict[str, Tensor]:
    """`logsumexp` as `peak + rest`, whose sum would lose the digits of `rest`."""
    peak = greatest(x, axes)
    peak = computed("isinf(x) ? 0 : x", peak.dtype, x=peak)
    powers = summed("exp(x - peak)", axes, x=x, peak=peak)
    return {"peak": peak, "rest": computed("log(x)", peak.dtype, x=powers)}


def logsumexp(input: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    axes = axes_of(dim, input.ndim)
    parts = log_partition(input, axes)
    y = record_vjps(
        computed("peak + rest", input.dtype, **parts),
        (input, lambda g: computed("g * exp(x - peak - rest)", g.dtype, x=input, g=g, **parts)),
    )
    return _in_shape(y, axes, keepdim)


def cumsum(input: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, input.ndim)
    x = reshape(input, input.shape or (1,))
    y = record_vjps(running_sums(x, axis), (x, lambda g: running_sums(g, axis, backwards=True)))
    return reshape(y, input.shape)


def softmax_rows(x: Tensor, axis: int, log: bool = False, blind_zero: bool = False) -> Tensor:
    y = empty_for(x.dtype, x)
    over_rows("softmax.cu", "softmax_forward", str(int(log)), [y, x], axis, blind_zero)
    return y


def through_softmax(g: Tensor, y: Tensor, axis: int, log: bool = False) -> Tensor:
    to_input = empty_for(y.dtype, y)
    over_rows("softmax.cu", "softmax_backward", str(int(log)), [to_input, y, g], axis)
    return to_input


def _softmax(input: Tensor, dim: int, log: bool) -> Tensor:
    axis, x = axis_of(dim, input.ndim), input if input.ndim else reshape(input, (1,))
    y = softmax_rows(x, axis, log)
    return reshape(record_vjps(y, (x, lambda g: through_softmax(g, y, axis, log))), input.shape)


REDUCTIONS: dict[str, Kernel] = {
    "sum": total,
    "mean": mean,
    "amax": amax,
    "var": var,
    "logsumexp": logsumexp,
    "cumsum": cumsum,
    "softmax": lambda input, dim: _softmax(input, dim, log=False),
    "log_softmax": lambda input, dim: _softmax(input, dim, log=True),
}
