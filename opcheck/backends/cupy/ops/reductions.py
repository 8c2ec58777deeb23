"""Reductions along axes, running sums and the softmaxes."""

import math
from collections.abc import Sequence
from functools import reduce

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import convert
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.formulas import (
    allocate_result,
    assign,
    evaluate,
    reduce_sum,
    reduce_terms,
)
from opcheck.backends.cupy.ops.arguments import Axes, need, wrap_axes, wrap_axis
from opcheck.backends.cupy.ops.shape import reshape, squeeze
from opcheck.backends.cupy.rows import launch_over_rows, prefix_sum
from opcheck.backends.cupy.tensor import Tensor
from opcheck.core.arrays import Shape
from opcheck.core.dtypes import FLOAT_DTYPES

_SAMPLE = 128


def count_along(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _reduce_max(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce_terms(["x"], axes, "Max", x=x)[0]


def add_all(parts: Sequence[Tensor]) -> Tensor:
    return reduce(lambda a, b: evaluate("a + b", a.dtype, a=a, b=b), parts)


def compute_moments(shards: Sequence[Tensor], axes: Shape) -> tuple[Tensor, Tensor]:
    """Return the mean, and the sum of squared distances from it, over all the shards.

    One pass sums the distances from the mean of a sample, which is so near that nothing cancels.
    """
    sample = max(shards, key=lambda x: x.size)
    for axis in axes:
        step = count_along(sample, axes) // _SAMPLE
        sample = sample.along(axis, slice(None, None, step)) if step > 1 else sample
    near = reduce_sum("x * share", axes, x=sample, share=1 / (count_along(sample, axes) or 1))
    sums = [reduce_terms(["x - near", "square(x - near)"], axes, x=x, near=near) for x in shards]
    first, second = map(add_all, zip(*sums, strict=True))
    mean, squares = allocate_result(near.dtype, near), allocate_result(near.dtype, near)
    assign(
        "mean = near + first / n; squares = larger(second - first * (first / n), T(0))",
        {"mean": mean, "squares": squares},
        **{"near": near, "first": first, "second": second},
        n=sum(count_along(x, axes) for x in shards) or 1,
    )
    return mean, squares


def _apply_keepdim(y: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    return y if keepdim else squeeze(y, axes)


def sum_along(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    axes, shape = wrap_axes(dim, input.ndim), input.shape
    dtype = input.dtype if input.dtype in FLOAT_DTYPES else "int64"
    y = convert(reduce_terms(["x"], axes, "Sum", dtype, x=input)[0], dtype)
    return _apply_keepdim(record_vjps(y, (input, lambda g: g.broadcast(shape))), axes, keepdim)


def mean(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    axes, shape, dtype = wrap_axes(dim, input.ndim), input.shape, input.dtype
    n = count_along(input, axes)
    y = evaluate("x / n", dtype, x=reduce_sum("x", axes, x=input), n=n)
    y = record_vjps(y, (input, lambda g: evaluate("x / n", dtype, x=g, n=n).broadcast(shape)))
    return _apply_keepdim(y, axes, keepdim)


def amax(input: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    axes = wrap_axes(dim, input.ndim)
    need(count_along(input, axes), "an empty axis has no greatest element")
    y = convert(_reduce_max(input, axes), input.dtype)

    def vjp(g: Tensor) -> Tensor:
        ties = reduce_sum("x == y", axes, x=input, y=y)
        return evaluate("x == y ? g / ties : 0", g.dtype, x=input, y=y, g=g, ties=ties)

    return _apply_keepdim(record_vjps(y, (input, vjp)), axes, keepdim)


def var(input: Tensor, dim: Axes = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
    axes = wrap_axes(dim, input.ndim)
    n = max(count_along(input, axes) - correction, 0)
    mean, squares = compute_moments([input], axes)

    def vjp(g: Tensor) -> Tensor:
        return evaluate("2 * g / n * (x - mean)", g.dtype, x=input, mean=mean, g=g, n=n)

    y = record_vjps(evaluate("x / n", input.dtype, x=squares, n=n), (input, vjp))
    return _apply_keepdim(y, axes, keepdim)


def split_logsumexp(x: Tensor, axes: Shape) -> dict[str, Tensor]:
    """Return logsumexp as `peak` and `rest`, since their sum would lose the digits of `rest`."""
    peak = _reduce_max(x, axes)
    peak = evaluate("isinf(x) ? 0 : x", peak.dtype, x=peak)
    powers = reduce_sum("exp(x - peak)", axes, x=x, peak=peak)
    return {"peak": peak, "rest": evaluate("log(x)", peak.dtype, x=powers)}


def logsumexp(input: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    axes = wrap_axes(dim, input.ndim)
    parts = split_logsumexp(input, axes)
    y = record_vjps(
        evaluate("peak + rest", input.dtype, **parts),
        (input, lambda g: evaluate("g * exp(x - peak - rest)", g.dtype, x=input, g=g, **parts)),
    )
    return _apply_keepdim(y, axes, keepdim)


def cumsum(input: Tensor, dim: int) -> Tensor:
    axis = wrap_axis(dim, input.ndim)
    x = reshape(input, input.shape or (1,))
    y = record_vjps(prefix_sum(x, axis), (x, lambda g: prefix_sum(g, axis, backwards=True)))
    return reshape(y, input.shape)


def softmax_forward(
    x: Tensor, axis: int, log: bool = False, zeroes_masked_rows: bool = False
) -> Tensor:
    y = allocate_result(x.dtype, x)
    launch_over_rows(
        "softmax.cu", "softmax_forward", str(int(log)), [y, x], axis, zeroes_masked_rows
    )
    return y


def softmax_backward(g: Tensor, y: Tensor, axis: int, log: bool = False) -> Tensor:
    to_input = allocate_result(y.dtype, y)
    launch_over_rows("softmax.cu", "softmax_backward", str(int(log)), [to_input, y, g], axis)
    return to_input


def _softmax(input: Tensor, dim: int, log: bool) -> Tensor:
    axis, x = wrap_axis(dim, input.ndim), input if input.ndim else reshape(input, (1,))
    y = softmax_forward(x, axis, log)
    return reshape(record_vjps(y, (x, lambda g: softmax_backward(g, y, axis, log))), input.shape)


KERNELS: dict[str, Kernel] = {
    "sum": sum_along,
    "mean": mean,
    "amax": amax,
    "var": var,
    "logsumexp": logsumexp,
    "cumsum": cumsum,
    "softmax": lambda input, dim: _softmax(input, dim, log=False),
    "log_softmax": lambda input, dim: _softmax(input, dim, log=True),
}
