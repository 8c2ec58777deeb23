"""How each ATen operation rounds, by name. Others are decomposed into these by PyTorch's table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opcheck.reference.engine import Value, Var, arithmetic, as_var
from opcheck.reference.ops import OPS
from opcheck.reference.primitives import choices, functions
from opcheck.reference.primitives.softmax import log_softmax, logsumexp, softmax

Dims = int | Sequence[int] | None


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They make no new number.
MOVES = _names("""
    abs neg clone cat stack flip roll repeat repeat_interleave index index_select gather take
    embedding where masked_fill masked_select masked_scatter index_fill index_copy tril triu
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d scatter slice_scatter select_scatter diagonal_scatter
    as_strided_scatter slice_backward select_backward diagonal_backward diag_embed im2col
    pixel_shuffle pixel_unshuffle channel_shuffle upsample_nearest1d upsample_nearest2d
    upsample_nearest3d nan_to_num copysign zero eye zeros ones zeros_like ones_like new_zeros
    new_ones empty empty_like empty_strided empty_permuted new_empty new_empty_strided
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    masked_scatter_backward _efficientzerotensor lift_fresh_copy fill full full_like new_full
    scalar_tensor
""")
# Each element of the result is rounded once.
ROUNDED = _names("arange linspace logspace")
# The result jumps, so they are computed where replays stray further.
STEPS = _names("floor ceil round trunc sign sgn heaviside floor_divide")
# They pick among values, and any of several equal ones is right.
RANKS = _names("""
    amax amin aminmax max min argmax argmin topk sort kthvalue median nanmedian cummax cummin
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
""")
# They pick a side, on which a backward pass then branches.
KINKS = _names("relu maximum minimum fmax fmin clamp clamp_min clamp_max")
# Sums of products of one element from each floating-point operand.
PRODUCTS = _names("mm bmm addbmm mv dot vdot _trilinear convolution convolution_backward")
SUMS = _names("""
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward
    sum cumsum trace put index_add scatter_add index_put _index_put_impl _unsafe_index_put
    embedding_dense_backward unfold_backward col2im max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
""")
# Sums whose terms have weights of about one over their number.
AVERAGES = _names("""
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
""")


def _dims(dim: Dims) -> Any:
    """To ATen, no axes mean all of them."""
    return dim if isinstance(dim, int) else tuple(dim or ()) or None


def _div(a: Value, b: Value, rounding_mode: str | None = None) -> Var:
    quotient = as_var(a) / b
    if rounding_mode is None:
        return quotient
    return choices.apply_step(np.floor if rounding_mode == "floor" else np.trunc, quotient)


def _mean(x: Var, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Var:
    return x.sum(_dims(dim), keepdim) / x.count(_dims(dim))


def _var(x: Var, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Var:
    correction = 1 if correction is None else correction
    return OPS["var"].maths(input=x, dim=_dims(dim), correction=correction, keepdim=keepdim)


def _prod(x: Var, dim: int | None = None, keepdim: bool = False, dtype: object = None) -> Var:
    """Its relative errors add up as those of a sum do."""
    samples = x.samples.prod(tuple(axis + 1 for axis in x.axes(dim)), keepdims=True)
    rounded = arithmetic().round_sum(samples, lambda: samples[:1] ** 2, x.count(dim))
    return Var(rounded).as_reduced(dim, keepdim)


def _of_catalogue(name: str, *parameters: str) -> Callable[..., Var]:
    def maths(*args: Any, **kwargs: Any) -> Var:
        return OPS[name].maths(**dict(zip(("input", *parameters), args, strict=False)), **kwargs)

    return maths


# The reference's own maths, with ATen's arguments.
MATHS: dict[str, Callable[..., Var]] = {
    "add": lambda a, b, alpha=1: as_var(a) + as_var(b) * alpha,
    "sub": lambda a, b, alpha=1: as_var(a) - as_var(b) * alpha,
    "rsub": lambda a, b, alpha=1: as_var(b) - as_var(a) * alpha,
    "mul": lambda a, b: as_var(a) * b,
    "div": _div,
    "remainder": lambda a, b: as_var(a) - _div(a, b, "floor") * b,
    "fmod": lambda a, b: as_var(a) - _div(a, b, "trunc") * b,
    "pow": lambda a, b: functions.power(as_var(a), as_var(b)),
    "maximum": choices.maximum,
    "minimum": choices.minimum,
    "clamp": lambda x, min=None, max=None: choices.clamp(x, min, max),
    "clamp_min": choices.maximum,
    "clamp_max": choices.minimum,
    "relu": choices.relu,
    "mean": _mean,
    "var": _var,
    "prod": _prod,
    "_softmax": lambda x, dim, half_to_float: softmax(x, dim),
    "_log_softmax": lambda x, dim, half_to_float: log_softmax(x, dim),
    "logsumexp": lambda x, dim, keepdim=False: logsumexp(x, _dims(dim), keepdim),
    "gelu": _of_catalogue("gelu"),
    "softplus": _of_catalogue("softplus", "beta", "threshold"),
    **{
        name: getattr(functions, name)
        for name in _names("""
            sqrt rsqrt reciprocal exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh
            cosh tanh asinh acosh atanh erf erfinv lgamma digamma sigmoid hypot
        """)
    },
}
# By its `reduce` argument, the operation whose rule `scatter_reduce` and `scatter` follow.
SCATTERS = {"sum": "sum", "add": "sum", "amax": "amax", "amin": "amin"}
