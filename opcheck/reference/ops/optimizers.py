"""Optimizers, as functions that take several steps. See docs/checks.md for their arguments."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.case import Arguments
from opcheck.core.dtypes import HALF_DTYPES
from opcheck.core.operand import DENSE, ROWS, Operand
from opcheck.reference.definition import op, update_state
from opcheck.reference.engine import Var, arithmetic, as_var, using
from opcheck.reference.ops.common import omit_unset
from opcheck.reference.ops.sparse import HALF_FILLED, make_operand
from opcheck.reference.primitives.allowances import add_error, store
from opcheck.reference.primitives.choices import maximum, where
from opcheck.reference.primitives.functions import sqrt
from opcheck.reference.primitives.shapes import concat, split_sizes
from opcheck.reference.primitives.sparse import SparseVar

Tensors = list[Var]
# From the number of this step, a weight, its gradient and its state: the new weight and state.
Step = Callable[..., tuple[Var, ...]]

NOT_COVERED = ("differentiable", "a tensor as `lr`", "gradients that repeat a row")
# The place of an empty tensor beside two full ones.
_WITH_EMPTY = {"empty_first": 0, "empty_middle": 1, "empty_last": 2}
SHARED: dict[str, Any] = {
    "length": Size(19),
    "rows": Size(3, least=1, most=257),
    # One launch of PyTorch's multi-tensor kernels takes at most 64 pairs.
    "tensors": Option(2, 1, apart=(66,), rare=(*_WITH_EMPTY,), sweep=(3, 7, 25, 37, 49, 111)),
    "steps": Option(2, 1, 4),
    # By step 400, one of Adam's two corrections has become 1.
    "step": Option(0, 7, 400, rare=(1, 70_000), sweep=(2, 255, 2048)),
    "lr": Option(0.25, None),
    "weight_decay": Option(None, 0.125, rare=(0.0,)),
    "maximize": Option(False, True),
    "gradient": Option(DENSE, apart=(ROWS, "lazy"), rare=("zeros", "tiny")),
    "masters": Option(False, apart=(True,)),
    "invalid": {"shapes": lambda p: {"grads": [Operand((p.length + 1,))] * 2}},
    "bulk": 2**15,
}


def _build_arguments(p: Params, state: dict[str, Operand], *options: str) -> Arguments | None:
    """Return an optimizer's arguments. `state` has a template for each list of state tensors."""
    narrow = p.dtype in HALF_DTYPES
    # In 16 bits the default rate would leave the weights as they are.
    if (p.masters and not narrow) or (p.lr is None and narrow and not p.masters):
        return None
    count = 2 if p.tensors in _WITH_EMPTY else p.tensors
    small = [(i % 5 + 1,) for i in range(count)]
    shapes = [(p.rows, p.length), (2, 3, 2, p.rows), *small][:count]
    if p.tensors in _WITH_EMPTY:
        shapes.insert(_WITH_EMPTY[p.tensors], (0, 3))
    storage = ROWS if p.gradient in (ROWS, "lazy") else DENSE
    # Gradients keep away from zero, so that their squares do not vanish in float16.
    details = {"requires_grad": False, "prepare": lambda x, _: x + np.copysign(1, x)}
    if p.gradient in ("zeros", "tiny"):  # here `eps` decides, and float16 does not hold it
        if p.dtype == "float16":
            return None
        factors = [0, 1, 0] if p.gradient == "zeros" else [2**-27]
        details["prepare"] = lambda x, _: x * np.resize(factors, x.shape)
    grads = [make_operand(storage, shape, HALF_FILLED, **details) for shape in shapes]
    if p.masters:  # master weights are there for updates that 16 bits would lose
        grads[-1] = replace(grads[-1], scale=2**-12, prepare=None)
    state = state | ({"masters": Operand((), "state")} if p.masters else {})
    dtype = "float32" if p.masters else None
    given = {n: getattr(p, n) for n in ("step", "lr", "weight_decay", "maximize", *options)}
    given["lazy"] = p.gradient == "lazy"
    arguments = {"params": [Operand(shape, "state") for shape in shapes], "grads": grads * p.steps}
    for name, template in state.items():
        arguments[name] = [replace(template, shape=shape, dtype=dtype) for shape in shapes]
    return arguments | omit_unset(given) | ({"weight_decay": 0.0} if p.weight_decay == 0 else {})


