"""Random graphs of the ops that the passes act on, and of some that stop them."""

from collections.abc import Sequence
from contextlib import suppress
from random import Random

from opcheck.blocks.shipped.parts import B, T, batch_norm, conv, conv_transpose
from opcheck.core.errors import UsageError

# None of these ops lets values grow far.
_UNARY = ("tanh", "sin", "sigmoid", "neg", "relu", "softsign", "silu", "abs")
_BINARY = ("add", "sub", "mul", "maximum")


def random_graph(b: B, inputs: Sequence[T], rng: Random, steps: int) -> list[T]:
    """Apply random ops, and return the unused results. Ops that do not fit are skipped."""
    tensors, unused = list(inputs), dict[T, None]()
    for number in range(steps):
        x, y = tensors[-1 - min(rng.randrange(4), len(tensors) - 1)], rng.choice(tensors)
        with suppress(UsageError):
            tensors.append(_add_random_op(b, f"layer{number}", x, y, rng))
            unused = {t: None for t in unused if t is not x} | {tensors[-1]: None}
    return list(unused) or tensors[:1]


def _add_random_op(b: B, name: str, x: T, y: T, rng: Random) -> T:
    kind, axis = rng.randrange(16), rng.randrange(x.ndim)
    before, is_image = (slice(None),) * axis, x.ndim in (3, 4, 5)
    if kind < 3:
        return getattr(b, rng.choice(_BINARY))(x, y)
    if kind == 3:
        return b.where(x > 0.25, x, y)
    if kind == 4 and x.shape[axis] > 1:
        return x[(*before, slice(1, None))] * x[(*before, slice(-1))]
    if kind == 5:
        return x[(*before, slice(None, None, rng.choice((2, -1))))]
    if kind == 6:
        return b.reshape(x, x.shape[::-1])
    if kind == 7:
        return b.permute(x, rng.sample(range(x.ndim), x.ndim))
    if kind == 8:
        return b.softmax(x, axis)
    if kind == 9:
        shape = (x.shape[axis],) + (1,) * (x.ndim - axis - 1)
        return x * b.parameter(f"{name}_gain", shape, scale=1)
    if kind in (10, 11) and is_image:
        return rng.choice((conv, conv, conv_transpose))(b, name, x, x.shape[1])
    if kind == 12 and is_image and x.shape[0] * x.shape[-1] > 3:
        return batch_norm(b, name, x)
    if kind == 13 and is_image and min(x.shape[2:]) > 1:
        return getattr(b, f"avg_pool{x.ndim - 2}d")(x, 2, 1)
    if kind == 14 and x.ndim > 1:
        return b.prelu(x, b.parameter(f"{name}_slopes", x.shape[1:2]))
    return getattr(b, rng.choice(_UNARY))(x)
