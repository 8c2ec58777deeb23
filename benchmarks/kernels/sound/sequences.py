"""Sound kernels for attention, embeddings, the GRU, CTC and optimizer steps."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.reductions import (
    LOG2_E,
    ByHand,
    block_size,
    checked,
    finite_floor,
    fused,
    stored,
)

Tensors = list[Tensor]


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if (
        dropout_p
        or not (query.numel() and key.numel())
        or {key.dtype, value.dtype} != {query.dtype}
    ):
        raise NotImplementedError("dropout, empty operands or mixed dtypes")
    q, k, v = wide(query), wide(key), wide(value)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ k.mT
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if attn_mask is not None:
        boolean = attn_mask.dtype is torch.bool
        scores = scores.where(attn_mask, -math.inf) if boolean else scores + attn_mask.to(q.dtype)
    size, peak = block_size(k.shape[-2], 16, 8), q.new_full((), -math.inf)
    total = output = q.new_zeros(())
    for block, values in zip(scores.split(size, -1), v.split(size, -2), strict=True):
        old, peak = peak, torch.maximum(peak, block.detach().amax(-1, keepdim=True))
        # The base changes after the shift, since the lowest finite mask would overflow.
        kept, powers = (((x - finite_floor(peak)) * LOG2_E).exp2() for x in (old, block))
        total = total * kept + powers.sum(-1, keepdim=True)
        output = output * kept + stored(powers, query.dtype) @ values
    return (output / total.masked_fill(total == 0, 1)).to(query.dtype)


def segmented_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The backward pass sorts the indices, and sums each run of equal ones."""
    if max_norm is not None or sparse:
        raise NotImplementedError("max_norm or a sparse gradient")

    def pull(upstream: Tensor) -> Tensor:
        gradient = torch.zeros_like(weight)
        if upstream.numel():
            indices, order = input.flatten().long().sort(stable=True)
            rows, lengths = indices.unique_consecutive(return_counts=True)
            terms = wide(upstream).reshape(len(order), -1)[order]
            how = "mean" if scale_grad_by_freq else "sum"
            gradient[rows] = torch.segment_reduce(terms, how, lengths=lengths).to(weight.dtype)
        if padding_idx is not None:
            gradient[padding_idx] = 0
        return gradient

    return ByHand.apply(weight, lambda table: (F.embedding(input, table), pull))


