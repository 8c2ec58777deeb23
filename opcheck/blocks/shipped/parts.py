"""The sizes, layers and registry that the shipped blocks are made with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opcheck.blocks.definition import BlockDefinition, Input, parse_inputs
from opcheck.cases.space import Size
from opcheck.core.dtypes import DEFAULT_FLOATS

# Short aliases for annotations: B is a tracer, and T one of its tensors.
B = Any
T = Any
Function = Callable[..., Any]

SIZES = {
    "batch": Size(3, least=1, most=33),
    "channels": Size(4, least=1, most=33),
    "height": Size(6, least=2, most=33),
    "width": Size(7, least=4, most=65),
    "steps": Size(5, least=3, most=17),
}
ROWS = ("batch", "width")
IMAGES = {
    1: ("batch", "channels", "width"),
    2: ("batch", "channels", "height", "width"),
    3: ("batch", "channels", 2, 4, "width"),
}


class Blocks(list[BlockDefinition]):
    """A group of shipped blocks, whose names begin with the group's."""

    def __init__(self, group: str) -> None:
        self._group = group

    def add(
        self,
        name: str = "",
        summary: str = "",
        dtypes: tuple[str, ...] = DEFAULT_FLOATS,
        sizes: Mapping[str, Size] | None = None,
        **inputs: Sequence[int | str] | Input,
    ) -> Callable[[Function], Function]:
        """Return a decorator that adds a block. By default it varies the SIZES that it names."""
        given = parse_inputs(inputs)
        used = {k: v for k, v in SIZES.items() if any(k in x.shape for x in given.values())}

        def register(function: Function) -> Function:
            function.__doc__ = summary or function.__doc__
            full_name = f"{self._group}_{name or function.__name__}"
            self.append(BlockDefinition(full_name, function, given, sizes or used, dtypes))
            return function

        return register


def linear(b: B, name: str, x: T, width: int) -> T:
    weight = b.parameter(f"{name}_weight", (width, x.shape[-1]))
    return b.linear(x, weight, b.parameter(f"{name}_bias", (width,), scale=0.25))


def conv(
    b: B, name: str, x: T, channels: int, size: int = 3, bias: bool = True, **options: Any
) -> T:
    """Apply a convolution that keeps the image's size, unless it has a stride."""
    rank = x.ndim - 2
    weight = b.parameter(f"{name}_weight", (channels, x.shape[1], *[size] * rank))
    shift = b.parameter(f"{name}_bias", (channels,), scale=0.25) if bias else None
    return getattr(b, f"conv{rank}d")(x, weight, shift, padding=size // 2, **options)


def conv_transpose(b: B, name: str, x: T, channels: int) -> T:
    rank = x.ndim - 2
    weight = b.parameter(f"{name}_weight", (x.shape[1], channels, *[2] * rank))
    bias = b.parameter(f"{name}_bias", (channels,), scale=0.25)
    return getattr(b, f"conv_transpose{rank}d")(x, weight, bias, stride=(1, 1, 2)[-rank:])


def declare_affine(b: B, name: str, size: int, dtype: str | None = None) -> tuple[T, T]:
    weight = b.parameter(f"{name}_weight", (size,), dtype=dtype, between=(0.5, 1.5))
    return weight, b.parameter(f"{name}_bias", (size,), dtype=dtype, scale=0.25)


def declare_statistics(b: B, name: str, x: T) -> tuple[T, ...]:
    """Declare a norm's statistics and parameters: float32 beside 16-bit data, as is usual."""
    size, dtype = x.shape[1], "float64" if x.dtype == "float64" else "float32"
    mean = b.state(f"{name}_mean", (size,), dtype=dtype, between=(-0.5, 0.5))
    return mean, b.state(f"{name}_var", (size,), dtype=dtype), *declare_affine(b, name, size, dtype)


def batch_norm(b: B, name: str, x: T) -> T:
    return b.batch_norm(x, *declare_statistics(b, name, x), training=b.training)


def layer_norm(b: B, name: str, x: T) -> T:
    return b.layer_norm(x, x.shape[-1:], *declare_affine(b, name, x.shape[-1]))


def lstm(b: B, x: T, hidden: int, bidirectional: bool = False) -> T:
    sweeps = range(1 + bidirectional)
    widths = {"input": x.shape[-1], "hidden": hidden}
    weights = [
        b.parameter(f"{k}_weight{n}", (4 * hidden, w)) for n in sweeps for k, w in widths.items()
    ]
    biases = [
        b.parameter(f"{k}_bias{n}", (4 * hidden,), scale=0.25) for n in sweeps for k in widths
    ]
    return b.lstm(x, weights, biases, bidirectional=bidirectional)
