"""Turns a user's floating-point values into hard ones. Each pattern is aimed at one kind of fault.

A kernel may rely on structure that its reference does not ask for, such as equal halves in a table
of cosines. So tensors with a known structure get only the patterns that keep it, or none.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from opcheck.cases.data import make_rng
from opcheck.cases.given_space import DISTINCT
from opcheck.cases.values import OFFSET
from opcheck.core.dtypes import FLOAT_DTYPES, FORMATS, read_format

# How far a row of probabilities may be from adding up to 1, in the coarsest dtype.
_SUM_TOLERANCE = 0.02
# Below the finite numbers that kernels use for minus infinity, such as -5e4.
_DEPTH = 2.0**17
# The scores of two such tensors lie near that depth.
_OPPOSED = 2.0**7
# In unit roundoffs, far more than the rounding error of a score.
_LEAD = 32
_SAMPLE = 2**16
# The types of float8 data. That of scales has neither a sign nor a zero.
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Pattern:
    """A way to change a tensor.

    change: takes its values in float32 or float64, and the name of its own dtype.
    words: say what was done, with {} for the tensor's name.
    needs: a regular expression that one of the reference's ATen calls must match.
    is_long: a fault may show only along a long axis.
    shifts: it moves the values far from zero. A sound kernel may round a mean or a logsumexp
        there, and then errs as if its inputs had been rounded.
    dtypes: those of the tensors that it suits. is_rare: it is tried from `standard` on.
    """

    change: Callable[[Tensor, str], Tensor]
    words: str
    needs: str = ""
    is_long: bool = False
    shifts: bool = False
    dtypes: tuple[str, ...] = FLOAT_DTYPES
    is_rare: bool = False


def is_normalised(x: Tensor) -> bool:
    """True if the first row holds probabilities, or their logarithms."""
    if not (x.is_floating_point() and x.itemsize > 1 and x.ndim and x.numel()):
        return False
    row = x[(0,) * (x.ndim - 1)].float()
    return any(p.min() >= 0 and abs(p.sum() - 1) < _SUM_TOLERANCE for p in (row, row.exp()))


def sort_tensors(tensors: Mapping[str, Tensor]) -> tuple[list[str], list[str], bool]:
    """Name the tensors that may take any values and those that may take zeros, largest first.

    One of a single sign may be a gate or a scale, and keeps its sign. The flag tells that all are
    such, as from `torch.rand`, so that the largest has been taken for data all the same.
    """
    names = sorted(tensors, key=lambda name: -tensors[name].numel())
    samples = {name: _sample(tensors[name]) for name in names if not _has_structure(tensors[name])}
    signed = [name for name, x in samples.items() if x.min() < 0 < x.max()]
    # A table of sines comes close to 1, and does not pass it.
    tables = [name for name in signed if 0.9 < samples[name].abs().max() <= 1]
    free = [name for name in signed if name not in tables] or signed[:1] or [*samples][:1]
    zeroable = [name for name in samples if name in free or name not in tables]
    return (
        free,
        zeroable + [name for name in names if _are_probabilities(tensors[name])],
        not signed,
    )


def _are_probabilities(x: Tensor) -> bool:
    return is_normalised(x) and x.shape[-1] > 2 and bool(x.min() >= 0)


def _has_structure(x: Tensor) -> bool:
    """True for a number, a mask, or a tensor that is normalised, symmetric or much of it zero."""
    if x.numel() < 2 or is_normalised(x):
        return True
    sample = x.flatten()[:_SAMPLE].float()
    if not sample.abs().max() < torch.finfo(x.dtype).max / 2 or sample.min() == sample.max():
        return True
    if x.ndim < 2:
        return False
    matrix = x[(0,) * (x.ndim - 2)]
    norms = matrix[:4].float().norm(dim=-1)
    is_symmetric = len(matrix) == x.shape[-1] and torch.equal(matrix, matrix.mT)
    return (
        is_symmetric or _is_mostly_zero(matrix) or bool(((norms - 1).abs() < _SUM_TOLERANCE).all())
    )


def _is_mostly_zero(matrix: Tensor) -> bool:
    return bool(matrix.numel() > 8 and 3 * matrix.count_nonzero() <= 2 * matrix.numel())


def _sample(x: Tensor) -> Tensor:
    """Return about `_SAMPLE` elements from all over the tensor."""
    return x.flatten()[:: x.numel() // _SAMPLE | 1].float()


def find_spread(x: Tensor) -> float:
    """Return the power of two nearest to the standard deviation."""
    spread = _sample(x).std(correction=0).nan_to_num(0, 0, 0)
    return float(spread.log2().round().exp2()) or 1.0


def _offset(x: Tensor, dtype: str) -> Tensor:
    return x + OFFSET[dtype] * find_spread(x)


def _plant_zeros(x: Tensor, dtype: str) -> Tensor:
    """Put one zero in each row. With two, a product's gradient would be zero throughout."""
    y = x.where(x.abs() > x.abs().amin(-1, keepdim=True), 0)
    return y / y.sum(-1, keepdim=True) if _are_probabilities(x) else y


