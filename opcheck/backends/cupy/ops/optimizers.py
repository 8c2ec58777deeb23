"""Optimizers: one fused kernel for each tensor and step."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.formulas import Value, assign
from opcheck.backends.cupy.indexing import bincount, view_along_axis
from opcheck.backends.cupy.ops.arguments import need
from opcheck.backends.cupy.sparse import SparseTensor, densify
from opcheck.backends.cupy.tensor import Tensor

Tensors = Sequence[Tensor]
Gradients = Sequence[Tensor | SparseTensor]
# Maps a step's number to the statements that update `w` and the states from `g`, and their scalars.
Rule = Callable[[int], tuple[str, Mapping[str, float]]]

_DECAY = "if (decay != 0) g += decay * w;"


def _apply_steps(
    rule: Rule,
    params: Tensors,
    grads: Gradients,
    states: Mapping[str, Tensors | None],
    maximize: bool = False,
    step: int = 0,
    masters: Tensors | None = None,
    lazy: bool = False,
) -> None:
    lists = {name: own for name, own in {"w": masters or params, **states}.items() if own}
    need(params and len(grads) % len(params) == 0, "each step needs a gradient for each parameter")
    shapes = [param.shape for param in params]
    for tensors in lists.values():
        need([x.shape for x in tensors] == shapes, "the state must have the parameters' shapes")
    fitting = shapes * (len(grads) // len(params))
    need([g.shape for g in grads] == fitting, "the gradients must have the parameters' shapes")

    opening = "".join(f"{name} = old_{name}; " for name in lists)
    closing = "rounded = w" if masters else ""
    for position, gradient in enumerate(grads):
        done, n = divmod(position, len(params))
        update, scalars = rule(step + done + 1)
        targets = {name: tensors[n] for name, tensors in lists.items()}
        operands: dict[str, Value] = {f"old_{name}": x for name, x in targets.items()}
        operands |= {"gradient": densify(gradient), "direction": -1 if maximize else 1, "stored": 1}
        if lazy and isinstance(gradient, SparseTensor):
            counts = bincount(gradient.rows, shapes[n][0])
            operands["stored"] = view_along_axis(counts, 0, len(shapes[n]))
        assign(
            f"{opening}if (stored) {{ T g = direction * gradient; {update}; }} {closing}",
            targets | ({"rounded": params[n]} if masters else {}),
            **operands,
            **scalars,
        )


def sgd(
    params: Tensors,
    grads: Gradients,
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
    need(momentum_buffers or not momentum, "momentum needs momentum_buffers")
    carried = """buffer = is_first ? g : momentum * buffer + undamped * g;
    g = nesterov ? g + momentum * buffer : buffer;"""
    update = f"{_DECAY} {carried if momentum_buffers else ''} w -= lr * g"
    scalars = {"lr": lr, "decay": weight_decay, "momentum": momentum, "nesterov": nesterov}

    def rule(number: int) -> tuple[str, Mapping[str, float]]:
        return update, scalars | {"undamped": 1 - dampening, "is_first": number == 1}

    _apply_steps(rule, params, grads, {"buffer": momentum_buffers}, maximize, step, masters, lazy)


def adam(
    is_decoupled: bool,
    params: Tensors,
    grads: Gradients,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors | None = None,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    maximize: bool = False,
    step: int = 0,
    masters: Tensors | None = None,
    lazy: bool = False,
) -> None:
    square = "peak = larger(peak, second)" if max_exp_avg_sqs else "second"
    update = f"""{"w *= shrink;" if is_decoupled else _DECAY}
    first = beta1 * first + rest1 * g;
    second = beta2 * second + rest2 * g * g;
    w -= rate * (first / (sqrt({square}) / root + eps))"""
    scalars = {"decay": weight_decay, "shrink": 1 - lr * weight_decay, "eps": eps}
    scalars |= {"beta1": betas[0], "rest1": 1 - betas[0], "beta2": betas[1], "rest2": 1 - betas[1]}

    def rule(number: int) -> tuple[str, Mapping[str, float]]:
        first, second = (1 - beta**number for beta in betas)
        return update, scalars | {"rate": lr / first, "root": second**0.5}

    states = {"first": exp_avgs, "second": exp_avg_sqs, "peak": max_exp_avg_sqs}
    _apply_steps(rule, params, grads, states, maximize, step, masters, lazy)


KERNELS: dict[str, Kernel] = {
    "sgd": sgd,
    "adam": partial(adam, False),
    "adamw": partial(adam, True, weight_decay=0.01),
}
