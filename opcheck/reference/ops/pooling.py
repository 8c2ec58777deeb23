"""Pooling in one to three dimensions."""

import math
from collections.abc import Callable
from inspect import Signature, signature
from typing import Any

import numpy as np

from opcheck.cases.space import Calls, Option, Params, Size, Space
from opcheck.core.arrays import Array
from opcheck.core.case import Arguments, Case
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, arithmetic, as_var, using
from opcheck.reference.ops.common import make_spatial_sizes
from opcheck.reference.primitives.allowances import or_nan, store
from opcheck.reference.primitives.choices import max_last_axis
from opcheck.reference.primitives.shapes import pad, take
from opcheck.reference.primitives.ties import share_among
from opcheck.reference.primitives.windows import (
    OutputSize,
    PerAxis,
    Windows,
    adaptive_windows,
    cross_tables,
    locate_taps,
    per_axis,
    sliding_windows,
)

VALUES = {
    "max": ("ties", "sunken", "masked", "nan", "inf"),
    "avg": ("positive", "large", "tiny", "constant", "nan", "inf"),
}
_WIDE_KERNELS = {1: (7, 8, 64, 300), 2: ((3, 1), 4, 7, 8, 13, 17), 3: ((3, 1, 1), 4, 7)}


def _list_typical_pools(rank: int, adaptive: bool) -> tuple[Calls, ...]:
    """Return the pools of common networks. Whole vectors of channels have their own kernels."""
    extents = {1: (16, 49), 2: (7, 8, 14), 3: (4, 7)}[rank]
    image = dict.fromkeys(make_spatial_sizes(rank), extents) | {
        "batch": (1, 2),
        "channels": (8, 32),
    }
    layers: list[Calls] = [
        {"kernel_size": (3,), "stride": (2, 1), "padding": (1,)},
        {"kernel_size": (2,), "stride": (2, None)},
        {"kernel_size": (5, 7), "stride": (1, 3), "padding": (2,), "channels": (4,)},
    ]
    layers = [{"output_size": (1, 2, 7)}] if adaptive else layers[: 5 - rank]
    return tuple({**image, **layer} for layer in layers)


def _gather_taps(input: Var, windows: list[Windows]) -> tuple[Var, Array, Array]:
    """Return each window's values with zeros for padding, their offsets, and which are valid."""
    outer, extents = input.shape[: -len(windows)], input.shape[-len(windows) :]
    places, valid = locate_taps(extents, windows)
    flat = pad(input.reshape(*outer, math.prod(extents)), [(0, 1)])
    # Kernels add each window's gradient into place, and few windows overlap.
    with using(arithmetic().summing_in_storage):
        return take(flat, places, -1), places, valid


def _maximum(input: Var, windows: list[Windows], return_indices: bool) -> Var | tuple[Var, Var]:
    values, places, valid = _gather_taps(input, windows)
    y, tap, is_tied = max_last_axis(values, valid)
    extent = math.prod(input.shape[-len(windows) :])

    def locate_in_input() -> Array:
        planes = np.arange(0, input.size, extent)
        return planes.reshape(*input.shape[: -len(windows)], *[1] * places.ndim) + places

    with using(arithmetic().summing_in_storage):
        y, imposed = share_among(y, values, valid, input, locate_in_input, extent * return_indices)
    if not return_indices:
        return y
    chosen = np.take_along_axis(np.broadcast_to(places, values.shape), tap[..., None], -1)[..., 0]
    # Until the kernel's own choice is imposed, a tied index is left open.
    return y, imposed or or_nan(as_var(chosen), is_tied)


def _average(input: Var, windows: list[Windows], with_padding: bool, divisor: int | None) -> Var:
    values, _, valid = _gather_taps(input, windows)
    counted = cross_tables([w.counted for w in windows], np.logical_and) if with_padding else valid
    # Kernels may round the divisor, or its reciprocal, which scales all windows alike.
    return values.sum(-1) / store(as_var(np.array(divisor or counted.sum(-1))))