def _zero_rows(x: Tensor, dtype: str) -> Tensor:
    """Zero the first index of the first axis, and the last row: a whole group, and a lone row."""
    y = x.clone(memory_format=torch.contiguous_format)
    if len(y) > 2:
        y[0] = 0
    y.view(-1, y.shape[-1])[-1] = 0
    return y


def _tie(x: Tensor, dtype: str) -> Tensor:
    """Round away from zero to few levels, which keeps signs and order."""
    step, top = find_spread(x) / 2, float(_sample(x).abs().max())
    levels = (x.abs() / step).ceil().clamp(max=max(0.75 * top // step, 1))
    return levels * step * x.sign()


def _nearly_tie(x: Tensor, dtype: str) -> Tensor:
    """Part tied values by a unit or two in the last place, which a narrower compare misses."""
    tied, step = _tie(x, dtype), find_spread(x) / 2
    places = ((x.abs() - tied.abs()) * (4 / step)).floor().clamp(-4, 4)
    return tied * (1 + places * 2 * FORMATS[dtype].unit)


def _sink(x: Tensor, dtype: str) -> Tensor:
    return x - min(_DEPTH, FORMATS[dtype].largest * 7 / 8) * _stagger(x, x.ndim, dtype)


def _stagger(x: Tensor, axes: int, dtype: str) -> Tensor:
    """Return factors that are greater past the first index of each of the leading axes.

    Far from zero, 16 bits do not tell ordinary scores apart. With these, the first clearly leads.
    """
    steps = x.new_zeros(*x.shape[:axes], *[1] * (x.ndim - axes))
    for axis in range(axes):
        steps.movedim(axis, 0)[1:] += 1
    return 1 + steps * _LEAD * FORMATS[dtype].unit


def _mask(x: Tensor, dtype: str) -> Tensor:
    """Mask a block that leads along every axis, and leave each line a finite number."""
    y = x.clone()
    y[tuple(slice(n * 3 // 4 or 1) for n in y.shape)] = -torch.inf
    return y


def _mask_tail(x: Tensor, dtype: str) -> Tensor:
    axes = list(range(x.ndim))
    return _mask(x.flip(axes), dtype).flip(axes)


def _raise_last(x: Tensor, dtype: str) -> Tensor:
    """By chance, the tail of a long row holds no maximum."""
    y, step = x.clone(), _LEAD * find_spread(x)
    for axis in range(x.ndim):
        y.movedim(axis, 0)[-1:] += step
    return y


def _spread_out(x: Tensor, dtype: str) -> Tensor:
    """A longer axis repeats the user's values, so that each of its blocks holds the maximum."""
    factors = make_rng(DISTINCT).uniform(0.5, 1, x.shape)
    return x * torch.as_tensor(factors).to(x)


def _level(x: Tensor, dtype: str) -> Tensor:
    return torch.full_like(x, 0.7 * find_spread(x))


def _centre(x: Tensor, dtype: str) -> Tensor:
    return (x - _sample(x).mean()) / find_spread(x)


def _make_subnormal(x: Tensor, dtype: str) -> Tensor:
    tiny = read_format(dtype).tiny
    return (x * (tiny / 2 / find_spread(x))).clamp(-0.75 * tiny, 0.75 * tiny)


def _saturate(x: Tensor, dtype: str) -> Tensor:
    largest = read_format(dtype).largest
    return (x * (largest / 2 / find_spread(x))).clamp(-largest, largest)


def oppose(x: Tensor, sign: int, dtype: str) -> Tensor:
    """Move one of two tensors whose products are to lie far below zero, and yet fit the dtype."""
    shift = min(_OPPOSED, math.sqrt(FORMATS[dtype].largest / 2 / x.shape[-1]))
    return x + shift if sign > 0 else x - shift * _stagger(x, x.ndim - 1, dtype)


_ALL = (*FLOAT_DTYPES, *FLOAT8)
RANKS = r"(?<!soft)max|min|sort|topk|kthvalue|median"
_SUMS = r"sum|mean|var|std|norm|softmax|dist|pool|conv|mm\b|mv\b|dot"
# A running maximum, or the exponentials that it is kept for. A clamp is neither.
TAKES_MAXIMA = r"(?<!clamp_)(max|min)(?!imum)|exp|sort|topk"
ADDS_UP = rf"{_SUMS}|_add|_bag|index_put"
# Calls that whole numbers would saturate, tie or leave the domain of.
NOT_LINEAR = rf"{RANKS}|exp(?!and)|softmax|log|sigmoid|tanh|attention|linalg_(?!vector)|cholesky|::"
PATTERNS = {
    "offset": Pattern(
        _offset, "{} has a mean far above its spread", _SUMS, is_long=True, shifts=True
    ),
    "zeros": Pattern(_plant_zeros, "each row of {} has a zero", dtypes=_ALL),
    "zero_rows": Pattern(_zero_rows, "{} has rows of zeros", dtypes=_ALL),
    "ties": Pattern(_tie, "{} has few distinct values", dtypes=_ALL),
    "near": Pattern(_nearly_tie, "values of {} differ only in their last bits", RANKS),
    "sunken": Pattern(_sink, "all of {} lies far below zero", TAKES_MAXIMA, shifts=True),
    "masked": Pattern(
        _mask, "{} has a block of -inf that leads along every axis", TAKES_MAXIMA, is_long=True
    ),
    "masked_tail": Pattern(
        _mask_tail,
        "{} has a block of -inf that ends every axis",
        TAKES_MAXIMA,
        is_long=True,
        is_rare=True,
    ),
    "last_leads": Pattern(
        _raise_last,
        "{} is greatest at the end of every axis",
        TAKES_MAXIMA,
        is_long=True,
        shifts=True,
        is_rare=True,
    ),
    DISTINCT: Pattern(
        _spread_out, "the values of {} do not repeat", TAKES_MAXIMA, is_long=True, is_rare=True
    ),
    "all_zeros": Pattern(
        lambda x, _: torch.zeros_like(x), "all of {} is zero", dtypes=_ALL, is_rare=True
    ),
    "constant": Pattern(_level, "all values of {} are equal", shifts=True, is_rare=True),
    "negative": Pattern(lambda x, _: -x.abs(), "{} has no positive value", RANKS, is_rare=True),
    "signed": Pattern(_centre, "{} has values of both signs", dtypes=_ALL),
    "subnormal": Pattern(_make_subnormal, "{} has subnormal codes", dtypes=FLOAT8),
    "saturated": Pattern(_saturate, "{} has the largest codes of its type", dtypes=FLOAT8),
}
