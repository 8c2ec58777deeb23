"""Selecting and adding slices by index, and padding, which selects too."""

from collections.abc import Sequence

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import arange, copy, fill, flatten_indices, replace_axis
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.formulas import evaluate
from opcheck.backends.cupy.indexing import scatter_add, take_slices
from opcheck.backends.cupy.ops.arguments import need, need_shape, wrap_axis
from opcheck.backends.cupy.ops.shape import slice_axes
from opcheck.backends.cupy.tensor import Tensor, empty, get_compute_dtype
from opcheck.core.dtypes import INDEX_DTYPES

# Where place i of a padded axis reads, with i counted from the first of the n real ones.
_PADDINGS = {
    "reflect": "n - 1 - magnitude(n - 1 - magnitude(i))",
    "replicate": "clamp(i, T(0), n - 1)",
    "circular": "modulo(i, n)",
}


def check_indices(index: Tensor) -> Tensor:
    need(index.dtype in INDEX_DTYPES, f"indices must be integers, not {index.dtype}")
    return flatten_indices(index)


def take(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    size = x.shape[axis]
    y = take_slices(x, index, axis)
    return record_vjps(y, (x, lambda g: scatter_add(g, index, size, axis)))


def add_at(x: Tensor, index: Tensor, size: int, axis: int = 0, dtype: str = "") -> Tensor:
    y = scatter_add(x, index, size, axis, dtype)
    return record_vjps(y, (x, lambda g: take_slices(g, index, axis)))


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    need(index.ndim <= 1, "the index must be a vector")
    return take(input, check_indices(index), wrap_axis(dim, input.ndim))


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    axis, places = wrap_axis(dim, input.ndim), check_indices(index)
    need_shape(source, replace_axis(input.shape, axis, index.size), "source")
    sums = scatter_add(source, places, input.shape[axis], axis, get_compute_dtype(source.dtype))
    y = evaluate("x + alpha * sums", input.dtype, x=input, alpha=alpha, sums=sums)

    def to_source(g: Tensor) -> Tensor:
        return evaluate("g * alpha", g.dtype, g=take_slices(g, places, axis), alpha=alpha)

    return record_vjps(y, (input, lambda g: g), (source, to_source))


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    need(len(pad) % 2 == 0 and len(pad) <= 2 * input.ndim, "pad takes two widths for each axis")
    widths = [(0, 0)] * (input.ndim - len(pad) // 2)
    widths += reversed(list(zip(pad[::2], pad[1::2], strict=True)))
    if mode == "constant":
        return _pad_constant(input, widths, value or 0)
    need(mode in _PADDINGS, f"there is no padding mode {mode!r}")
    for axis, (low, high) in enumerate(widths):
        if low or high:
            n = input.shape[axis]
            need(mode != "reflect" or max(low, high) < n, f"an axis of {n} reflects only {n - 1}")
            need(n > 0 and n + low + high >= 0, f"an axis of {n} cannot be padded so")
            steps = evaluate("i - low", "int64", i=arange(n + low + high), low=low)
            input = take(input, evaluate(_PADDINGS[mode], "int64", i=steps, n=n), axis)
    return input


def _pad_constant(x: Tensor, widths: Sequence[tuple[int, int]], value: float) -> Tensor:
    """Pad with a value. A negative width cuts."""
    shape = tuple(n + low + high for n, (low, high) in zip(x.shape, widths, strict=True))
    need(min(shape, default=0) >= 0, "the negative widths cut off more than there is")
    if any(min(pair) < 0 for pair in widths):
        begin = [max(-low, 0) for low, _ in widths]
        x = slice_axes(x, begin, [min(high, 0) or None for _, high in widths])
    starts = [max(low, 0) for low, _ in widths]
    inside = tuple(slice(start, start + n) for start, n in zip(starts, x.shape, strict=True))
    y = fill(empty(shape, x.dtype), value)
    copy(y[inside], x)
    return record_vjps(y, (x, lambda g: g[inside]))


KERNELS: dict[str, Kernel] = {"index_select": index_select, "index_add": index_add, "pad": pad}
