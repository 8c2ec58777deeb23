"""Normalisation layers."""

import math
from typing import Any

from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.arrays import Shape
from opcheck.core.case import Arguments
from opcheck.core.dtypes import FORMATS, HALF_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import call_context, op, update_state
from opcheck.reference.engine import Var, arithmetic, using
from opcheck.reference.primitives.allowances import store
from opcheck.reference.primitives.functions import rsqrt
from opcheck.reference.primitives.shapes import concat, split_sizes
from opcheck.reference.primitives.statistics import moments

VALUES = ("positive", "offset", "flat", "large", "tiny", "constant", "nan", "inf")
SHARED: dict[str, Any] = {
    "affine": Option("both", "none", "weight", "bias"),
    "eps": Option(1e-5, 0.25, rare=(1e-12,), sweep=(1e-6, 1e-3)),
    "float32_parameters": Option(False, apart=(True,)),
}


def _build_affine(p: Params, shape: Shape) -> Arguments | None:
    if p.float32_parameters and p.dtype not in HALF_DTYPES:
        return None
    parameter = Operand(shape, "parameter", "float32" if p.float32_parameters else None)
    arguments: Arguments = {
        name: parameter if p.affine in (name, "both") else None for name in ("weight", "bias")
    }
    return arguments | ({} if p.eps == 1e-5 else {"eps": p.eps})


def _scale_and_shift(x: Var, weight: Var | None, bias: Var | None, shape: Shape) -> Var:
    x = x if weight is None else x * weight.reshape(*shape)
    return x if bias is None else x + bias.reshape(*shape)


# Kernels choose by the width how many rows share a block, and by the rows how to sum over them.
TYPICAL_ROWS = {"rows": (1, 8, 33), "cols": (64, 128, 256, 768, 1024)}
BY_ROWS: dict[str, Any] = {
    "rows": Size(5),
    "cols": Size(19, least=1, most=2**14 + 1),
    "axes": Option(
        "last", "batched", "two", "all", rare=("three", "whole"), sweep=("heads", "unit")
    ),
    "values": VALUES,
    "invalid": {
        "normalized_shape": lambda p: {"normalized_shape": (p.cols + 1,)},
        "weight_size": lambda p: {"weight": Operand((p.cols + 1,))},
    },
    "large": batched("input"),
    "typical": (TYPICAL_ROWS,),
}


def _build_by_rows(p: Params) -> Arguments | None:
    outer, inner = {
        "last": ((p.rows,), (p.cols,)),
        "batched": ((2, p.rows), (p.cols,)),
        "two": ((p.rows, 2), (3, p.cols)),
        "all": ((), (p.cols,)),
        "three": ((p.rows,), (2, p.cols, 3)),
        "whole": ((), (2, p.cols)),
        "heads": ((2, p.rows, 3), (p.cols,)),
        "unit": ((p.rows, 1), (1, p.cols)),
    }[p.axes]
    affine = _build_affine(p, inner)
    return affine and {"input": Operand((*outer, *inner)), "normalized_shape": inner} | affine


@op("normalisation", space(**BY_ROWS, **SHARED)(_build_by_rows))
def layer_norm(
    input: Var,
    normalized_shape: Shape,
    weight: Var | None = None,
    bias: Var | None = None,
    eps: float = 1e-5,
) -> Var:
    _, centred, variance = moments(input, range(-len(normalized_shape), 0))
    with using(arithmetic().with_wide_range):
        normal = centred * rsqrt(variance + eps)
    return _scale_and_shift(store(normal), weight, bias, normalized_shape)


@space(**dict[str, Any](BY_ROWS | SHARED, affine=Option("weight", "none")))
def rms_norm_cases(p: Params) -> Arguments | None:
    arguments = _build_by_rows(p)
    return arguments and {name: value for name, value in arguments.items() if name != "bias"}


