"""Checks of arguments that many ops share."""

from collections.abc import Sequence

from opcheck.backends.cupy.tensor import Tensor
from opcheck.core.arrays import Shape

Axes = int | Sequence[int] | None
PerAxis = int | Sequence[int]


def need(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def need_shape(x: Tensor | None, shape: Shape, name: str) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {x.shape}")


def wrap_axis(dim: int, rank: int) -> int:
    """Return an axis counted from the front. As in PyTorch, a 0-d tensor has the axes 0 and -1."""
    count = max(rank, 1)
    if not -count <= dim < count:
        raise IndexError(f"a tensor with {rank} axes has no axis {dim}")
    return dim % count


def wrap_axes(dim: Axes, rank: int) -> Shape:
    """Return axes counted from the front. None stands for all."""
    dims = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = tuple(wrap_axis(each, rank) for each in dims)
    need(len(set(axes)) == len(axes), f"the axes {dim} name one twice")
    return axes if rank else ()


def expand_tuple(value: PerAxis, rank: int, name: str, least: int = 1) -> Shape:
    values = (value,) * rank if isinstance(value, int) else tuple(value)
    need(len(values) == rank, f"{name} must be one number, or {rank} of them")
    need(min(values) >= least, f"{name} must be at least {least}, not {value}")
    return values
