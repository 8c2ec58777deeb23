"""Convolutions and transposed convolutions in one to three dimensions."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from opcheck.cases.space import Calls, Option, Params, Size, Space
from opcheck.core.arrays import Array
from opcheck.core.case import OFF, Arguments
from opcheck.core.operand import Operand
from opcheck.core.tiling import LargeCase, Tile, Tiling, batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Patch, Var, add_patches, arithmetic
from opcheck.reference.ops.common import get_init_scale, get_narrower_float, make_spatial_sizes
from opcheck.reference.ops.products import VALUES
from opcheck.reference.primitives.allowances import or_nan, or_nan_gradient, spread_product
from opcheck.reference.primitives.shapes import pad, stack
from opcheck.reference.primitives.windows import PerAxis, per_axis

# An output of 16 GB, then nine smaller ones: each size's search for a kernel takes memory anew.
AUTOTUNED = LargeCase(
    "autotuned",
    Tiling({"input": Tile()}, tuple(2**32 * (20 - i) // 20 for i in range(10)), autotune=True),
    {"batch": 1, "inputs": 2, "outputs": 32, "height": 62, "width": 66, "gradients": OFF},
    "float32",
)
_WIDE_KERNELS = {
    1: (6, 8, 9, 16, 31, 129),
    2: ((1, 7), (7, 1), 9, 12),
    3: ((3, 1, 1), (1, 3, 3), (4, 5, 7)),
}
# How many outputs each input channel has, where each is a group of its own.
_MULTIPLIERS = {"depthwise": 1, "multiplier": 2, "multiplier_3": 3, "multiplier_8": 8}


def _list_typical_layers(rank: int, transposed: bool) -> tuple[Calls, ...]:
    """Return the layers of common networks, for which libraries have kernels of their own."""
    extents = {1: (32, 65), 2: (8, 9, 14), 3: (4, 5)}[rank]
    image = {"batch": (1, 2)} | dict.fromkeys(make_spatial_sizes(rank), extents)
    wide = dict.fromkeys(("inputs", "outputs"), (8, 16, 32, 64)[: 5 - max(rank, 1 + transposed)])
    depthwise = {"groups": ("depthwise",), "inputs": (8, 16, 24, 32, 48)}
    layers: list[dict[str, Any]] = [
        {**wide, "kernel": (3,), "padding": (1,), "stride": (1, 1, 2)},
        {**wide, "kernel": (1,), "stride": (1, 2)},
        *({**depthwise, "kernel": (3,), "padding": (1,), "stride": (n,)} for n in (1, 2)),
    ]
    if rank < 3:
        layers += [
            {**depthwise, "inputs": (8, 16), "kernel": (5, 7), "padding": (2, 3), "stride": (1, 2)},
            {"kernel": (4,), "stride": (2, 4), "padding": (0, 1), "outputs": (8, 16)},
        ]
    return tuple(image | layer for layer in layers)


def _choose_extents(p: Params, rank: int, transposed: bool) -> list[int]:
    """Return the spatial sizes. One that would leave no output grows to the least valid size."""
    extents = [getattr(p, name) for name in make_spatial_sizes(rank)]
    if p.padding == "same":
        return extents
    options = (p.kernel, p.dilation, 0 if p.padding == "valid" else p.padding, p.stride)
    axes = zip(*(per_axis(option, rank) for option in options), extents, strict=True)
    return [
        max(n, 1 - (d * (k - 1) - 2 * margin) // s if transposed else d * (k - 1) + 1 - 2 * margin)
        for k, d, margin, s, n in axes
    ]


def make_convolution_space(rank: int, transposed: bool) -> Space:
    def per_rank(*values: int) -> tuple[int, ...]:
        return values[-rank:]

    def build(p: Params) -> Arguments | None:
        groups, inputs, outputs = p.groups, p.inputs, p.outputs
        if groups in _MULTIPLIERS:
            groups, inputs, outputs = inputs, 1, _MULTIPLIERS[groups]
        if (p.padding == "same" and p.stride != 1) or (p.mixed and not get_narrower_float(p)):
            return None
        kernel = per_axis(p.kernel, rank)
        weight = Operand(
            (*((groups * inputs, outputs) if transposed else (groups * outputs, inputs)), *kernel),
            "parameter",
            get_narrower_float(p),
            get_init_scale(inputs * math.prod(kernel)),
        )
        given = {"stride": p.stride, "padding": p.padding, "dilation": p.dilation, "groups": groups}
        if transposed and p.output_padding:
            limits = zip(per_axis(p.stride, rank), per_axis(p.dilation, rank), strict=True)
            extra = [max(limit) - 1 for limit in limits]
            if p.output_padding == "last":  # less than the most, and on one axis
                extra = [*[0] * (rank - 1), min(extra[-1], 1)]
            given["output_padding"] = tuple(extra)
            if not any(given["output_padding"]):
                return None
        defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        shape = (p.batch, groups * inputs, *_choose_extents(p, rank, transposed))
        return {
            "input": Operand(shape[not p.batched :]),
            "weight": weight,
            "bias": Operand((groups * outputs,), "parameter") if p.bias else None,
        } | {name: value for name, value in given.items() if value != defaults.get(name)}

    spatial = make_spatial_sizes(rank)
    most = spatial["width"].most // 4 + 1
    sizes = {
        "batch": Size(2, most=most),
        "inputs": Size(3, least=1, most=most),
        "outputs": Size(4, least=1, most=most),
    } | spatial
    paddings = (0, 1, per_rank(1, 0, 2))
    margins = {1: (5, 8), 2: (2, 5, (3, 0)), 3: (2,)}[rank]
    options = {
        # Transposed windows make far more outputs, so their ladders climb with fewer taps.
        "kernel": Option(
            *(2,) * (transposed and rank > 1),
            3,
            1,
            per_rank(1, 3, 2),
            per_rank(2, 1, 5),
            rare=(4, 7) * (rank < 3),
            sweep=(*[2] * (rank > 1 and not transposed), *[5] * (rank == 2), *_WIDE_KERNELS[rank]),
        ),
        "stride": Option(
            1,
            2,
            per_rank(2, 1, 3),
            rare=(4, per_rank(1, 2, 1))[: 1 + (rank > 1)],
            sweep=(*[3] * (rank > 1), 5, 8)[: 4 - rank],
        ),
        "padding": Option(*paddings, rare=(3,), sweep=margins)
        if transposed
        else Option(*paddings, "same", apart=("valid",), rare=(3,), sweep=margins),
        "dilation": Option(
            1,
            per_rank(1, 2, 3),
            rare=(2,),
            sweep={1: (4, 16), 2: (4, (3, 1)), 3: ((2, 1, 1),)}[rank],
        ),
        "groups": Option(
            1, 2, "depthwise", "multiplier", rare=(3,), sweep=(4, 8, "multiplier_3", "multiplier_8")
        ),
        "bias": Option(True, False),
        "batched": Option(True, apart=(False,)),
        "mixed": Option(False, apart=(True,)),
    }
    invalid: dict[str, Callable[[Params], Arguments]] = {
        "channels": lambda p: {"input": Operand((p.batch, p.inputs + 1, *[5] * rank))},
        "bias_size": lambda p: {"bias": Operand((p.outputs + 1,))},
        "groups": lambda p: {"groups": 5},
        "zero_stride": lambda p: {"stride": 0},
    }
    if transposed:
        options["output_padding"] = Option(False, True, sweep=("last",))
        invalid["output_padding"] = lambda p: {"output_padding": 2}
    else:
        invalid["kernel_too_large"] = lambda p: {
            "weight": Operand((p.outputs, p.inputs, *[9] * rank))
        }
    large = batched("input", padding=1) + ((AUTOTUNED,) if rank == 2 and not transposed else ())
    bulk = 2**16 // 2 ** (rank - 1 + transposed)
    typical = _list_typical_layers(rank, transposed)
    return Space(build, sizes, options, VALUES, invalid, bulk, large, typical=typical)


def _find_nonfinite(input: Var) -> Array:
    """Mark samples with a non-finite input, which Winograd, FFT and padded tiles spread about."""
    return np.array(~np.isfinite(input.exact).all(tuple(range(1, input.ndim)), keepdims=True))


def convolve(
    input: Var,
    weight: Var,
    bias: Var | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Var:
    """A sample with a non-finite input may be NaN anywhere, as in Winograd and FFT kernels."""
    if input.ndim < weight.ndim:
        return convolve(input[None], weight, bias, stride, padding, dilation, groups)[0]
    (outputs, inputs, *kernel), rank, batch = weight.shape, weight.ndim - 2, input.shape[0]
    strides, dilations = per_axis(stride, rank), per_axis(dilation, rank)
    reach = [d * (k - 1) for d, k in zip(dilations, kernel, strict=True)]
    if isinstance(padding, str):
        widths = [(r // 2, r - r // 2) if padding == "same" else (0, 0) for r in reach]
    else:
        widths = [(margin, margin) for margin in per_axis(padding, rank)]
    nonfinite = _find_nonfinite(input)
    input, weight, spread = spread_product(input, weight)
    x = pad(input, widths).moveaxis(0, 1)
    weight = or_nan_gradient(weight, np.array(nonfinite.any()))
    windows = [
        [slice(tap * d, n - r + tap * d, step) for tap in range(k)]
        for k, d, step, r, n in zip(kernel, dilations, strides, reach, x.shape[2:], strict=True)
    ]
    columns = stack([x[(..., *window)] for window in product(*windows)], 1)
    extents, terms = columns.shape[3:], inputs * math.prod(kernel)
    filters = weight.reshape(groups, outputs // groups, terms)
    y = filters @ columns.reshape(groups, terms, batch * math.prod(extents))
    y = spread(y).reshape(outputs, batch, *extents).moveaxis(0, 1)
    y = y if bias is None else y + bias.reshape(outputs, *[1] * rank)
    return or_nan(y, nonfinite)


def convolve_transposed(
    input: Var,
    weight: Var,
    bias: Var | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Var:
    """A sample with a non-finite input may be NaN anywhere, as in the convolutions."""
    options = (stride, padding, output_padding, groups, dilation)
    if input.ndim < weight.ndim:
        return convolve_transposed(input[None], weight, bias, *options)[0]
    (inputs, outputs, *kernel), (batch, _, *extents) = weight.shape, input.shape
    rank, nonfinite = len(kernel), _find_nonfinite(input)
    arithmetic().allow_other_terms()
    strides, paddings, extra, dilations = (per_axis(o, rank) for o in (*options[:3], dilation))
    weight = or_nan_gradient(weight, np.array(nonfinite.any()))
    taps = weight.reshape(groups, inputs // groups, outputs * math.prod(kernel)).mT
    x = input.moveaxis(0, 1).reshape(groups, inputs // groups, batch * math.prod(extents))
    columns = (taps @ x).reshape(groups * outputs, math.prod(kernel), batch, *extents)
    spans = [(n - 1) * step + 1 for n, step in zip(extents, strides, strict=True)]
    windows = [
        [slice(tap * d, tap * d + span, step) for tap in range(k)]
        for k, d, step, span in zip(kernel, dilations, strides, spans, strict=True)
    ]
    full = [own[-1].stop + more for own, more in zip(windows, extra, strict=True)]
    patches = [
        Patch((slice(None), ..., *window), columns[:, tap])
        for tap, window in enumerate(product(*windows))
    ]
    y = add_patches(patches, (groups * outputs, batch, *full)).moveaxis(0, 1)
    y = y[(..., *(slice(margin, n - margin) for margin, n in zip(paddings, full, strict=True)))]
    y = y if bias is None else y + bias.reshape(groups * outputs, *[1] * rank)
    return or_nan(y, nonfinite)


for _transposed, _rank in product((False, True), (1, 2, 3)):
    _name = f"conv{'_transpose' * _transposed}{_rank}d"
    _register = op("convolution", make_convolution_space(_rank, _transposed), name=_name, parts=2)
    _register(convolve_transposed if _transposed else convolve)
