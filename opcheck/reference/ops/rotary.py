"""Rotary position embedding."""

from typing import Any

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params, Size, select_unusual, space
from opcheck.core.arrays import Array
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, as_var
from opcheck.reference.primitives.allowances import add_error
from opcheck.reference.primitives.functions import cos, sin
from opcheck.reference.primitives.shapes import concat, stack

# A frequency takes a power, a reciprocal and a scaling, each of which rounds.
_FREQUENCY_ROUNDINGS = 2
_OPTIONS: dict[str, Any] = {
    "interleave": Option(False, True),
    "rope_scale": Option(1.0, 6.0, rare=(0.5,)),
    "rope_theta": Option(1e4, 5e5, sweep=(100.0, 1e6, 1e7)),
}


@space(
    tokens=Size(5, most=1025),
    kv_heads=Size(2, least=1, most=33),
    dim=Size(16, least=2, most=258, multiple=2),
    group=Option(2, 1, 4, rare=(3,), sweep=(5, 7, 8, 16)),
    rotary=Option("full", "half", "quarter", sweep=("three_quarters", "one_pair", "named_full")),
    last_position=Option(100, 4099, 2**20, rare=(2**15 + 1,)),
    index=Option("int64", "int32"),
    **_OPTIONS,
    values=("positive", "large", "tiny", "nan"),
    invalid={
        "rotary_dim": lambda p: {"rotary_dim": p.dim + 2},
        "odd_rotary_dim": lambda p: {"rotary_dim": 3},
        "tokens": lambda p: {"key": Operand((p.tokens + 1, p.kv_heads, p.dim))},
    },
    bulk=2**15,
    # A token's heads fill several blocks of threads.
    typical=({"tokens": (1, 3), "kv_heads": (1, 8), "group": (4, 5), "dim": (64, 80, 128, 512)},),
    large=batched("query", "key", "positions"),
)
def rotary_cases(p: Params) -> Arguments:
    def draw_positions(values: Array, rng: Generator) -> Array:
        positions = rng.integers(0, p.last_position, p.tokens)
        positions[1:2], positions[3:4] = p.last_position, 0
        return positions

    eighths = {"half": 2, "quarter": 1, "three_quarters": 3, "one_pair": 0}.get(p.rotary, 4)
    pairs = max(p.dim * eighths // 8, 1)
    return {
        "query": Operand((p.tokens, p.kv_heads * p.group, p.dim)),
        "key": Operand((p.tokens, p.kv_heads, p.dim)),
        "positions": Operand((p.tokens,), "constant", p.index, prepare=draw_positions),
        **({} if p.rotary == "full" else {"rotary_dim": 2 * pairs}),
        **select_unusual(p, _OPTIONS),
    }


def _compute_angles(positions: Var, width: int, scale: float, theta: float) -> Var:
    """Return (tokens, 1, pairs) angles, with the errors of float32 or float64 arithmetic."""
    exact = theta ** (-np.arange(0, width, 2) / width)
    # The rounding of the exponent grows with the logarithm of the result.
    size = exact * (_FREQUENCY_ROUNDINGS + np.abs(np.log(exact)))
    frequencies = add_error(as_var(exact), lambda: size)
    angles = Var(positions.exact[:, None, None] / scale * frequencies.samples[:, None, None])
    return add_error(angles, lambda: 2 * angles.samples[:1])


@op("transformer", rotary_cases, outputs=("query_out", "key_out"))
def rotary_embedding(
    query: Var,
    key: Var,
    positions: Var,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
) -> tuple[Var, Var]:
    """As FlashInfer's `apply_rope_pos_ids`, on (tokens, heads, head) tensors.

    Pair i turns by position / `rope_scale` * `rope_theta` ** (-2i / `rotary_dim`). It is the
    elements i and i + `rotary_dim` / 2, or with `interleave` 2i and 2i + 1. Elements past
    `rotary_dim` are copied. Angles need float32 at least, while their cosines and sines may be
    stored in the tested dtype.
    """
    width = query.shape[-1] if rotary_dim is None else rotary_dim
    angles = _compute_angles(positions, width, rope_scale, rope_theta)
    c, s = cos(angles), sin(angles)

    def rotate(x: Var) -> Var:
        if interleave:
            a, b = x[..., 0:width:2], x[..., 1:width:2]
        else:
            a, b = x[..., : width // 2], x[..., width // 2 : width]
        turned = stack([a * c - b * s, b * c + a * s], 3 if interleave else 2)
        return concat([turned.reshape(*x.shape[:2], width), x[..., width:]], -1)

    return rotate(query), rotate(key)