@op("normalisation", rms_norm_cases)
def rms_norm(
    input: Var, normalized_shape: Shape, weight: Var | None = None, eps: float | None = None
) -> Var:
    """By default `eps` is the machine epsilon of float32, or for float64 that of float64."""
    if eps is None:
        dtype = call_context.get().dtypes["input"]
        eps = 2 * FORMATS["float64" if dtype == "float64" else "float32"].unit
    axes = range(-len(normalized_shape), 0)
    with using(arithmetic().with_wide_range):
        normal = input * rsqrt((input * input).mean(axes, keepdim=True) + eps)
    return _scale_and_shift(store(normal), weight, None, normalized_shape)


def _make_spatial(p: Params) -> Shape:
    return {2: (), 3: (p.width,), 4: (2, p.width), 5: (2, 2, p.width)}[p.rank]


def _make_channel_shape(x: Var) -> Shape:
    return (x.shape[1], *[1] * (x.ndim - 2))


def _build_running_stats(p: Params) -> Arguments | None:
    """Return the arguments beside the input, for a layer with running statistics."""
    dtype, tracked = "float32" if p.float32_parameters else None, p.mode != "untracked"
    mean = Operand((p.channels,), "state", dtype)
    variance = Operand((p.channels,), "state", dtype, domain=(0, math.inf))
    affine = _build_affine(p, (p.channels,))
    return affine and {
        "running_mean": mean if tracked else None,
        "running_var": variance if tracked else None,
        **affine,
    } | ({} if p.momentum == 0.1 else {"momentum": p.momentum})


BY_CHANNELS: dict[str, Any] = {
    "batch": Size(4),
    "channels": Size(5, least=1, most=1025),
    "width": Size(7),
    "rank": Option(4, 2, 3, 5),
    "mode": Option("training", "inference", "untracked"),
    "momentum": Option(0.1, 0.75, rare=(0.0, 1.0)),
    **SHARED,
    "values": VALUES,
    "typical": ({"batch": (1, 2, 8), "channels": (16, 32, 64), "width": (8, 32, 49)},),
}
WRONG_SIZES = {
    "weight_size": lambda p: {"weight": Operand((p.channels + 1,))},
    "state_size": lambda p: {"running_mean": Operand((p.channels + 1,), "state")},
}
NO_STATISTICS = {"running_mean": None, "running_var": None}


@space(
    **BY_CHANNELS,
    invalid=WRONG_SIZES | {"no_statistics": lambda p: NO_STATISTICS | {"training": False}},
    # In training the repeats would share their statistics, in far longer sums.
    large=batched("input", mode="inference"),
)
def batch_norm_cases(p: Params) -> Arguments | None:
    tracking, training = _build_running_stats(p), p.mode != "inference"
    if tracking is None or (training and p.batch * math.prod(_make_spatial(p)) == 1):
        return None
    shape = (p.batch, p.channels, *_make_spatial(p))
    return {"input": Operand(shape), "training": training, **tracking}