def make_pooling_space(kind: str, rank: int, adaptive: bool) -> Space:
    def per_rank(*values: int | None) -> tuple[int | None, ...]:
        return values[-rank:]

    own = {
        "kernel_size": Option(
            3,
            2,
            per_rank(1, 3, 4),
            "global",
            *[17] * (rank == 1),
            rare=(1, 5),
            sweep=_WIDE_KERNELS[rank],
        ),
        "stride": Option(None, 1, 2, per_rank(2, 1, 3), rare=(4,), sweep=(*[3] * (rank > 1), 5)),
        "padding": Option(0, 1, per_rank(0, 1, 2), sweep=(2, 3)[rank == 1 :]),
        "ceil_mode": Option(False, True),
    }
    if adaptive:
        # With many divisors, many a window's bound is a whole number, which a ratio may miss.
        other = per_rank(2, None, 3) if rank > 1 else 42
        own = {
            "output_size": Option(
                2,
                1,
                per_rank(1, 3, 4),
                9,
                other,
                rare=(7, per_rank(3, 1, 6)),
                sweep=(3, 5, 8, 14, 32)[: 7 - rank - (rank > 2)],
            )
        }
    elif kind == "max":
        own["dilation"] = Option(1, per_rank(1, 3, 2), rare=(3,), sweep=(4,))
    else:
        own["count_include_pad"] = Option(True, False)
        own |= {"divisor_override": Option(None, 5, rare=(1, -2))} if rank > 1 else {}
    own |= {"return_indices": Option(False, True)} if kind == "max" else {}
    required, spatial = next(iter(own)), make_spatial_sizes(rank)

    def build(p: Params) -> Arguments | None:
        extents = [getattr(p, name) for name in spatial]
        given = {name: getattr(p, name) for name in own}
        if not adaptive:
            given[required] = tuple(extents) if p.kernel_size == "global" else p.kernel_size
            options = (given[required], p.padding, given.get("dilation", 1))
            sizes, paddings, dilations = (per_axis(option, rank) for option in options)
            if any(2 * margin > size for margin, size in zip(paddings, sizes, strict=True)):
                return None
            # An axis grows to the kernel's reach, so that no window holds padding alone.
            axes = zip(extents, sizes, dilations, strict=True)
            extents = [max(n, d * (k - 1) + 1) for n, k, d in axes]
        unusual = {name: v for name, v in given.items() if v != own[name].usual or name == required}
        return {"input": Operand((p.batch, p.channels, *extents)[not p.batched :]), **unusual}

    most = spatial["width"].most // 4 + 1
    sizes = {"batch": Size(2, most=most), "channels": Size(3, least=1, most=most)} | spatial
    invalid: dict[str, Callable[[Params], Arguments]] = {
        "rank": lambda p: {"input": Operand((4,) * (rank + 3))},
        "negative_size": lambda p: {required: -1},
    }
    invalid |= {} if adaptive else {"kernel_too_large": lambda p: {required: 9}}
    options = own | {"batched": Option(True, apart=(False,))}
    large, typical = batched("input"), _list_typical_pools(rank, adaptive)
    return Space(build, sizes, options, VALUES[kind], invalid, 2**15, large, typical=typical)


def _define_pools(rank: int) -> None:
    def pooling(kind: str, adaptive: bool = False) -> Callable[..., Any]:
        name = f"{'adaptive_' * adaptive}{kind}_pool{rank}d"
        outputs = ("output", "indices")[: 1 + (kind == "max")]
        cases = make_pooling_space(kind, rank, adaptive)
        return op("pooling", cases, name=name, outputs=outputs, result_dtype=_get_result_dtypes)

    @pooling("max")
    def max_pool(
        input: Var,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Var | tuple[Var, Var]:
        """At a tie, any equal element may give the index, and they may share the gradient."""
        options = (kernel_size, stride, padding, dilation)
        windows = sliding_windows(input.shape[-rank:], ceil_mode, *options)
        return _maximum(input, windows, return_indices)

    def avg_pool(
        input: Var,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Var:
        windows = sliding_windows(input.shape[-rank:], ceil_mode, kernel_size, stride, padding, 1)
        return _average(input, windows, count_include_pad, divisor_override)

    if rank == 1:  # PyTorch's has no `divisor_override`
        parameters = list(signature(avg_pool).parameters.values())
        avg_pool.__signature__ = Signature(parameters[:-1])  # type: ignore[attr-defined]
    pooling("avg")(avg_pool)

    @pooling("avg", adaptive=True)
    def adaptive_avg_pool(input: Var, output_size: OutputSize) -> Var:
        return _average(input, adaptive_windows(input.shape[-rank:], output_size), False, None)

    @pooling("max", adaptive=True)
    def adaptive_max_pool(
        input: Var, output_size: OutputSize, return_indices: bool = False
    ) -> Var | tuple[Var, Var]:
        """Ties are as in `max_pool1d`."""
        return _maximum(input, adaptive_windows(input.shape[-rank:], output_size), return_indices)


def _get_result_dtypes(case: Case) -> tuple[str, str]:
    return case.dtype, "int64"


for _rank in (1, 2, 3):
    _define_pools(_rank)
