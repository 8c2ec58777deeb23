"""Making, copying and joining tensors."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.device import launch_each
from opcheck.backends.cupy.formulas import assign, evaluate
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.core.arrays import Shape


def copy(target: Tensor, source: Tensor) -> Tensor:
    if target.dtype == source.dtype:
        assign("y = x", {"y": target.bits()}, x=source.bits())
    else:
        assign("y = x", {"y": target}, x=source)
    return target


def fill(target: Tensor, value: float) -> Tensor:
    assign("y = x", {"y": target if value else target.bits()}, x=value or 0)
    return target


def zeros(shape: Shape, dtype: str) -> Tensor:
    return fill(empty(shape, dtype), 0)


def make_dense(x: Tensor, order: Shape | None = None) -> Tensor:
    """Return x without gaps and with its axes in `order`, copying only if it must."""
    return x if x.is_dense(order) else copy(empty(x.shape, x.dtype, order), x)


def view_or_copy(x: Tensor, shape: Shape) -> Tensor:
    return x.try_view(shape) or view_or_copy(make_dense(x), shape)


def convert(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else evaluate("x", dtype, x=x)


def flatten_indices(index: Tensor) -> Tensor:
    return make_dense(view_or_copy(convert(index, "int64"), (index.size,)))


def arange(count: int) -> Tensor:
    numbers = empty((count,), "int64")
    launch_each(Source("indexing.cu", "count_up"), count, numbers, count)
    return numbers


def split_views(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    return [x.along(axis, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def concat(parts: Sequence[Tensor], axis: int = 0, dtype: str | None = None) -> Tensor:
    sizes = [part.shape[axis] for part in parts]
    whole = empty(replace_axis(parts[0].shape, axis, sum(sizes)), dtype or parts[0].dtype)
    for place, part in zip(split_views(whole, sizes, axis), parts, strict=True):
        copy(place, part)
    return whole


def replace_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
