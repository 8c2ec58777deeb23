"""Dropout."""

from collections.abc import Sequence

from opcheck.backends.cupy import generator
from opcheck.backends.cupy.ops.arguments import need, wrap_axes
from opcheck.backends.cupy.ops.pointwise import apply_formula
from opcheck.backends.cupy.tensor import Tensor


def compute_dropout_scale(rate: float) -> float:
    need(0 <= rate <= 1, f"the rate of dropout must lie between 0 and 1, not {rate}")
    return 1 / (1 - rate) if rate < 1 else 0.0


def dropout(
    input: Tensor, p: float = 0.5, training: bool = True, *, axes: Sequence[int] = ()
) -> Tensor:
    scale, shared = compute_dropout_scale(p), wrap_axes(axes, input.ndim)
    if not (training and p):
        return input
    kept = generator.draw_mask(tuple(1 if a in shared else n for a, n in enumerate(input.shape)), p)
    expressions = ("x * (kept * scale)", "g * (kept * scale)")
    return apply_formula(expressions, {"x": input, "kept": kept, "scale": scale})


KERNELS = {"dropout": dropout}
