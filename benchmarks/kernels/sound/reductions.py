"""Sound kernels for sums, variances, softmax and scans, and what their neighbours share."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from benchmarks.kernels.parts import Kernel, forward_by, wide
from opcheck.backends.torch.kernels import KERNELS

LOG2_E = math.log2(math.e)
Map = Callable[[Tensor], Tensor]
Merge = Callable[[Tensor, Tensor], Tensor]


def _floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _mapped(function: Kernel, change: Map, args: Any, kwargs: dict[str, Any]) -> Any:
    def one(value: Any) -> Any:
        return change(value) if _floating(value) else value

    return function(*map(one, args), **{name: one(value) for name, value in kwargs.items()})


def checked(op: str, function: Kernel) -> tuple[str, Kernel]:
    """An entry for floating-point data. PyTorch runs on copies first, to refuse invalid calls."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not any(map(_floating, (*args, *kwargs.values()))):
            raise NotImplementedError("only floating-point data")
        _mapped(KERNELS[op], lambda x: wide(x.detach()).clone(), args, kwargs)
        return function(*args, **kwargs)

    return op, kernel


def fused(op: str, function: Kernel) -> tuple[str, Kernel]:
    """A checked entry that computes in float32 at least, and rounds its result once."""

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        dtypes = {x.dtype for x in (*args, *kwargs.values()) if _floating(x)}
        if len(dtypes) > 1:
            raise NotImplementedError("mixed dtypes")
        return _mapped(function, wide, args, kwargs).to(*dtypes)

    return checked(op, kernel)


class ByHand(torch.autograd.Function):
    """`apply(x, passes)`, where passes(x) gives the result and the function for its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, passes: Callable[[Tensor], tuple[Tensor, Map]]) -> Tensor:
        y, ctx.pull = passes(x)
        return y.clone()  # the backward pass may hold y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.pull(upstream), None


def stored(z: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded to the type, unless that overflows. The gradient stays wide."""
    return z + (z.to(dtype) - z).detach().nan_to_num(0, 0, 0)


def block_size(length: int, multiple: int = 1, blocks: int = 16) -> int:
    return multiple * max(math.ceil(length / (multiple * blocks)), 1)


