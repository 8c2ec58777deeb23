"""The cases of the recurrent layers."""

import math
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from opcheck.cases.ragged import make_ragged_lengths, poison_padding
from opcheck.cases.space import Option, Params, Size, Space
from opcheck.core.arrays import Array
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.core.tiling import LargeCase, Tile, Tiling
from opcheck.reference.ops.common import get_init_scale

# Neither bound is exact in float32.
CLIP = (-0.3, 0.45)
# By number of gates, the biases that make a cell pass its input on and remember nothing.
_TRANSPARENT = {1: (0,), 3: (0, -30, 0), 4: (30, -30, 0, 30)}
# What two independent masks of rate 0.5 drop together.
_RATE_OF_TWO_MASKS = 0.75

_FEW_STEPS = 8

_LAST, _GATES = Tile((-1,)), Tile((0, 1), blocks=4)
_SAMPLES = Tiling(dict.fromkeys(("input", "h0", "c0"), Tile((1,))), output=Tile((1,)))
# 512 small layers side by side make 4,096 hidden units with a projection to 2,048.
WIDE = LargeCase(
    "wide",
    Tiling(
        dict.fromkeys(("input", "h0", "c0"), _LAST)
        | {"weights": _GATES, "weights.2": Tile((0, 1)), "biases": Tile(blocks=4)},
        counts=(512,),
        output=_LAST,
        scaled=("proj_size",),
    ),
    {"steps": 80, "features": 4, "hidden": 8, "projection": True, "clip": "on"},
    "float32",
)


def _limit_gain(matrix: Array, rng: Generator) -> Array:
    """A cell without gates must not amplify its state, or many steps would overflow float16."""
    return matrix / max(float(np.linalg.norm(np.nan_to_num(matrix), 2)), 1)


def make_recurrent_space(gates: int, values: tuple[str, ...]) -> Space:
    is_lstm = gates == 4

    def build(p: Params) -> Arguments | None:
        projected = is_lstm and p.projection
        if (projected and p.hidden == 1) or (p.dropout != "off" and p.layers == 1):
            return None
        width, directions = (p.hidden + 1) // 2 if projected else p.hidden, 1 + p.bidirectional
        shapes = [
            shape
            for layer in range(p.layers)
            for _ in range(directions)
            for shape in (
                (gates * p.hidden, directions * width if layer else p.features),
                (gates * p.hidden, width),
                *[(width, p.hidden)] * projected,
            )
        ]
        lengths = make_ragged_lengths(p.batch, p.steps, 0 if p.lengths == "with_empty" else 1)
        padding = None if p.lengths == "full" else poison_padding(lengths, int(p.batch_first))
        sequence = (p.batch, p.steps) if p.batch_first else (p.steps, p.batch)
        stacked = (p.layers * directions, p.batch)
        weights = [Operand(s, "parameter", scale=get_init_scale(2 * s[1])) for s in shapes]
        if gates == 1 and p.steps > _FEW_STEPS:
            weights[1::2] = [replace(hidden, prepare=_limit_gain) for hidden in weights[1::2]]
        arguments: Arguments = {
            "input": Operand((*sequence, p.features), prepare=padding),
            "weights": weights,
            "biases": [Operand((gates * p.hidden,), "parameter", scale=0.25)] * (2 * stacked[0]),
            "h0": Operand((*stacked, width), "parameter"),
            "num_layers": p.layers > 1 and p.layers,
            "bidirectional": p.bidirectional,
            "batch_first": p.batch_first,
            "lengths": padding and lengths,
            "dropout": 0.0 if p.dropout == "off" else 1.0,
        }
        if is_lstm:
            arguments |= {"c0": Operand((*stacked, p.hidden)), "proj_size": projected and width}
            arguments |= {"clip": p.clip != "off" and CLIP, "clip_nan": p.clip == "nan_too"}
        absent = ["biases"] * (not p.bias) + ["h0", "c0"] * (not p.states)
        return {name: value for name, value in arguments.items() if value and name not in absent}

    sizes = {
        "steps": Size(3, least=1, most=65),
        "batch": Size(3, least=1, most=257),
        "features": Size(5, least=1, most=257),
        "hidden": Size(4, least=1, most=129),
    }
    options = {
        "layers": Option(1, 2, 3, sweep=(4, 5)),
        "bidirectional": Option(False, True),
        "bias": Option(True, False),
        "states": Option(True, False),
        "batch_first": Option(False, True),
        "lengths": Option("full", "ragged", apart=("with_empty",)),
        "dropout": Option("off", apart=("all",)),
    }
    if is_lstm:
        options |= {
            "projection": Option(False, True),
            "clip": Option("off", apart=("on", "nan_too")),
        }
    invalid = {
        "input_size": lambda p: {"input": Operand((p.steps, p.batch, p.features + 1))},
        "state_size": lambda p: {"h0": Operand((1, p.batch + 1, p.hidden))},
        "length_too_long": lambda p: {"lengths": (p.steps + 1,) * p.batch},
    }
    large = (WIDE,) * is_lstm
    return Space(build, sizes, options, values, invalid, 2**13, large, samples=_SAMPLES)


def make_probe_space(layers: Space, gates: int) -> Space:
    """Return cases whose output is zero just where dropout hit between their layers."""

    def fix(operand: Operand, values: Array) -> Operand:
        return replace(operand, prepare=lambda *_: values)

    def shrink(operand: Operand) -> Operand:
        """Draw small positive values, so that no gate saturates and no output is zero."""
        fan_in = operand.shape[-1] if len(operand.shape) == 2 else 1
        return replace(operand, prepare=lambda x, rng: rng.uniform(0.25, 0.75, x.shape) / fan_in)

    def build(p: Params) -> Arguments | None:
        arguments = layers.build(p)
        assert arguments is not None
        weights, biases = (list(map(shrink, arguments[n])) for n in ("weights", "biases"))
        if (p.layers == 3) != (p.rate == _RATE_OF_TWO_MASKS):
            return None
        directions = 1 + p.bidirectional
        for sweep, at in enumerate(range(2 * directions, len(weights), 2)):
            side = sweep % directions
            identity = np.zeros(weights[at].shape)
            new_gate = identity[(gates > 1) * 2 * p.hidden :][: p.hidden]
            new_gate[:] = np.eye(p.hidden, identity.shape[1], side * p.hidden)
            opened = np.repeat(_TRANSPARENT[gates], p.hidden)
            weights[at], biases[at] = fix(weights[at], identity), fix(biases[at], opened)
            # cuDNN draws a mask for each direction, and the output shows only half of each.
            weights[at] = replace(weights[at], requires_grad=not p.bidirectional)
            for tensors in (weights, biases):
                tensors[at + 1] = fix(tensors[at + 1], np.zeros(tensors[at + 1].shape))
        input = replace(arguments["input"], domain=(0.5, 1.5))
        rate = 1 - math.sqrt(1 - p.rate) if p.layers == 3 else p.rate
        return arguments | {"input": input, "weights": weights, "biases": biases, "dropout": rate}

    options = {name: layers.options[name] for name in ("bidirectional", "batch_first")}
    options |= {"layers": Option(2, rare=(3,)), "states": Option(False)}
    sizes = {
        **layers.sizes,
        "steps": Size(2, 1, 8),
        "batch": Size(8, 1, 257),
        "hidden": Size(4, 1, 129),
    }
    return Space(
        build, sizes, {"rate": Option(0.25, 0.5, rare=(_RATE_OF_TWO_MASKS,)), **options}, bulk=2**13
    )
