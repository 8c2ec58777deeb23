"""The cases of the causal convolution and the scans."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from opcheck.cases.ragged import make_ragged_lengths
from opcheck.cases.space import Option, Params, Size, Space, space
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import OFF, ORDINARY, Arguments
from opcheck.core.dtypes import promote_dtypes
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.ops.common import get_init_scale, omit_unset

VALUES = ("positive", "tiny", "constant", "nan")
# The typical size of one step's log decay. Fast ones overflow exp(-sum) within a chunk.
RATES = {"medium": 2**-3, "slow": 2**-9, "fast": 4.0, "none": 0.0}


def widen(dtype: str) -> str:
    """Return the dtype of states, gates and log-sum-exps, which are in float32 at least."""
    return promote_dtypes([dtype, "float32"])


def with_mixed_dtypes(cases: Space) -> Space:
    """Demand that kernels take float32 tensors beside 16-bit data."""
    return replace(cases, allows_mixed_dtypes=True)


def make_integers(values: Array | list[int]) -> Operand:
    """Return an int32 operand that holds just these values."""
    held = np.array(values)
    return Operand(held.shape, "constant", "int32", prepare=lambda x, _: held.copy())


def _pack(p: Params) -> tuple[int, int, Operand | None]:
    """Return the batch size and the length of the tensors, and the bounds of packed sequences."""
    if not p.packed:
        return p.batch, p.length, None
    lengths = make_ragged_lengths(p.batch, p.length, 0 if p.packed == "empty" else 1)
    return 1, sum(lengths), make_integers(list(accumulate(lengths, initial=0)))


def _number_sequences(batch: int, length: int) -> Operand:
    """Cut each row into sequences, many of them shorter than the filter."""

    def draw(values: Array, rng: Generator) -> Array:
        starts = rng.random(values.shape) < np.where(np.arange(length) % 64 < 16, 0.35, 0.02)
        starts[:, length // 2], starts[:, 0] = True, False
        return starts.cumsum(-1)

    return Operand((batch, length), "constant", "int32", prepare=draw)


@with_mixed_dtypes
@space(
    batch=Size(2, most=129),
    channels=Size(8, least=1, most=1025, step=8),
    length=Size(7, least=1),
    width=Option(4, 2, 3, sweep=(5, 6, 7, 8, 16), refusable=True),
    bias=Option(True, False),
    activation=Option(None, "silu"),
    state=Option("none", "initial", "final", "both", "packed"),
    weights=Option("same", apart=("float32",)),
    values=(*VALUES, "saturated"),
    invalid={
        "weight_size": lambda p: {"weight": Operand((p.channels + 1, p.width))},
        "state_size": lambda p: {"initial_states": Operand((p.batch, p.channels, p.width))},
        "activation": lambda p: {"activation": "relu"},
    },
    bulk=2**14,
    typical=(
        # Decoding, with fewer steps than the state holds.
        {"length": (1, 1, 2), "channels": (64, 136), "state": ("both",)},
        {"batch": (1,), "length": (64, 130), "channels": (72,), "@x": ("transposed",)},
    ),
    large=batched("x"),
)
def causal_conv1d_cases(p: Params) -> Arguments | None:
    dtype = None if p.weights == "same" else "float32"
    if dtype and widen(p.dtype) == p.dtype:
        return None
    state = Operand((p.batch, p.channels, p.width - 1), "parameter")
    return omit_unset(
        {
            "x": Operand((p.batch, p.channels, p.length)),
            "weight": Operand((p.channels, p.width), "parameter", dtype, get_init_scale(p.width)),
            "bias": p.bias and Operand((p.channels,), "parameter", dtype),
            "seq_idx": p.state == "packed" and _number_sequences(p.batch, p.length),
            "initial_states": p.state in ("initial", "both") and state,
            "return_final_states": p.state in ("final", "both"),
            "activation": p.activation,
        }
    )


def _make_log_decay(shape: Shape, p: Params) -> Operand:
    rate = RATES[p.decay]
    return Operand(shape, "parameter", widen(p.dtype), prepare=lambda x, _: -rate * np.abs(x))


@with_mixed_dtypes
@space(
    batch=Size(3, most=33),
    channels=Size(4, least=1, most=257),
    length=Size(7, least=1, most=2049),
    states=Size(3, least=1, most=256),
    # How B and C vary: by step, by step and group of channels, or by channel alone.
    matrices=Option("step", "group", "channel", "step_channel"),
    skip=Option(True, False),
    gate=Option(False, True),
    delta=Option("positive", "softplus", "biased_softplus", "biased", apart=("steep_softplus",)),
    decay=Option("medium", "slow", "fast"),
    # Servers' kernels take these extensions, so a few such calls are made unasked.
    state=Option(
        "none", "last", extensions=("initial", "both"), sweep=("carried",), refusable=True
    ),
    packed=Option(False, extensions=(True, "empty"), sweep=("ragged",), refusable=True),
    groups=Option(2, sweep=(1, 3, 8)),
    values=(*VALUES, "broad", "large"),
    invalid={
        "delta_size": lambda p: {"delta": Operand((p.batch, p.channels, p.length + 1))},
        "state_size": lambda p: {"B": Operand((p.batch, p.states + 1, p.length))},
    },
    bulk=2**11,
    typical=(
        # Decoding. With no input, the new state is exact but for float32's rounding.
        {
            "length": (1,),
            "states": (16, 64, 128),
            "state": ("carried",),
            "values": (ORDINARY, "all_zeros.u"),
        },
        {"state": ("carried", "none"), "packed": ("ragged",), "length": (7, 70)},
        # A state must outlast the edges of chunks, wherever its sequence starts.
        {
            "batch": (2,),
            "channels": (2,),
            "states": (2,),
            "length": (300, 520),
            "decay": ("slow",),
            "state": ("carried",),
            "packed": (False, "ragged"),
        },
        {"batch": (1,), "channels": (1,), "states": (1,), "length": (4200,), "decay": ("slow",)},
    ),
    large=batched("u", "delta", "B", "C", states=1, gradients=OFF),
)
def selective_scan_cases(p: Params) -> Arguments | None:
    (batch, length, bounds), wide = _pack(p), widen(p.dtype)
    if not length or (p.groups != 2 and p.matrices != "group"):
        return None
    channels = p.channels * (p.groups if p.matrices == "group" else 1)
    shape, scale = (batch, channels, length), get_init_scale(p.states)
    by_step = Operand((batch, *[p.groups] * (p.matrices == "group"), p.states, length), "parameter")
    by_channel = Operand((channels, p.states), "parameter", wide)
    # Without softplus a step must be positive, or the state would grow without bound.
    prepare = None if "softplus" in p.delta else lambda x, _: np.abs(x)
    # The exponential of a steep step overflows, and its softplus must not.
    steepness = 2**7 if p.delta == "steep_softplus" else 1
    # A packed sequence has its own states, so that one which leaks into the next shows.
    has_initial = p.state in ("initial", "both", "carried") or (p.packed and p.state == "last")
    arguments = {
        "u": Operand(shape),
        "delta": Operand(
            shape, "parameter" if prepare else "data", None, steepness, prepare=prepare
        ),
        "A": _make_log_decay((channels, p.states), p),
        "B": by_channel if p.matrices == "channel" else by_step,
        "C": replace(by_channel if "channel" in p.matrices else by_step, scale=scale),
        "D": p.skip and Operand((channels,), "parameter", wide),
        "z": p.gate and Operand(shape, "parameter"),
        "delta_bias": "biased" in p.delta
        and Operand((channels,), "parameter", wide, prepare=prepare),
        "delta_softplus": "softplus" in p.delta,
        "return_last_state": p.state in ("last", "both", "carried"),
        "initial_state": has_initial and Operand((p.batch, channels, p.states), "parameter", wide),
        "cu_seqlens": bounds,
    }
    if p.state == "last" and not p.packed:  # mamba_ssm ignores this output's gradient
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Operand)}
        arguments |= {name: replace(x, requires_grad=False) for name, x in tensors.items()}
    return omit_unset(arguments)


def _normalise(values: Array, rng: Generator) -> Array:
    """Keys longer than 1 would make the state grow without bound."""
    return np.asarray(values / np.linalg.norm(values, axis=-1, keepdims=True))


@with_mixed_dtypes
@space(
    batch=Size(3, least=1, most=17),
    length=Size(7, least=1, most=129),
    key_dim=Size(8, least=2, most=256, step=8),
    value_dim=Size(5, least=1, most=257),
    # How many heads the query and key have, and how many the value.
    heads=Option((2, 2), (1, 1), apart=((2, 4),), sweep=((3, 3), (1, 4), (2, 6), (4, 8))),
    decay=Option(*RATES),
    scale=Option(None, 0.75),
    l2norm=Option(False, True, rare=("large",)),
    state=Option("both", "none", "initial", "final"),
    packed=Option(False, True, apart=("empty",)),
    # A gate of 0 writes nothing, and one of 1 replaces what the key held.
    written=Option("partly", sweep=("ends",)),
    values=VALUES,
    invalid={
        "key_size": lambda p: {"k": Operand((p.batch, p.length, 2, p.key_dim + 1))},
        "beta_size": lambda p: {"beta": Operand((p.batch, p.length + 1, 2))},
        "packed_batch": lambda p: {"cu_seqlens": make_integers([0, 1, 2, p.length])},
    },
    bulk=2**12,
    typical=(
        {"batch": (2,), "length": (1, 1, 4), "key_dim": (32, 64, 128), "value_dim": (32, 64)},
        {"batch": (2,), "heads": ((1, 1),), "length": (200, 260), "decay": ("slow",)},
    ),
    large=batched("q", "k", "v", "g", "beta", state="none", length=3, gradients=OFF),
)
def gated_delta_rule_cases(p: Params) -> Arguments | None:
    (batch, length, bounds), (heads, value_heads) = _pack(p), p.heads
    if not length:
        return None
    # Writing erases, so only a state that is written gently remembers earlier chunks.
    most_written = 2**-4 if p.decay == "slow" else 1
    squash = expit if p.written == "partly" else lambda x: x.clip(0, 1)
    keys, gates = (batch, length, heads, p.key_dim), (batch, length, value_heads)
    # Squares of these leave float16's range.
    size = 2**9 if p.l2norm == "large" else 1
    state = Operand((p.batch, value_heads, p.key_dim, p.value_dim), "parameter", widen(p.dtype))
    return omit_unset(
        {
            "q": Operand(keys, "parameter", scale=size),
            "k": Operand(keys, "parameter", scale=size, prepare=None if p.l2norm else _normalise),
            "v": Operand((*gates, p.value_dim)),
            "g": _make_log_decay(gates, p),
            "beta": Operand(gates, "parameter", prepare=lambda x, _: squash(x) * most_written),
            "scale": p.scale,
            "initial_state": p.state in ("initial", "both") and state,
            "output_final_state": p.state in ("final", "both"),
            "use_qk_l2norm_in_kernel": bool(p.l2norm),
            "cu_seqlens": bounds,
        }
    )