def _run_steps(
    take_step: Step,
    params: Tensors,
    grads: Tensors,
    states: list[Tensors | None],
    done: int,
    masters: Tensors | None,
    lazy: bool,
) -> None:
    """Take a step for each set of gradients, on all tensors end to end, and update the state."""

    def join(tensors: Tensors) -> Var:
        return concat([tensor.flatten() for tensor in tensors], 0)

    lists = [tensors for tensors in (masters or params, *states) if tensors]
    values = [join(tensors) for tensors in lists]
    with using(arithmetic().in_accumulator if masters else arithmetic()):
        starts = arithmetic().repeat_dither(range(0, len(grads), len(params)))
        for step, start in enumerate(starts, start=done + 1):
            own = grads[start : start + len(params)]
            new = list(take_step(step, values[0], join(own), *values[1:]))
            if lazy and (masks := [g.stored.ravel() for g in own if isinstance(g, SparseVar)]):
                is_stored = np.concatenate(masks)
                new = [where(is_stored, *pair) for pair in zip(new, values, strict=True)]
            values = new
    for tensors, value in zip(lists, values, strict=True):
        parts = split_sizes(value, [tensor.size for tensor in tensors], 0)
        for tensor, part in zip(tensors, parts, strict=True):
            update_state(tensor, part.reshape(*tensor.shape))
    for param, master in zip(params, masters or (), strict=False):
        update_state(param, store(master))


def _one_minus(beta: float, power: int = 1) -> Var:
    """Return 1 - beta**power, where a kernel may have taken beta as a float32."""
    return add_error(as_var(1 - beta**power), lambda: np.array(power * beta**power))


@space(
    **SHARED,
    momentum=Option(0.875, 0, sweep=(0.25, 1.0)),
    dampening=Option(0, 0.25, rare=(1,)),
    nesterov=Option(False, True),
    values=("large", "nan", "inf"),
)
def sgd_cases(p: Params) -> Arguments | None:
    if p.nesterov and (p.dampening or not p.momentum):
        return None
    state = {"momentum_buffers": Operand((), "state")} if p.momentum else {}
    return _build_arguments(p, state, "momentum", "dampening", "nesterov")


@op("optimizers", sgd_cases, outputs=(), not_covered=NOT_COVERED)
def sgd(
    params: Tensors,
    grads: Tensors,
    momentum_buffers: Tensors | None = None,
    *,
    lr: float = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    maximize: bool = False,
    step: int = 0,
    masters: Tensors | None = None,
    lazy: bool = False,
) -> None:
    """The very first step sets the buffers to the gradient, whatever they held."""

    def take_step(number: int, weight: Var, g: Var, buffer: Var | None = None) -> tuple[Var, ...]:
        g = -g if maximize else g
        g = g + weight_decay * weight if weight_decay else g
        if buffer is None:
            return (weight - lr * g,)
        buffer = g if number == 1 else momentum * buffer + (1 - dampening) * g
        return weight - lr * (g + momentum * buffer if nesterov else buffer), buffer

    _run_steps(take_step, params, grads, [momentum_buffers], step, masters, lazy)


@space(
    **SHARED,
    betas=Option(None, (0.5, 0.75), rare=((0.0, 0.75), (0.25, 0.0))),
    eps=Option(None, 0.25),
    amsgrad=Option(False, True),
    values=("broad", "nan"),
)
def adam_cases(p: Params) -> Arguments | None:
    # A row that never had a gradient would divide by an `eps` that float16 cannot hold.
    zero = None if p.step or p.gradient == ROWS else lambda x, _: np.zeros(x.shape)
    mean = Operand((), "state", prepare=zero)
    square = replace(mean, domain=(0, math.inf), scale=1 if p.step else 2**-8)
    state = {"exp_avgs": mean if p.step else replace(mean, scale=2**-4), "exp_avg_sqs": square}
    return _build_arguments(
        p, state | ({"max_exp_avg_sqs": square} if p.amsgrad else {}), "betas", "eps"
    )


def _define_adam(name: str, usual_decay: float) -> None:
    @op("optimizers", adam_cases, name=name, outputs=(), not_covered=(*NOT_COVERED, "capturable"))
    def adam(
        params: Tensors,
        grads: Tensors,
        exp_avgs: Tensors,
        exp_avg_sqs: Tensors,
        max_exp_avg_sqs: Tensors | None = None,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = usual_decay,
        maximize: bool = False,
        step: int = 0,
        masters: Tensors | None = None,
        lazy: bool = False,
    ) -> None:
        """Giving `max_exp_avg_sqs` selects AMSGrad."""

        def take_step(
            number: int, weight: Var, g: Var, mean: Var, square: Var, peak: Var | None = None
        ) -> tuple[Var, ...]:
            g = -g if maximize else g
            if weight_decay and name == "adamw":
                weight = weight * (1 - lr * weight_decay)
            elif weight_decay:
                g = g + weight_decay * weight
            mean = betas[0] * mean + _one_minus(betas[0]) * g
            square = betas[1] * square + _one_minus(betas[1]) * g * g
            peaks = () if peak is None else (maximum(peak, square),)
            first, second = (_one_minus(beta, number) for beta in betas)
            spread = sqrt((*peaks, square)[0]) / sqrt(second) + eps
            return weight - lr / first * (mean / spread), mean, square, *peaks

        _run_steps(
            take_step, params, grads, [exp_avgs, exp_avg_sqs, max_exp_avg_sqs], step, masters, lazy
        )


_define_adam("adam", 0)
_define_adam("adamw", 0.01)
