"""Embedding tables."""

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import arange, concat, fill
from opcheck.backends.cupy.autograd import Gradient, record_vjps
from opcheck.backends.cupy.formulas import assign, evaluate, reduce_sum
from opcheck.backends.cupy.indexing import (
    NO_INDEX,
    Segments,
    bincount,
    gather,
    scatter_add,
    search_sorted,
    segment_argmax,
    segment_sum,
    take_slices,
)
from opcheck.backends.cupy.ops.arguments import need, need_shape
from opcheck.backends.cupy.ops.pointwise import mul, where
from opcheck.backends.cupy.ops.selection import check_indices
from opcheck.backends.cupy.ops.shape import reshape
from opcheck.backends.cupy.sparse import SparseTensor
from opcheck.backends.cupy.tensor import Tensor, empty, get_compute_dtype

_MODES = ("sum", "mean", "max")


def _find_padding_row(weight: Tensor, padding_idx: int | None) -> int:
    need(weight.ndim == 2, "the weight must be a matrix")
    rows = weight.shape[0]
    need(padding_idx is None or -rows <= padding_idx < rows, f"padding_idx must lie below {rows}")
    return NO_INDEX if padding_idx is None else padding_idx % rows


def _divide_by_counts(x: Tensor, counts: Tensor, dtype: str) -> Tensor:
    return evaluate("x / larger(n, T(1))", dtype, x=x, n=counts)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    index, padding = check_indices(input), _find_padding_row(weight, padding_idx)
    rows = weight.shape[0]
    need(not (sparse and scale_grad_by_freq), "a sparse gradient cannot be scaled by frequency")
    if max_norm is not None:
        assign(
            "const T cut = most / (pow(total, 1 / p) + T(1e-7)); y = used && cut < 1 ? x * cut : x",
            {"y": weight},
            total=reduce_sum("pow(fabs(x), p)", [1], x=weight, p=norm_type),
            x=weight,
            used=bincount(index, rows)[:, None],
            p=norm_type,
            most=max_norm,
        )

    def vjp(g: Tensor) -> Gradient:
        if sparse:
            real = evaluate("row != padding", "bool", row=index, padding=padding)[:, None]
            values = evaluate("real ? g : 0", g.dtype, g=g, real=real)
            return SparseTensor(weight.shape, values, index)
        dtype = get_compute_dtype(g.dtype) if scale_grad_by_freq else g.dtype
        total = scatter_add(g, index, rows, dtype=dtype)
        if padding != NO_INDEX:
            fill(total[padding], 0)
        if scale_grad_by_freq:
            return _divide_by_counts(total, bincount(index, rows)[:, None], g.dtype)
        return total

    y = record_vjps(take_slices(weight, index), (weight, vjp))
    return reshape(y, (*input.shape, weight.shape[1]))


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    need(mode in _MODES, f"mode must be one of {', '.join(_MODES)}")
    need(
        input.ndim == (1 if offsets else 2), "the input must be a matrix, or a vector with offsets"
    )
    index, count, dtype = check_indices(input), input.size, weight.dtype
    terms = embedding(index, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    if offsets:
        firsts = check_indices(offsets)[: offsets.size - include_last_offset]
        starts = concat([firsts, fill(empty((1,), "int64"), count)])
    else:
        starts = evaluate("a * b", "int64", a=arange(input.shape[0] + 1), b=input.shape[1])
    numbers, padding = arange(count + 1), _find_padding_row(weight, padding_idx)
    picks = evaluate("row == padding ? -1 : j", "int64", row=index, padding=padding, j=numbers[:-1])
    bags = Segments(starts, picks)
    if per_sample_weights:
        need(mode == "sum", "per_sample_weights need the mode sum")
        need_shape(per_sample_weights, input.shape, "per_sample_weights")
        real = evaluate("pick >= 0", "bool", pick=picks[:, None])
        terms = mul(where(real, terms, 0), reshape(per_sample_weights, (count, 1)))

    def per_pick(x: Tensor) -> Tensor:
        return take_slices(x, search_sorted(starts[1:], numbers[1:]))

    if mode == "max":
        best = segment_argmax(terms, bags)
        row = evaluate("best < 0 ? count : best", "int64", best=best, count=count)
        y = gather(concat([terms, fill(empty((1, weight.shape[1]), dtype), 0)]), 0, row)

        def vjp(g: Tensor) -> Tensor:
            won = evaluate("best == j", "bool", best=per_pick(best), j=numbers[:-1, None])
            return evaluate("won ? g : 0", dtype, g=per_pick(g), won=won)

        return record_vjps(y, (terms, vjp))
    y = record_vjps(
        segment_sum(terms, bags, dtype=get_compute_dtype(dtype) if mode == "mean" else ""),
        (terms, lambda g: evaluate("pick < 0 ? 0 : g", dtype, g=per_pick(g), pick=picks[:, None])),
    )
    if mode == "sum":
        return y
    sizes = segment_sum(fill(empty((), y.dtype), 1).broadcast((count, 1)), bags)
    means = _divide_by_counts(y, sizes, dtype)
    return record_vjps(means, (y, lambda g: _divide_by_counts(g, sizes, sizes.dtype)))


KERNELS: dict[str, Kernel] = {"embedding": embedding, "embedding_bag": embedding_bag}
