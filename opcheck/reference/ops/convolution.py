"""Convolutions in one to three dimensions."""

import math
from itertools import product

import numpy as np

from opcheck.case import Arguments, Operand
from opcheck.cases.space import InvalidCalls, Option, Params, Size, Space
from opcheck.dtypes import Shape
from opcheck.reference.choices import no_gradient_at, or_nan
from opcheck.reference.definition import op
from opcheck.reference.engine import Var
from opcheck.reference.ops.products import VALUES, other_float, weight_scale
from opcheck.reference.shapes import pad, stack

PerAxis = int | tuple[int, ...]


def per_axis(value: PerAxis, rank: int) -> Shape:
    return (value,) * rank if isinstance(value, int) else value


def convolution_space(rank: int) -> Space:
    spatial = dict(list({"depth": 3, "height": 5, "width": 7}.items())[-rank:])

    def uneven(*values: int) -> tuple[int, ...]:
        return values[-rank:]

    def build(p: Params) -> Arguments | None:
        groups, inputs, outputs = p.groups, p.inputs, p.outputs
        if groups in ("depthwise", "multiplier"):
            groups, inputs, outputs = inputs, 1, 1 if p.groups == "depthwise" else 2
        kernel, extents = per_axis(p.kernel, rank), [getattr(p, name) for name in spatial]
        if (p.padding == "same" and p.stride != 1) or (p.mixed and not other_float(p)):
            return None
        if p.padding != "same":
            # An axis shorter than the kernel's reach grows to the shortest valid length.
            margins = per_axis(0 if p.padding == "valid" else p.padding, rank)
            reaches = zip(kernel, per_axis(p.dilation, rank), margins, extents, strict=True)
            extents = [max(n, d * (k - 1) + 1 - 2 * margin) for k, d, margin, n in reaches]
        weight = Operand(
            (groups * outputs, inputs, *kernel),
            "parameter",
            other_float(p) if p.mixed else None,
            weight_scale(inputs * math.prod(kernel)),
        )
        given = {"stride": p.stride, "padding": p.padding, "dilation": p.dilation, "groups": groups}
        defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        return {
            "input": Operand((p.batch, groups * inputs, *extents)[not p.batched :]),
            "weight": weight,
            "bias": Operand((groups * outputs,), "parameter") if p.bias else None,
        } | {name: value for name, value in given.items() if value != defaults[name]}

    longest = {1: 4097, 2: 1025, 3: 257}[rank]
    sizes = {
        "batch": Size(2, most=longest // 4 + 1),
        "inputs": Size(3, least=1, most=longest // 4 + 1),
        "outputs": Size(4, least=1, most=longest // 4 + 1),
    } | {name: Size(usual, least=1, most=longest) for name, usual in spatial.items()}
    options = {
        "kernel": Option(3, 1, uneven(1, 3, 2), uneven(2, 1, 5)),
        "stride": Option(1, 2, uneven(2, 1, 3)),
        "padding": Option(0, 1, uneven(1, 0, 2), "same", apart=("valid",)),
        "dilation": Option(1, uneven(1, 3, 2)),
        "groups": Option(1, 2, "depthwise", "multiplier"),
        "bias": Option(True, False),
        "batched": Option(True, apart=(False,)),
        "mixed": Option(False, apart=(True,)),
    }
    invalid: InvalidCalls = {
        "channels": lambda p: {"weight": Operand((p.outputs, p.inputs + 1, *[3] * rank))},
        "bias_size": lambda p: {"bias": Operand((p.outputs + 1,))},
        "kernel_too_large": lambda p: {"weight": Operand((p.outputs, p.inputs, *[9] * rank))},
        "groups": lambda p: {"groups": 5},
        "zero_stride": lambda p: {"stride": 0},
    }
    return Space(build, sizes, options, VALUES, invalid, bulk=2**16 // 2 ** (rank - 1))


def convolve(
    input: Var,
    weight: Var,
    bias: Var | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Var:
    if input.ndim < weight.ndim:
        return convolve(input[None], weight, bias, stride, padding, dilation, groups)[0]
    (outputs, inputs, *kernel), rank, batch = weight.shape, weight.ndim - 2, input.shape[0]
    strides, gaps = per_axis(stride, rank), per_axis(dilation, rank)
    reach = [gap * (k - 1) for gap, k in zip(gaps, kernel, strict=True)]
    if isinstance(padding, str):
        widths = [(r // 2, r - r // 2) if padding == "same" else (0, 0) for r in reach]
    else:
        widths = [(margin, margin) for margin in per_axis(padding, rank)]
    # Winograd, FFT and zero-padded tiles spread a non-finite input beyond its own windows.
    spoilt = np.array(~np.isfinite(input.exact).all(tuple(range(1, input.ndim)), keepdims=True))
    x, weight = pad(input, widths).moveaxis(0, 1), no_gradient_at(weight, np.array(spoilt.any()))
    windows = [
        [slice(tap * gap, n - r + tap * gap, step) for tap in range(k)]
        for k, gap, step, r, n in zip(kernel, gaps, strides, reach, x.shape[2:], strict=True)
    ]
    columns = stack([x[(..., *window)] for window in product(*windows)], 1)
    extents, terms = columns.shape[3:], inputs * math.prod(kernel)
    y = weight.reshape(groups, outputs // groups, terms) @ columns.reshape(
        groups, terms, batch * math.prod(extents)
    )
    y = y.reshape(outputs, batch, *extents).moveaxis(0, 1)
    y = y if bias is None else y + bias.reshape(outputs, *[1] * rank)
    return or_nan(y, spoilt)


for _rank in (1, 2, 3):
    op("convolution", convolution_space(_rank), name=f"conv{_rank}d")(convolve)
