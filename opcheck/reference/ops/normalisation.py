"""Normalisation layers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opcheck.case import Arguments, Operand
from opcheck.cases.space import Option, Params, Size, space
from opcheck.dtypes import Shape
from opcheck.reference.choices import blurred, stored
from opcheck.reference.definition import op, update
from opcheck.reference.engine import Var, arithmetic, using
from opcheck.reference.functions import rsqrt

VALUES = ("positive", "offset", "flat", "large", "tiny", "constant", "nan", "inf")
SHARED: dict[str, Any] = {
    "affine": Option("both", "none", "weight", "bias"),
    "eps": Option(1e-5, 0.25),
    "float32_parameters": Option(False, apart=(True,)),
}


def _affine_arguments(p: Params, shape: Shape) -> Arguments | None:
    if p.float32_parameters and p.dtype not in ("float16", "bfloat16"):
        return None
    parameter = Operand(shape, "parameter", "float32" if p.float32_parameters else None)
    arguments: Arguments = {
        name: parameter if p.affine in (name, "both") else None for name in ("weight", "bias")
    }
    return arguments | ({} if p.eps == 1e-5 else {"eps": p.eps})


def _moments(x: Var, axes: Sequence[int]) -> tuple[Var, Var, Var]:
    """The mean, the centred input and the biased variance."""
    mean = x.sum(axes, keepdim=True) / x.count(axes)
    centred = x - mean
    # The variance's slope in the mean is zero. Textbook gradients leave that path out, and so
    # lose the cancellation of the mean's rounding error that it brings.
    spread = Var(centred.lanes, (x, lambda g: g))
    variance = (spread * spread).sum(axes, keepdim=True) / x.count(axes)
    # Welford's method centres each term on a running mean, which has its own rounding.
    return mean, centred, blurred(variance, lambda: mean.lanes[:1] * np.sqrt(variance.lanes[:1]))


def _affine(x: Var, weight: Var | None, bias: Var | None, shape: Shape) -> Var:
    x = x if weight is None else x * weight.reshape(*shape)
    return x if bias is None else x + bias.reshape(*shape)


@space(
    rows=Size(5),
    cols=Size(19, least=1, most=2**14 + 1),
    axes=Option("last", "batched", "two", "all"),
    **SHARED,
    values=VALUES,
    invalid={
        "normalized_shape": lambda p: {"normalized_shape": (p.cols + 1,)},
        "weight_size": lambda p: {"weight": Operand((p.cols + 1,))},
    },
)
def layer_norm_cases(p: Params) -> Arguments | None:
    outer, inner = {
        "last": ((p.rows,), (p.cols,)),
        "batched": ((2, p.rows), (p.cols,)),
        "two": ((p.rows, 2), (3, p.cols)),
        "all": ((), (p.cols,)),
    }[p.axes]
    affine = _affine_arguments(p, inner)
    return affine and {"input": Operand((*outer, *inner)), "normalized_shape": inner} | affine


@op("normalisation", layer_norm_cases)
def layer_norm(
    input: Var,
    normalized_shape: Shape,
    weight: Var | None = None,
    bias: Var | None = None,
    eps: float = 1e-5,
) -> Var:
    with using(arithmetic().with_wide_range):
        _, centred, variance = _moments(input, range(-len(normalized_shape), 0))
        normal = centred * rsqrt(variance + eps)
    return _affine(stored(normal), weight, bias, normalized_shape)


@space(
    batch=Size(4),
    channels=Size(5, least=1, most=1025),
    width=Size(7),
    rank=Option(4, 2, 3, 5),
    mode=Option("training", "inference", "untracked"),
    momentum=Option(0.1, 0.75),
    **SHARED,
    values=VALUES,
    invalid={
        "weight_size": lambda p: {"weight": Operand((p.channels + 1,))},
        "state_size": lambda p: {"running_mean": Operand((p.channels + 1,), "state")},
        "no_statistics": lambda p: {"running_mean": None, "running_var": None, "training": False},
    },
)
def batch_norm_cases(p: Params) -> Arguments | None:
    spatial = {2: (), 3: (p.width,), 4: (2, p.width), 5: (2, 2, p.width)}[p.rank]
    affine, training = _affine_arguments(p, (p.channels,)), p.mode != "inference"
    if affine is None or (training and p.batch * math.prod(spatial) == 1):
        return None
    dtype, tracked = "float32" if p.float32_parameters else None, p.mode != "untracked"
    mean = Operand((p.channels,), "state", dtype)
    variance = Operand((p.channels,), "state", dtype, domain=(0, math.inf))
    return {
        "input": Operand((p.batch, p.channels, *spatial)),
        "running_mean": mean if tracked else None,
        "running_var": variance if tracked else None,
        "training": training,
        **affine,
    } | ({} if p.momentum == 0.1 else {"momentum": p.momentum})


@op("normalisation", batch_norm_cases)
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
    shape, count = (channels, *[1] * (input.ndim - 2)), input.count(axes)
    if count == 0:
        return _affine(input, weight, bias, shape)
    with using(arithmetic().with_wide_range):
        if training:
            mean, centred, variance = _moments(input, axes)
            unbiased = variance * (count / (count - 1))
        else:
            assert running_mean is not None
            assert running_var is not None
            # Kernels fold the mean into the bias, which rounds it once more.
            centred = input - stored(running_mean).reshape(*shape)
            variance = running_var.reshape(*shape)
        normal = centred * rsqrt(variance + eps)
    if training and running_mean is not None and running_var is not None:
        for state, seen in ((running_mean, mean), (running_var, unbiased)):
            update(state, (1 - momentum) * state + momentum * seen.reshape(channels))
    return _affine(stored(normal), weight, bias, shape)