@op("normalisation", batch_norm_cases, rules={"layout": "follows"})
def batch_norm(
    input: Var,
    running_mean: Var | None,
    running_var: Var | None,
    weight: Var | None = None,
    bias: Var | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Var:
    """An empty batch leaves the running statistics alone."""
    channels, axes = input.shape[1], (0, *range(2, input.ndim))
    shape, count = _make_channel_shape(input), input.count(axes)
    if count == 0:
        return _scale_and_shift(input, weight, bias, shape)
    wide = arithmetic().with_wide_range
    if training:
        mean, centred, variance = moments(input, axes)
    else:
        assert running_mean is not None
        assert running_var is not None
        with using(wide):  # kernels fold the mean into the bias, which rounds it once more
            centred = input - store(running_mean).reshape(*shape)
        variance = running_var.reshape(*shape)
    with using(wide):
        normal = centred * rsqrt(variance + eps)
    if training and running_mean is not None and running_var is not None:
        with using(wide):
            unbiased = variance * (count / (count - 1))
        for state, seen in ((running_mean, mean), (running_var, unbiased)):
            update_state(state, (1 - momentum) * state + momentum * seen.reshape(channels))
    return _scale_and_shift(store(normal), weight, bias, shape)


@space(
    **dict[str, Any](
        BY_CHANNELS, batch=Size(2, 1, 1025), width=Size(7, 1), mode=Option("training", "untracked")
    ),
    shards=Option((1, 1), (1,), (1, 2, 1, 3), (2, 0, 1)),
    spread=Option(False, apart=(True,)),
    invalid=WRONG_SIZES,
    bulk=2**15,
)
def sync_batch_norm_cases(p: Params) -> Arguments | None:
    tracking, rest = _build_running_stats(p), (p.channels, *_make_spatial(p))
    if tracking is None or sum(p.shards) * p.batch * math.prod(rest[1:]) == 1:
        return None
    shards = [Operand((n * p.batch, *rest), shard=i * p.spread) for i, n in enumerate(p.shards)]
    return {"inputs": shards, **tracking}


@op("normalisation", sync_batch_norm_cases, rules={"host_bound": ("inputs",)})
def sync_batch_norm(
    inputs: list[Var],
    running_mean: Var | None,
    running_var: Var | None,
    weight: Var | None = None,
    bias: Var | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Var]:
    """`batch_norm` in training, over a list of shards of the batch. It returns one for each."""
    y = batch_norm(concat(inputs, 0), running_mean, running_var, weight, bias, True, momentum, eps)
    return split_sizes(y, [shard.shape[0] for shard in inputs], 0)


@space(
    **dict[str, Any](
        BY_CHANNELS,
        batch=Size(3, 1, 1025),
        width=Size(7, 1),
        rank=Option(4, 3, 5),
        mode=Option("untracked", "training", "inference"),
    ),
    invalid=WRONG_SIZES | {"no_statistics": lambda p: NO_STATISTICS | {"use_input_stats": False}},
    large=batched("input"),
)
def instance_norm_cases(p: Params) -> Arguments | None:
    tracking, inference = _build_running_stats(p), p.mode == "inference"
    if tracking is None or (not inference and math.prod(_make_spatial(p)) == 1):
        return None
    mode = {"use_input_stats": False} if inference else {}
    return {"input": Operand((p.batch, p.channels, *_make_spatial(p))), **tracking, **mode}


@op("normalisation", instance_norm_cases)
def instance_norm(
    input: Var,
    running_mean: Var | None = None,
    running_var: Var | None = None,
    weight: Var | None = None,
    bias: Var | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Var:
    # This is batch norm on one sample that has every instance as a channel.
    batch, channels, *spatial = input.shape
    mean, variance, gain, shift = (
        None if x is None else x.broadcast_to((batch, channels)).reshape(batch * channels)
        for x in (running_mean, running_var, weight, bias)
    )
    x = input.reshape(1, batch * channels, *spatial)
    y = batch_norm(x, mean, variance, gain, shift, use_input_stats, momentum, eps)
    for state, each in ((running_mean, mean), (running_var, variance)):
        if use_input_stats and state is not None and each is not None:
            update_state(state, each.reshape(batch, channels).mean(0))
    return y.reshape(*input.shape)


@space(
    batch=Size(2, most=1025),
    groups=Size(2, least=1, most=257),
    members=Size(3, least=1, most=1025),
    width=Size(7, least=1),
    rank=Option(4, 2, 3, 5),
    **SHARED,
    values=VALUES,
    invalid={
        "weight_size": lambda p: {"weight": Operand((p.groups * p.members + 1,))},
        "groups": lambda p: {"num_groups": 4},
    },
    typical=({"batch": (1, 2), "groups": (8, 32), "members": (1, 2, 4, 10), "width": (8, 32)},),
    large=batched("input"),
)
def group_norm_cases(p: Params) -> Arguments | None:
    shape = (p.batch, p.groups * p.members, *_make_spatial(p))
    affine = _build_affine(p, shape[1:2])
    if affine is None or math.prod(shape) == p.groups:  # PyTorch refuses one lone value per group
        return None
    return {"input": Operand(shape), "num_groups": p.groups, **affine}


@op("normalisation", group_norm_cases)
def group_norm(
    input: Var,
    num_groups: int,
    weight: Var | None = None,
    bias: Var | None = None,
    eps: float = 1e-5,
) -> Var:
    size = math.prod(input.shape[1:]) // num_groups
    normal = layer_norm(input.reshape(input.shape[0], num_groups, size), (size,), eps=eps)
    return _scale_and_shift(normal.reshape(*input.shape), weight, bias, _make_channel_shape(input))