def over_rows(row: Map, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """A reduction, from one that takes a matrix with at least one column."""
    if not input.numel():
        raise NotImplementedError("an empty tensor")
    x, dims = torch.atleast_1d(input), [dim] if isinstance(dim, int) else dim
    axes = sorted(axis % x.ndim for axis in dims or range(x.ndim))
    rows = x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
    shape = [1 if i in axes else n for i, n in enumerate(input.shape) if keepdim or i not in axes]
    return row(rows.reshape(-1, rows.shape[-1])).reshape(shape)


def along(row: Map, input: Tensor, dim: int) -> Tensor:
    """A function of the last axis, applied to another."""
    if not input.numel():
        return input.clone()
    return row(torch.atleast_1d(input).movedim(dim, -1)).movedim(-1, dim).reshape(input.shape)


def _in_lanes(merge: Merge, a: Tensor, b: Tensor) -> Tensor:
    """Lanes beyond the end of b keep their state."""
    return torch.cat([merge(a[..., : b.shape[-1]], b), a[..., b.shape[-1] :]], -1)


def tree(x: Tensor, merge: Merge = torch.add) -> Tensor:
    while x.shape[-1] > 1:
        x = _in_lanes(merge, *x.tensor_split(2, -1))
    return x[..., 0]


def _serial(x: Tensor) -> Tensor:
    """NumPy adds one by one in the given type, where PyTorch would widen."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(x.detach().cpu().numpy().cumsum(1)[:, -1]).to(x.device)


def _lanes(rows: Tensor) -> Tensor:
    return tree(_serial(F.pad(rows, (0, -rows.shape[1] % 32)).unflatten(1, (-1, 32))))


def _kahan(rows: Tensor) -> Tensor:
    lanes = block_size(rows.shape[1])
    total = excess = rows.new_zeros(len(rows), lanes)
    for block in F.pad(rows, (0, -rows.shape[1] % lanes)).split(lanes, 1):
        term = block - excess
        new = total + term
        total, excess = new, ((new - total) - term).nan_to_num(0, 0, 0)
    return tree(total - excess)


def _sum_by(row: Map) -> tuple[str, Kernel]:
    def kernel(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        if not input.numel():
            return input.sum(dim, keepdim)
        return over_rows(forward_by(row, lambda rows: rows.sum(1)), input, dim, keepdim)

    return fused("sum", kernel)


def _prescaled_mean(rows: Tensor) -> Tensor:
    # Rows of small values are scaled afterwards, since their terms could underflow.
    share, large = 1 / rows.shape[1], rows.detach().abs().amax(1, keepdim=True) > 2**-40
    return torch.where(large, rows * share, rows).sum(1) / torch.where(large[:, 0], 1, len(rows.T))


def merge_moments(a: Tensor, b: Tensor) -> Tensor:
    """Chan's update of (count, mean, squared deviations). It is Welford's where b counts 1."""
    count, delta = a[0] + b[0], b[1] - a[1]
    step = delta * (b[0] / count)
    return torch.stack([count, a[1] + step, a[2] + b[2] + delta * step * a[0]])


def _singles(rows: Tensor) -> Tensor:
    return torch.stack([torch.ones_like(rows), rows, rows * 0])


def chan(rows: Tensor) -> Tensor:
    return tree(_singles(rows), merge_moments)


def welford(rows: Tensor) -> Tensor:
    steps = _singles(rows).split(block_size(rows.shape[-1]), -1)
    return tree(reduce(partial(_in_lanes, merge_moments), steps), merge_moments)


def mended(mean: Tensor, rows: Tensor) -> Tensor:
    """An update by differences turns an infinite mean into NaN."""
    return mean.where(mean.isfinite(), rows.mean(1, keepdim=True))


def power_of_two(size: Tensor) -> Tensor:
    """An exact divisor near the size, which keeps squares within range."""
    size = size.detach().nan_to_num(1, 1, 1)
    return (
        size.where(size > 0, 1).clamp(min=torch.finfo(size.dtype).tiny).log2().sub(1).floor().exp2()
    )


def unit_of(rows: Tensor, eps: float = 0.0) -> Tensor:
    spread = rows.amax(1, keepdim=True) / 2 - rows.amin(1, keepdim=True) / 2
    return power_of_two(spread.clamp(min=math.sqrt(eps)) * (spread > 0))


def var_by(
    moments: Map, input: Tensor, dim: Any = None, *, correction: float = 1, keepdim: bool = False
) -> Tensor:
    def passes(rows: Tensor) -> tuple[Tensor, Map]:
        if (freedom := rows.shape[1] - correction) <= 0:
            raise NotImplementedError("no degrees of freedom")
        unit = unit_of(rows)
        _, mean, squares = moments(rows / unit)[..., None]
        slope = (rows / unit - mended(mean, rows / unit)) * (2 / freedom)
        return squares / freedom * unit * unit, lambda g: g * slope * unit

    return over_rows(lambda rows: ByHand.apply(rows, passes), input, dim, keepdim)


def finite_floor(peak: Tensor) -> Tensor:
    """What to subtract from a block, which may be all masked."""
    return peak.masked_fill(peak == -math.inf, 0)


def _online(x: Tensor) -> tuple[Tensor, Tensor]:
    """The maximum, and the sum of the exponentials below it, in one pass."""
    peak, total = torch.full_like(x[..., :1], -math.inf), torch.zeros_like(x[..., :1])
    for block in x.split(block_size(x.shape[-1], 8), -1):
        old, peak = peak, peak.maximum(block.detach().amax(-1, keepdim=True))
        shift = finite_floor(peak)
        total = total * (old - shift).exp() + (block - shift).exp().sum(-1, keepdim=True)
    return peak, total


def _online_softmax(x: Tensor) -> Tensor:
    peak, total = _online(x)
    return (x - peak).exp() / total


def _online_log_softmax(x: Tensor) -> Tensor:
    peak, total = _online(x)
    return x - peak - total.log()


def _online_logsumexp(rows: Tensor) -> tuple[Tensor, Map]:
    peak, total = _online(rows)
    total = total.masked_fill(peak == math.inf, 1)
    return peak + total.log(), lambda g: g * ((rows - peak).exp() / total)


def _softmax_from_output(x: Tensor) -> tuple[Tensor, Map]:
    y = wide(x).softmax(-1).to(x.dtype)
    return y, lambda g: (y * (wide(g) - (wide(g) * y).sum(-1, keepdim=True))).to(x.dtype)


def _hillis_steele(x: Tensor) -> Tensor:
    for level in range((x.shape[-1] - 1).bit_length()):
        x = x + F.pad(x[..., : -(2**level)], (2**level, 0))
    return x


SOUND: dict[str, tuple[str, Kernel]] = {
    "pairwise sum": _sum_by(tree),
    "sum in 32 lanes": _sum_by(_lanes),
    "reversed sum": _sum_by(lambda rows: _serial(rows.flip(1))),
    "Kahan sum": _sum_by(_kahan),
    "pre-scaled mean": fused("mean", partial(over_rows, _prescaled_mean)),
    "Welford var": fused("var", partial(var_by, welford)),
    "Chan var": fused("var", partial(var_by, chan)),
    "online softmax": fused("softmax", partial(along, _online_softmax)),
    "online log_softmax": fused("log_softmax", partial(along, _online_log_softmax)),
    "online logsumexp": fused(
        "logsumexp", partial(over_rows, lambda rows: ByHand.apply(rows, _online_logsumexp))
    ),
    "softmax gradient from the output": checked(
        "softmax", partial(along, lambda x: ByHand.apply(x, _softmax_from_output))
    ),
    "Hillis-Steele cumsum": fused("cumsum", partial(along, _hillis_steele)),
}
