"""Pairs of a transformer's layers that libraries fuse into one kernel."""

from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Size, Space, select_unusual, space
from opcheck.core.case import Arguments
from opcheck.core.dtypes import HALF_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, arithmetic, using
from opcheck.reference.ops.activations import gelu, silu
from opcheck.reference.ops.common import get_init_scale, make_shape, omit_unset
from opcheck.reference.ops.elementwise import apply_conventions
from opcheck.reference.ops.losses import (
    CLASS_WEIGHTS,
    IGNORED,
    RARE_TARGETS,
    SWEPT_TARGETS,
    build_labels,
    cross_entropy,
    make_class_weights,
)
from opcheck.reference.ops.normalisation import TYPICAL_ROWS, VALUES, rms_norm
from opcheck.reference.primitives.allowances import or_nan_gradient
from opcheck.reference.primitives.attention import cap_softly
from opcheck.reference.primitives.shapes import split_sizes

_SIZES: dict[str, Any] = {"rows": Size(5, most=1025), "cols": Size(19, least=1, most=2**14 + 1)}
_RANK = Option(2, 3, apart=(1,), rare=(4,))
_EPS: dict[str, Any] = {"eps": Option(1e-6, 0.25, rare=(1e-12,))}


@space(
    **_SIZES,
    rank=_RANK,
    **_EPS,
    float32_parameters=Option(False, apart=(True,)),
    values=VALUES,
    invalid={
        "residual_size": lambda p: {"residual": Operand((p.rows + 1, p.cols))},
        "weight_size": lambda p: {"weight": Operand((p.cols + 1,))},
    },
    bulk=2**15,
    large=batched("input", "residual"),
    typical=(TYPICAL_ROWS,),
)
def add_rms_norm_cases(p: Params) -> Arguments | None:
    if p.float32_parameters and p.dtype not in HALF_DTYPES:
        return None
    return {
        "input": Operand(make_shape(p)),
        "residual": Operand(make_shape(p)),
        "weight": Operand((p.cols,), "parameter", "float32" if p.float32_parameters else None),
    } | select_unusual(p, _EPS)


@op("transformer", add_rms_norm_cases, outputs=("output", "residual_out"), rules={"amp": "float32"})
def add_rms_norm(input: Var, residual: Var, weight: Var, eps: float = 1e-6) -> tuple[Var, Var]:
    """As vLLM's `fused_add_rms_norm`, but not in place.

    It returns the norm of the sum along the last axis, and the sum. The norm may be that of the
    rounded sum or of the exact one.
    """
    total = input + residual
    return rms_norm(total, total.shape[-1:], weight, eps), total


def _make_gated_space(**options: Any) -> Space:
    @space(
        rows=Size(5, most=257),
        cols=Size(19, least=1),
        rank=_RANK,
        **options,
        values=("broad", "saturated", "tiny", "ties", "nan", "inf"),
        invalid={"odd_width": lambda p: {"input": Operand((p.rows, 2 * p.cols + 1))}},
        bulk=2**15,
        large=batched("input"),
    )
    def gated_cases(p: Params) -> Arguments:
        return {"input": Operand((*make_shape(p)[:-1], 2 * p.cols))} | select_unusual(p, options)

    return gated_cases


def _split_gate(input: Var) -> list[Var]:
    if input.shape[-1] % 2:
        raise ValueError("the last axis must have an even size")
    return split_sizes(input, [input.shape[-1] // 2] * 2, -1)


@op("transformer", _make_gated_space())
def silu_and_mul(input: Var) -> Var:
    """As vLLM's: the last axis holds the gate and then `up`, and the result is silu(gate) * up."""
    gate, up = _split_gate(input)
    return apply_conventions(silu(gate) * up, [gate, up])


@op("transformer", _make_gated_space(approximate=Option("none", "tanh")))
def gelu_and_mul(input: Var, approximate: str = "none") -> Var:
    """Like `silu_and_mul`, with `gelu`. With "tanh" it is vLLM's `gelu_tanh_and_mul`."""
    gate, up = _split_gate(input)
    return apply_conventions(gelu(gate, approximate=approximate) * up, [gate, up])


_LOSS_OPTIONS: dict[str, Any] = {
    "reduction": Option("mean", "sum", "none"),
    "label_smoothing": Option(0.0, 0.25, rare=(1.0,)),
    "softcap": Option(None, extensions=(1.5,), sweep=(2.0, 30.0), refusable=True),
}


@space(
    rows=Size(5, most=1025),
    features=Size(6, least=1, most=1025),
    classes=Size(7, least=2),
    target=Option("classes", "ignored", "ignored_class", rare=RARE_TARGETS, sweep=SWEPT_TARGETS),
    linear_bias=Option(False, True),
    weight=CLASS_WEIGHTS,
    **_LOSS_OPTIONS,
    values=("positive", "broad", "saturated", "constant", "nan"),
    invalid={
        "features": lambda p: {"input": Operand((p.rows, p.features + 1))},
        "batch_size": lambda p: {"input": Operand((p.rows + 1, p.features))},
        "reduction": lambda p: {"reduction": "median"},
    },
    bulk=2**14,
    # Kernels cut the rows into chunks by the ratio of the classes to the features.
    typical=(
        {
            "rows": (33, 64, 130),
            "features": (16, 64),
            "classes": (130, 256),
            "target": ("ignored", *SWEPT_TARGETS),
        },
    ),
    # The logits pass these sizes too, if a kernel holds them all.
    large=batched("input", "target", reduction="none"),
)
def linear_cross_entropy_cases(p: Params) -> Arguments:
    per_class = Operand((p.classes,), "parameter")
    optional = {
        "linear_bias": p.linear_bias and per_class,
        "weight": p.weight and make_class_weights(p),
    }
    scale = get_init_scale(p.features)
    return {
        "input": Operand((p.rows, p.features)),
        "linear_weight": Operand((p.classes, p.features), "parameter", scale=scale),
        **build_labels(p, (p.rows,)),
        **omit_unset(optional),
        **select_unusual(p, _LOSS_OPTIONS),
    }


@op(
    "transformer",
    linear_cross_entropy_cases,
    rules={"amp": "float32", "constants": ("weight",)},
    not_covered=("options", "probabilities as targets", "weights of more than two axes"),
)
def linear_cross_entropy(
    input: Var,
    linear_weight: Var,
    target: Var,
    *,
    linear_bias: Var | None = None,
    weight: Var | None = None,
    reduction: str = "mean",
    ignore_index: int = IGNORED,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Var:
    """`cross_entropy` of `linear`, as in PyTorch 2.13. Logits may be stored in the tested dtype.

    `softcap` is that of Liger's fused kernel: the logits become softcap * tanh(logits / softcap).
    A mean over no counted target is NaN, with gradients of zero or NaN.
    """
    logits = input @ linear_weight.mT
    logits = logits if linear_bias is None else logits + linear_bias
    with using(arithmetic().with_wide_range):
        logits = cap_softly(logits, softcap)
    is_mean_of_nothing = reduction == "mean" and (target.exact == ignore_index).all()
    logits = or_nan_gradient(logits, np.array(is_mean_of_nothing))
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    loss: Var = cross_entropy(logits, target, weight, reduction=reduction, **options)
    return loss
