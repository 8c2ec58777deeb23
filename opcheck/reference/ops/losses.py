"""Loss functions. CTC has a module of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Value, Var, arithmetic, as_var, detach, map_gradient, using
from opcheck.reference.ops.common import RANK, SIZES, make_shape, omit_unset
from opcheck.reference.primitives.allowances import add_slope_error, store
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.functions import absolute, log_sigmoid
from opcheck.reference.primitives.shapes import gather, take
from opcheck.reference.primitives.softmax import log_softmax

DEPRECATED = ("size_average", "reduce")
IGNORED = -100
WEIGHTS = (0.25, 2.0)
RARE_TARGETS = ("ignored_first", "ignored_minus_1", "ignored_beyond", "all_ignored")
# As where a prompt or the padding counts for nothing, whole chunks of rows are ignored.
SWEPT_TARGETS = ("ignored_start", "ignored_end")
CLASS_WEIGHTS = Option(False, True, sweep=("zeros",))
_OTHER_FLOAT = {
    "float64": "float32",
    "float32": "float16",
    "float16": "bfloat16",
    "bfloat16": "float16",
}
SHARED: dict[str, Any] = {
    "reduction": Option("mean", "sum", "none"),
    "weight": Option(False, True),
    "large": batched("input", "target", reduction="none"),
}
PAIRED: dict[str, Any] = {
    **SIZES,
    "rank": RANK,
    "invalid": {
        "shapes": lambda p: {"target": Operand((p.rows, p.cols + 1))},
        "reduction": lambda p: {"reduction": "median"},
    },
    **SHARED,
}


def _build_options(p: Params, weight: Operand) -> Arguments:
    reduction = {} if p.reduction == "mean" else {"reduction": p.reduction}
    return reduction | ({"weight": weight} if p.weight else {})


def reduce_losses(losses: Var, reduction: str, count: Value) -> Var:
    if reduction == "none":
        return store(losses)
    # Each loss's share of the upstream gradient may be stored, though it is subnormal.
    losses = map_gradient(losses, store)
    with using(arithmetic().with_wide_range):
        total = losses.sum() / count if reduction == "mean" else losses.sum()
    return store(total)


@space(**PAIRED, values=("positive", "offset", "tiny", "ties", "nan", "inf"))
def distance_cases(p: Params) -> Arguments:
    shape = make_shape(p)
    weight = Operand(shape, "constant", domain=WEIGHTS)
    return {"input": Operand(shape), "target": Operand(shape)} | _build_options(p, weight)


def _define_distance(name: str, penalty: Callable[[Var], Var]) -> None:
    @op("losses", distance_cases, name=name, not_covered=DEPRECATED)
    def loss(input: Var, target: Var, *, reduction: str = "mean", weight: Var | None = None) -> Var:
        """With a weight, the mean divides by the sum of the weights."""
        losses = penalty(input - target)
        if weight is None:
            return reduce_losses(losses, reduction, input.size)
        return reduce_losses(losses * weight, reduction, weight.sum())


_define_distance("mse_loss", lambda gap: gap * gap)
_define_distance("l1_loss", absolute)


@space(
    **PAIRED,
    pos_weight=Option(False, True, rare=("column", "whole")),
    target=Option("soft", "hard"),
    values=("broad", "saturated", "tiny", "ties", "nan"),
)
def binary_cases(p: Params) -> Arguments:
    shape, hard = make_shape(p), p.target == "hard"
    shapes = {"column": (*shape[:-1], 1)[: p.rank], "whole": shape}
    weight = Operand(shapes.get(p.pos_weight, shape[-1:]), "constant", domain=WEIGHTS)
    target = Operand(
        shape, "parameter", domain=(0, 1), prepare=lambda x, _: np.rint(x) if hard else x
    )
    arguments = {"input": Operand(shape), "target": target} | _build_options(p, weight)
    return arguments | ({"pos_weight": weight} if p.pos_weight else {})


@op("losses", binary_cases, not_covered=DEPRECATED)
def binary_cross_entropy_with_logits(
    input: Var,
    target: Var,
    weight: Var | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Var | None = None,
) -> Var:
    log_yes = log_sigmoid(input)
    # This difference cancels, and so do the common formulas.
    log_no = store(log_yes) - input
    losses = -(target * (log_yes if pos_weight is None else log_yes * pos_weight))
    losses = losses - (1 - target) * log_no
    if pos_weight is not None:
        # The common gradient starts from pos_weight * target + 1, and keeps that sum's rounding.
        losses = add_slope_error(losses, input, detach(pos_weight) * detach(target) + 1)
    return reduce_losses(losses if weight is None else losses * weight, reduction, input.size)


def _draw_from(low: int, high: int, values: Array, rng: Generator) -> Array:
    return rng.integers(low, high, values.shape)


def make_class_weights(p: Params) -> Operand:
    """With `weight=zeros`, every third class counts for nothing."""
    weight = Operand((p.classes,), "constant", domain=WEIGHTS)
    is_kept = np.arange(p.classes) % 3 != 2
    return replace(weight, prepare=lambda x, _: x * is_kept) if p.weight == "zeros" else weight


def build_labels(p: Params, shape: Shape) -> Arguments:
    """Return `target`, in which every third label may be ignored, and an unusual `ignore_index`."""
    own = {"ignored_class": 1, "ignored_first": 0, "ignored_minus_1": -1}
    ignored = (own | {"ignored_beyond": p.classes + 248}).get(p.target, IGNORED)

    def draw(values: Array, rng: Generator) -> Array:
        labels = rng.integers(0, p.classes, shape)
        places = np.arange(labels.size).reshape(shape)
        is_ignored = {
            "all_ignored": places >= 0,
            "ignored_start": places < labels.size * 3 // 4,
            "ignored_end": places > labels.size // 4,
        }.get(p.target, places % 3 == 1)
        return np.where(is_ignored & ("ignored" in p.target), ignored, labels)

    target = Operand(shape, "constant", "int64", prepare=draw, choices=p.classes)
    return {"target": target} | ({} if ignored == IGNORED else {"ignore_index": ignored})


@space(
    rows=Size(5),
    classes=Size(7, least=2, most=2**14 + 1),
    form=Option("matrix", "image", apart=("unbatched",), rare=("sequence",)),
    target=Option(
        "classes",
        "ignored",
        "ignored_class",
        "probabilities",
        rare=(*RARE_TARGETS, "unnormalised", "masked"),
        sweep=SWEPT_TARGETS,
    ),
    label_smoothing=Option(0.0, 0.25, rare=(1.0,)),
    mixed=Option(False, apart=(True,)),
    **dict[str, Any](SHARED, weight=CLASS_WEIGHTS),
    values=("positive", "broad", "saturated", "offset", "sunken", "constant", "nan"),
    typical=(
        {"rows": (2,), "classes": (50_257,), "form": ("matrix",), "target": ("masked", "ignored")},
    ),
    invalid={
        "batch_size": lambda p: {"input": Operand((p.rows + 1, p.classes))},
        "weight_size": lambda p: {"weight": Operand((p.classes + 1,), "constant")},
        "label_smoothing": lambda p: {"label_smoothing": 1.5},
    },
)
def cross_entropy_cases(p: Params) -> Arguments | None:
    forms = {"matrix": ((p.rows,), ()), "image": ((p.rows,), (2, 3)), "unbatched": ((), ())}
    outer, inner = forms.get(p.form, ((2,), (p.rows,)))
    shape = (*outer, p.classes, *inner)

    def normalise(values: Array, rng: Generator) -> Array:
        return values / values.sum(len(outer), keepdims=True)

    arguments = {"input": Operand(shape)} | build_labels(p, (*outer, *inner))
    if is_soft := p.target in ("probabilities", "unnormalised"):
        prepare = normalise if p.target == "probabilities" else None
        arguments["target"] = Operand(shape, "parameter", domain=(0, 1), prepare=prepare)
    if p.target == "masked":  # as when a vocabulary is padded, or a grammar bans tokens
        if p.label_smoothing:
            return None
        banned = p.classes * 3 // 4
        is_banned = (np.arange(p.classes) < banned).reshape(-1, *[1] * len(inner))
        arguments["input"] = Operand(shape, prepare=lambda x, _: np.where(is_banned, -np.inf, x))
        labels = partial(_draw_from, banned, p.classes)
        arguments["target"] = replace(arguments["target"], prepare=labels, choices=0)
    arguments |= omit_unset({"label_smoothing": p.label_smoothing})
    weight = make_class_weights(p)
    arguments |= _build_options(p, weight)
    if not p.mixed:
        return arguments
    # With these, PyTorch's result has a type that holds both.
    if is_soft or p.label_smoothing:
        return None
    return arguments | {"weight": replace(weight, dtype=_OTHER_FLOAT[p.dtype])}


@op("losses", cross_entropy_cases, not_covered=DEPRECATED)
def cross_entropy(
    input: Var,
    target: Var,
    weight: Var | None = None,
    *,
    ignore_index: int = IGNORED,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Var:
    axis = min(input.ndim - 1, 1)
    costs, classes = -log_softmax(input, axis).moveaxis(axis, -1), input.shape[axis]
    costs = costs if weight is None else costs * weight
    with using(arithmetic().with_wide_range):
        if target.shape == input.shape:
            wanted = target.moveaxis(axis, -1)
            if label_smoothing:
                wanted = wanted * (1 - label_smoothing) + label_smoothing / classes
            losses, count = (costs * wanted).sum(-1), as_var(input.size / classes)
        else:
            counted = np.array(target.exact != ignore_index)
            labels = np.where(counted, target.integers, 0)
            losses = gather(costs, labels[..., None])[..., 0]
            if label_smoothing:
                floor = label_smoothing / classes
                losses = losses * (1 - label_smoothing) + costs.sum(-1) * floor
            shares = counted if weight is None else where(counted, take(weight, labels), 0.0)
            losses, count = where(counted, losses, 0.0), as_var(shares).sum()
    return reduce_losses(losses, reduction, count)
