"""Optimizer steps and gradient clipping, on PyTorch's single-tensor, foreach and fused kernels."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from opcheck.backends.base import Kernel

Tensors = list[Tensor]
# Takes the number of steps so far, the weights, their gradients, and each list of state.
Step = Callable[..., None]

_REFUSED = re.compile("same dtype, device, and layout|check_fast_path_restrictions")


def _apply_steps(
    step_once: Step,
    first: int,
    params: Tensors,
    grads: Tensors,
    masters: Tensors | None,
    lazy: bool,
    *state: Tensors,
) -> None:
    if len(grads) % len(params):
        raise ValueError(f"{len(grads)} gradients are no whole steps of {len(params)} tensors")
    weights = masters or params
    for done in range(len(grads) // len(params)):
        own = [g.to(w.dtype) for g, w in zip(grads[done * len(params) :], weights, strict=False)]
        if any(g.shape != w.shape for g, w in zip(own, weights, strict=True)):
            raise ValueError("a gradient's shape differs from its weight's")
        if not (lazy and own[0].is_sparse):
            step_once(first + done, weights, own, *state)
            continue
        rows = [g.coalesce().indices()[0] for g in own]
        wholes = (weights, *state)
        parts = [[t[r] for t, r in zip(tensors, rows, strict=False)] for tensors in wholes]
        step_once(first + done, parts[0], [g.coalesce().values() for g in own], *parts[1:])
        for tensors, updated in zip(wholes, parts, strict=True):
            for tensor, own_rows, part in zip(tensors, rows, updated, strict=False):
                tensor[own_rows] = part
    for param, master in zip(params, masters or (), strict=False):
        param.copy_(master)


def _dispatch(kernel: str, function: Kernel, *args: Any, **kwargs: Any) -> None:
    try:
        function(*args, **kwargs, foreach=kernel == "foreach", fused=kernel == "fused")
    except RuntimeError as error:
        if kernel == "fused" and _REFUSED.search(str(error)):
            raise NotImplementedError("fused kernels take dense tensors of equal strides") from None
        raise


def _sgd(
    kernel: str,
    params: Tensors,
    grads: Tensors,
    momentum_buffers: Tensors | None = None,
    *,
    step: int = 0,
    masters: Tensors | None = None,
    lazy: bool = False,
    **given: Any,
) -> None:
    options: dict[str, Any] = {"lr": 1e-3, "momentum": 0, "dampening": 0, "weight_decay": 0}
    options |= {"nesterov": False, "maximize": False, **given}
    takes_sparse = kernel != "fused" and not (options["weight_decay"] or options["nesterov"])

    def step_once(done: int, weights: Tensors, own: Tensors, buffers: Tensors) -> None:
        own = own if takes_sparse else [g.to_dense() for g in own]
        # PyTorch makes the buffers in the first step.
        made: list[Any] = list(buffers) if done else [None] * len(buffers)
        _dispatch(kernel, sgd, weights, own, made, has_sparse_grad=own[0].is_sparse, **options)
        for buffer, new in zip(() if done else buffers, made, strict=False):
            buffer.copy_(new.to_dense())

    _apply_steps(step_once, step, params, grads, masters, lazy, momentum_buffers or [])


def _adam(
    kernel: str,
    decoupled: bool,
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors | None = None,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    step: int = 0,
    masters: Tensors | None = None,
    lazy: bool = False,
    **given: Any,
) -> None:
    options: dict[str, Any] = {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.01 * decoupled}
    options |= {"maximize": False, "beta1": betas[0], "beta2": betas[1], **given}
    options |= {"amsgrad": len(max_exp_avg_sqs or ()) > 0, "decoupled_weight_decay": decoupled}
    options["capturable"] = torch.compiler.is_compiling()  # as Dynamo sets it for torch.optim.Adam

    def step_once(done: int, weights: Tensors, own: Tensors, *state: Tensors) -> None:
        device = weights[0].device if kernel == "fused" or options["capturable"] else "cpu"
        counts = [torch.full((), float(done), device=device) for _ in weights]
        _dispatch(kernel, adam, weights, [g.to_dense() for g in own], *state, counts, **options)

    state = (exp_avgs, exp_avg_sqs, max_exp_avg_sqs or [])
    _apply_steps(step_once, step, params, grads, masters, lazy, *state)


def _clip_grad_norm(kernel: str, grads: Tensors, max_norm: float, **options: Any) -> Tensor:
    owners = []
    for gradient in grads:
        values = gradient._values() if gradient.is_sparse else gradient
        if values.numel() or not gradient.is_sparse:
            owners.append(torch.empty_like(values))
            owners[-1].grad = values
    if not owners:
        return torch.zeros((), dtype=grads[0].dtype, device=grads[0].device)
    norm = torch.nn.utils.clip_grad_norm_(owners, max_norm, foreach=kernel == "foreach", **options)
    return norm.to(grads[0].device)


_KERNELS = ("single", "foreach", "fused")
VARIANTS: dict[str, dict[str, Kernel]] = {
    "sgd": {kernel: partial(_sgd, kernel) for kernel in _KERNELS},
    "adam": {kernel: partial(_adam, kernel, False) for kernel in _KERNELS},
    "adamw": {kernel: partial(_adam, kernel, True) for kernel in _KERNELS},
    "clip_grad_norm": {kernel: partial(_clip_grad_norm, kernel) for kernel in _KERNELS[:2]},
}
