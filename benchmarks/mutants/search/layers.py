"""Calls of convolutions, pooling, resampling, norms, recurrent layers, losses and optimizers."""

import math
from typing import Any

import numpy as np
from numpy import logaddexp

from benchmarks.mutants.search.calls import Arguments, generates
from benchmarks.mutants.search.fuzz import Fuzz, Shape
from opcheck.core.arrays import Array

_REDUCTIONS = ("none", "sum")


def _ranked(names: str) -> str:
    return " ".join(f"{name}{rank}d" for name in names.split() for rank in (1, 2, 3))


def _short(f: Fuzz, values: Any) -> Any:
    """One number for all axes, where that says the same."""
    values = tuple(values)
    return values[0] if len(set(values)) == 1 and f.chance() else values


def _fraction(x: Array) -> Array:
    return (1 + np.tanh(x)) / 2


def _log_softmax(x: Array, axis: int = -1) -> Array:
    return x - logaddexp.reduce(x, axis, keepdims=True)


@generates(_ranked("conv conv_transpose"))
def convolution(f: Fuzz, op: str) -> Arguments:
    rank, groups = int(op[-2]), f.pick(1, 1, 1, 2, 3, 8)
    taps = [f.pick(1, 2, 3, 3, 3, f.up_to(48 // rank**2)) for _ in range(rank)]
    batch, into, out, *image = f.sizes(3 + rank, groups * math.prod(taps) / 8)
    stride, dilation = ([f.between(1, most)] * rank for most in (f.pick(1, 4), f.pick(1, 1, 3)))
    stride[-1], dilation[0] = f.pick(stride[-1], f.between(1, 3)), f.pick(dilation[0], 1)
    reach = [d * (k - 1) for d, k in zip(dilation, taps, strict=True)]
    padding = [f.between(0, r + 1) for r in reach] if f.chance() else [0] * rank
    given = {"stride": (stride, 1), "dilation": (dilation, 1), "padding": (padding, 0)}
    options = {name: _short(f, own) for name, (own, usual) in given.items() if {*own} != {usual}}
    if "transpose" in op:
        weight = (groups * into, out, *taps)
        options |= f.options(output_padding=tuple(f.between(0, s - 1) for s in stride))
    else:
        weight = (groups * out, into, *taps)
        image = [max(n, r + 1 - 2 * p) for n, r, p in zip(image, reach, padding, strict=True)]
        if "stride" not in options and f.chance(0.3):
            options["padding"] = f.pick("same", "same", "valid")
    # As the catalogue has it, an input that is not finite may spoil its whole sample.
    x = f.tensor((batch, groups * into, *image)[f.chance(0.1) :], is_finite=True)
    options |= f.options(bias=f.tensor((groups * out,))) | (
        {"groups": groups} if groups > 1 else {}
    )
    return {"input": x, "weight": f.tensor(weight), **options}


@generates(_ranked("max_pool avg_pool adaptive_avg_pool adaptive_max_pool"))
def pooling(f: Fuzz, op: str) -> Arguments:
    rank = int(op[-2])
    shape = f.sizes(2 + rank, 2)[f.chance(0.1) :]
    arguments = {"input": f.tensor(shape)} | (f.options(return_indices=True) if "max" in op else {})
    if "adaptive" in op:
        return arguments | {"output_size": _short(f, (f.up_to(n + 3) for n in shape[-rank:]))}
    window = [f.up_to(min(n, f.pick(4, 4, 300 // rank**3))) for n in shape[-rank:]]
    arguments |= {"kernel_size": _short(f, window)} | f.options(
        stride=_short(f, (f.between(1, k + 1) for k in window)),
        padding=_short(f, (f.between(0, k // 2) for k in window)),
        ceil_mode=True,
    )
    if "max" in op:
        widest = (min(n // k, 3) for n, k in zip(shape[-rank:], window, strict=True))
        return arguments | f.options(dilation=_short(f, (f.between(1, d) for d in widest)))
    divisor = f.options(divisor_override=f.between(1, 5)) if rank > 1 else {}
    return arguments | f.options(count_include_pad=False) | divisor


@generates("interpolate")
def interpolate(f: Fuzz, op: str) -> Arguments:
    rank = f.pick(1, 2, 2, 2, 3)
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    shape, mode = f.sizes(2 + rank, 16), f.pick("nearest", "nearest-exact", "area", *smooth * 5)
    arguments = {"input": f.tensor(shape), "mode": mode}
    if f.chance():
        arguments["size"] = _short(f, (f.up_to(2 * n + 3) for n in shape[2:]))
    else:
        factors = (f.pick(0.3, 0.5, 0.75, 1.5, 2.0, 2.7) for _ in range(rank))
        arguments |= {"scale_factor": _short(f, factors), **f.options(recompute_scale_factor=True)}
    if mode in smooth:
        arguments |= f.options(align_corners=True, **{"antialias": True} if rank == 2 else {})
    return arguments


@generates("grid_sample")
def grid_sample(f: Fuzz, op: str) -> Arguments:
    rank = f.pick(2, 2, 3)
    shape, reach = f.sizes(2 + rank, 32), f.pick(1, 1.3, 6)
    grid = (shape[0], *(f.up_to(n + 3) for n in shape[2:]), rank)
    return {
        "input": f.tensor(shape),
        "grid": f.tensor(grid, lambda x: np.clip(x * reach / 2, -99, 99), is_finite=True),
        **f.options(mode=f.pick("nearest", "bicubic"), align_corners=True),
        **f.options(padding_mode=f.pick("border", "reflection")),
    }


def _epsilon(f: Fuzz) -> Arguments:
    return f.options(eps=f.pick(1e-12, 1e-6, 1e-3, 0.5))


def _fill_rows(shape: Shape) -> Shape:
    """The norm of one element is all rounding error, which no move of the input explains."""
    return (*shape[:-1], max(shape[-1], 2))


@generates("layer_norm rms_norm")
def row_norm(f: Fuzz, op: str) -> Arguments:
    shape = _fill_rows(f.shape(1))
    row = shape[f.pick(-1, -1, f.axis(len(shape))) :]
    arguments = {"input": f.tensor(shape), "normalized_shape": row, **_epsilon(f)}
    if op == "rms_norm" and "eps" not in arguments:
        f.in_float64["eps"] = float(np.finfo(f.wide).eps)
    bias = {"bias": f.tensor(row)} if op == "layer_norm" else {}
    return arguments | f.options(weight=f.tensor(row), **bias)


@generates("batch_norm instance_norm group_norm")
def channel_norm(f: Fuzz, op: str) -> Arguments:
    shape = _fill_rows(f.shape(2 if op == "batch_norm" else 3, 5, least=1))
    channels = shape[1:2]
    arguments = {"input": f.tensor(shape), **_epsilon(f)}
    arguments |= f.options(weight=f.tensor(channels), bias=f.tensor(channels))
    if op == "group_norm":
        return arguments | {"num_groups": f.pick(shape[1], math.gcd(shape[1], f.up_to(48)))}
    trains = f.chance(0.7)
    if trains and f.chance(0.3):
        arguments |= {"running_mean": None, "running_var": None}
    else:
        arguments["running_mean"] = f.tensor(channels, is_state=True)
        arguments["running_var"] = f.tensor(channels, abs, is_state=True)
    flag, usual = ("training", False) if op == "batch_norm" else ("use_input_stats", True)
    arguments |= {} if trains == usual else {flag: trains}
    return arguments | f.options(momentum=f.pick(0.0, 0.25, 1.0))


@generates("rnn_tanh rnn_relu gru lstm")
def recurrent(f: Fuzz, op: str) -> Arguments:
    steps = f.up_to(f.pick(6, 6, 40))
    batch, features, size = f.sizes(3, steps)
    size, gates = min(size, 160), {"gru": 3, "lstm": 4}.get(op, 1)
    options = f.options(num_layers=f.between(2, 3), bidirectional=True, batch_first=True)
    options |= f.options(lengths=tuple(f.between(0, steps) for _ in range(batch)))
    if op == "lstm":
        options |= f.options(proj_size=f.between(0, size - 1), clip=(-0.5, 0.75))
        options |= f.options(clip_nan=True) if "clip" in options else {}
    options = options if f.chance(0.7) else {}
    ways, out = 1 + ("bidirectional" in options), options.get("proj_size") or size
    sweeps, shapes = options.get("num_layers", 1) * ways, []
    for sweep in range(sweeps):
        shapes += [(gates * size, features if sweep < ways else ways * out), (gates * size, out)]
        shapes += [(out, size)] * (out != size)
    x = (batch, steps, features) if "batch_first" in options else (steps, batch, features)
    weights = [f.tensor(shape, scale=shape[1] ** -0.5) for shape in shapes]
    options |= f.options(biases=[f.tensor((gates * size,)) for _ in range(2 * sweeps)])
    options |= f.options(h0=f.tensor((sweeps, batch, out)))
    options |= f.options(c0=f.tensor((sweeps, batch, size))) if op == "lstm" else {}
    return {"input": f.tensor(x), "weights": weights, **options}


@generates("mse_loss l1_loss binary_cross_entropy_with_logits kl_div")
def loss(f: Fuzz, op: str) -> Arguments:
    shape = f.shape()
    arguments = {"input": f.tensor(shape), **f.options(reduction=f.pick(*_REDUCTIONS))}
    if op == "kl_div":
        arguments |= f.options(log_target=True, reduction="batchmean")
        return arguments | {
            "target": f.tensor(shape, np.tanh if "log_target" in arguments else abs)
        }
    if op.startswith("binary"):
        factors = {n: f.tensor(f.broadcast(shape), abs, learns=False) for n in ("w", "p")}
        arguments |= f.options(weight=factors["w"], pos_weight=factors["p"])
        return arguments | {"target": f.tensor(shape, f.pick(_fraction, lambda x: x > 0))}
    weight = f.options(weight=f.tensor(shape, abs, learns=False))
    return arguments | {"target": f.tensor(shape), **weight}


@generates("cross_entropy")
def cross_entropy(f: Fuzz, op: str) -> Arguments:
    shape = f.shape(1, least=1)
    axis = min(len(shape) - 1, 1)
    arguments: Arguments = {"input": f.tensor(shape)} | f.options(
        weight=f.tensor((shape[axis],), abs, learns=False),
        reduction=f.pick(*_REDUCTIONS),
        label_smoothing=f.pick(0.125, 1.0),
    )
    if f.chance(0.3):
        return arguments | {"target": f.tensor(shape, lambda x: np.exp(_log_softmax(x, axis)))}
    arguments |= f.options(ignore_index=f.between(-1, shape[axis] - 1))
    labels = f.integers(shape[:axis] + shape[axis + 1 :], shape[axis])
    is_ignored = f.numbers.random(labels.shape) < f.pick(0, 0.3, 0.9)
    labels = np.where(is_ignored, arguments.get("ignore_index", -100), labels)
    return arguments | {"target": f.place(labels, "int64")}


@generates("ctc_loss")
def ctc_loss(f: Fuzz, op: str) -> Arguments:
    frames, batch, classes = f.sizes(3, 2)
    frames, classes = min(frames + f.pick(0, 4), int(f.elements**0.5) + 4), classes + 1
    options = f.options(blank=f.between(0, classes - 1), reduction=f.pick(*_REDUCTIONS))
    longest = f.between(1, frames // f.pick(1, 2, 2))
    labels = f.integers((batch, longest), classes - 1)
    labels += labels >= options.get("blank", 0)
    sizes = f.pick(np.full(batch, longest), f.integers((batch,), longest + 1))
    lengths = f.pick(np.full(batch, frames), f.integers((batch,), frames + 1, longest))
    if f.chance(0.3):
        labels = labels[np.arange(longest) < sizes[:, None]]
    x = f.tensor((frames, batch, classes), _log_softmax)
    # PyTorch's gradient is that of the logits, and a kernel may give either.
    f.change_gradient = lambda g: g - np.exp(x.view().astype(float)) * g.sum(-1, keepdims=True)
    counts = {"input_lengths": lengths, "target_lengths": sizes}
    as_tuples = f.chance()
    for name, own in counts.items():
        options[name] = tuple(own.tolist()) if as_tuples else f.place(own, "int64")
    targets = f.place(labels, "int64")
    return {"log_probs": x, "targets": targets, **options, **f.options(zero_infinity=True)}


@generates("sgd adam adamw")
def optimizer(f: Fuzz, op: str) -> Arguments:
    f.is_differentiable = f.has_gradients = False
    shapes = [f.shape(cost=8, least=1) for _ in range(f.between(1, 3))]
    has_masters = f.dtype != f.wide and f.chance(0.3)

    def state(domain: Any = np.asarray, dtype: str = f.wide if has_masters else f.dtype) -> Any:
        return [f.tensor(shape, domain, dtype, is_state=True) for shape in shapes]

    arguments = {"params": state(dtype=f.dtype), **({"masters": state()} if has_masters else {})}
    arguments["grads"] = [f.tensor(shape) for _ in range(f.pick(1, 1, 2, 4)) for shape in shapes]
    arguments |= f.options(weight_decay=f.pick(0.125, 1.0), maximize=True, step=f.up_to(10**4))
    arguments |= {"lr": f.pick(0.125, 1.0)} if f.chance(0.7) else {}
    if op != "sgd":
        arguments |= {"exp_avgs": state(), "exp_avg_sqs": state(abs), **_epsilon(f)}
        betas = f.pick((0.5, 0.75), (0.0, 0.99), (0.9, 0.95))
        return arguments | f.options(max_exp_avg_sqs=state(abs), betas=betas)
    if f.chance(0.7):
        arguments |= {"momentum_buffers": state(), "momentum": f.pick(0.5, 0.9)}
        arguments |= f.options(**f.pick({"nesterov": True}, {"dampening": 0.25}))
    return arguments