def hoisted_gru(
    input: Tensor,
    weights: Tensors,
    biases: Tensors | None = None,
    h0: Tensor | None = None,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    batch_first: bool = False,
    lengths: tuple[int, ...] | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """One product serves all steps' inputs. The state is rounded after each step."""
    given = [*weights, *(biases or ()), *([] if h0 is None else [h0])]
    if dropout or not input.numel() or any(t.dtype != input.dtype for t in given):
        raise NotImplementedError("dropout, an empty input or mixed dtypes")
    x = wide(input.transpose(0, 1) if batch_first else input)
    (steps, batch, _), size, sweeps = x.shape, weights[1].shape[1], num_layers * (1 + bidirectional)
    states = x.new_zeros(sweeps, batch, size) if h0 is None else wide(h0)
    limits = torch.tensor(lengths or [steps] * batch, device=x.device)
    if states.shape != (sweeps, batch, size) or len(limits) != batch or limits.max() > steps:
        raise ValueError("the state or the lengths do not fit the input")
    live = (torch.arange(steps, device=x.device)[:, None] < limits)[..., None]
    x, finals = x.where(live, 0), []
    for _ in range(num_layers):
        directions = []
        for backward in range(1 + bidirectional):
            own, h = slice(2 * len(finals), 2 * len(finals) + 2), states[len(finals)]
            w_input, w_hidden = map(wide, weights[own])
            b_input, b_hidden = map(wide, biases[own]) if biases else (None, None)
            hoisted, outputs = F.linear(x, w_input, b_input).unbind(), [h] * steps
            for t in reversed(range(steps)) if backward else range(steps):
                a, b = hoisted[t].chunk(3, -1), F.linear(h, w_hidden, b_hidden).chunk(3, -1)
                new, update = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh(), a[1] + b[1]
                mixed = (-update).sigmoid() * new + update.sigmoid() * h
                h = outputs[t] = stored(mixed, input.dtype).where(live[t], h)
            directions.append(torch.stack(outputs).where(live, 0))
            finals.append(h)
        x = torch.cat(directions, -1)
    output = x.transpose(0, 1) if batch_first else x
    return output.to(input.dtype), torch.stack(finals).to(input.dtype)


def _log_add(terms: Tensor) -> Tensor:
    """Over the first axis, with a gradient of 0 and not NaN where no path arrives."""
    peak = terms.detach().amax(0)
    return peak + (terms - finite_floor(peak)).exp().sum(0).masked_fill(peak == -math.inf, 1).log()


def alpha_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """No beta recursion: the gradient comes from reversing that of alpha."""
    if log_probs.ndim != 3:
        raise NotImplementedError("unbatched input")
    device = log_probs.device
    frames, sizes = (torch.as_tensor(n).to(device).long() for n in (input_lengths, target_lengths))
    used = torch.arange(int(sizes.max()), device=device) < sizes[:, None]
    flat = targets[: int(sizes.sum())] if targets.ndim == 1 else targets[:, : used.shape[1]][used]
    labels = torch.full((len(sizes), 2 * used.shape[1] + 1), blank, device=device)
    labels[:, 1::2][used] = flat.to(labels)
    no_skip = labels == F.pad(labels, (2, 0), value=blank)[:, :-2]
    live = (torch.arange(len(log_probs), device=device)[:, None] < frames)[..., None]
    emitted = log_probs.gather(2, labels.expand(len(log_probs), -1, -1)).where(live, 0)
    alpha = F.pad(log_probs.new_zeros(len(sizes), 1), (0, labels.shape[1] - 1), value=-math.inf)
    for frame, running in zip(emitted, live, strict=True):
        behind = F.pad(alpha, (2, 0), value=-math.inf)
        ways = [alpha, behind[:, 1:-1], behind[:, :-2].masked_fill(no_skip, -math.inf)]
        alpha = (_log_add(torch.stack(ways)) + frame).where(running, alpha)
    ends = torch.stack([2 * sizes, 2 * sizes + 1], 1)
    losses = -_log_add(F.pad(alpha, (1, 0), value=-math.inf).gather(1, ends).T)
    losses = losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses
    if reduction == "mean":
        return (losses / sizes.clamp(min=1)).mean()
    return losses if reduction == "none" else losses.sum()


def in_registers(
    params: Tensors, grads: Tensors, masters: Tensors | None, lazy: bool, *state: Tensors | None
) -> Iterator[tuple[Any, ...]]:
    """Each step's count, gradient, and wide weight and state, which are stored after the last."""
    if lazy and any(g.is_sparse for g in grads):
        raise NotImplementedError("lazy updates")
    if len(grads) % len(params) or any(
        g.shape != params[i % len(params)].shape for i, g in enumerate(grads)
    ):
        raise ValueError("the gradients do not fit the weights")
    for i, param in enumerate(params):
        homes = [tensors[i].detach() for tensors in (masters or params, *state) if tensors]
        held = [wide(home) for home in homes]
        for done, gradient in enumerate(grads[i :: len(params)]):
            yield done, gradient.detach().to_dense().to(held[0].dtype), *held
        for home, result in zip([*homes, param.detach()], [*held, held[0]], strict=True):
            home.copy_(result)


def folded_adam(
    decoupled: bool,
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors | None = None,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float | None = None,
    maximize: bool = False,
    step: int = 0,
    masters: Tensors | None = None,
    lazy: bool = False,
) -> None:
    """Both bias corrections go into the step size, and the second also into eps."""
    decay = 0.01 * decoupled if weight_decay is None else weight_decay
    state = exp_avgs, exp_avg_sqs, max_exp_avg_sqs
    for done, g, weight, mean, square, *peak in in_registers(params, grads, masters, lazy, *state):
        g = -g if maximize else g
        if decay and decoupled:
            weight.mul_(1 - lr * decay)
        elif decay:
            g = g + decay * weight
        mean.mul_(betas[0]).add_((1 - betas[0]) * g)
        square.mul_(betas[1]).add_((1 - betas[1]) * g * g)
        second = peak[0].copy_(peak[0].maximum(square)) if peak else square
        first_bias, second_bias = (1 - beta ** (step + done + 1) for beta in betas)
        root = math.sqrt(second_bias)
        weight.sub_(lr * root / first_bias * (mean / (second.sqrt() + eps * root)))


def folded_sgd(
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
    """The learning rate is folded into each term of Nesterov's step."""
    for done, g, weight, *buffer in in_registers(params, grads, masters, lazy, momentum_buffers):
        g = -g if maximize else g
        g = g + weight_decay * weight if weight_decay else g
        if not momentum:
            weight.sub_(lr * g)
            continue
        (velocity,) = buffer
        velocity.copy_(momentum * velocity + (1 - dampening) * g if step + done else g)
        weight.sub_(lr * g + lr * momentum * velocity if nesterov else lr * velocity)


SOUND: dict[str, tuple[str, Kernel]] = {
    "flash attention": checked("scaled_dot_product_attention", flash_attention),
    "embedding by sorted segments": checked("embedding", segmented_embedding),
    "gru with hoisted inputs": ("gru", hoisted_gru),
    "ctc_loss by alpha alone": fused("ctc_loss", alpha_ctc_loss),
    "Adam with a folded step size": ("adam", partial(folded_adam, False)),
    "AdamW with a folded step size": ("adamw", partial(folded_adam, True)),
    "SGD with a folded rate": ("sgd", folded_sgd),
}
