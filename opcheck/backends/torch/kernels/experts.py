"""Mixtures of experts and the sampling filter. Only the grouped product has a kernel of its own."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel
from opcheck.backends.torch.kernels.composed import widen
from opcheck.backends.torch.kernels.state_spaces import require_shape

_ALIGNED_BYTES = 16
# One block of threads prepares all the groups of CUDA's kernel.
_MAX_GROUPS = 1023


def moe_topk(
    gating_output: Tensor, topk: int, renormalize: bool = False, scoring: str = "softmax"
) -> tuple[Tensor, Tensor]:
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring must be 'softmax' or 'sigmoid', not {scoring!r}")
    if gating_output.ndim != 2 or not 1 <= topk <= gating_output.shape[1]:
        raise ValueError("gating_output must be (tokens, experts), and topk from 1 to experts")
    logits = widen(gating_output)
    weights, ids = (logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()).topk(topk)
    return weights / weights.sum(-1, True) if renormalize else weights, ids.int()


def _multiply_rows(rows: Tensor, weights: Tensor, owners: Tensor) -> Tensor:
    """Multiply each row by its owner's matrix. Masks spare the host from reading the owners."""
    is_own = (torch.arange(len(weights), device=rows.device)[:, None] == owners)[..., None]
    return (rows.where(is_own, 0) @ weights).where(is_own, 0).sum(0)


def _require_grouped_operands(mat_a: Tensor, mat_b: Tensor, offs: Tensor | None) -> None:
    if (offs is None) != (mat_a.ndim == mat_b.ndim == 3):
        raise ValueError("offs must be given just if an operand has two axes")
    if mat_a.shape[-1] != mat_b.shape[-2]:
        raise ValueError(f"the shapes {list(mat_a.shape)} and {list(mat_b.shape)} do not fit")
    if len({len(x) for x in (mat_a, mat_b, offs) if x is not None and x.ndim != 2}) > 1:
        raise ValueError("the operands and offs must agree on the number of groups")


def grouped_mm(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None) -> Tensor:
    _require_grouped_operands(mat_a, mat_b, offs)
    if offs is None:
        return mat_a @ mat_b
    if mat_a.ndim == 3:
        return grouped_mm(mat_b.mT, mat_a.mT, offs=offs).mT
    places = torch.arange(mat_a.shape[0 if mat_b.ndim == 3 else 1], device=mat_a.device)
    owners = (places[:, None] >= offs).sum(1)
    if mat_b.ndim == 3:
        return _multiply_rows(mat_a, mat_b, owners)
    is_own = (torch.arange(len(offs), device=mat_a.device)[:, None] == owners)[..., None]
    return mat_a.where(is_own.mT, 0) @ mat_b.where(is_own, 0)


def _require_layout(matrix: Tensor, cut_axis: int | None, offs: Tensor | None) -> None:
    """Decline what `_grouped_mm` refuses. On a GPU it asserts, which would lose the device."""
    step, (rows, columns) = _ALIGNED_BYTES // matrix.itemsize, matrix.shape[-2:]
    down, across = matrix.stride()[-2:]
    dense_axis = -2 if down == 1 and across >= max(rows, 1) else -1
    is_taken = dense_axis == -2 or (across == 1 and down >= max(columns, 1))
    is_taken &= (across if dense_axis == -2 else down) % step == 0
    if matrix.is_cuda:
        is_taken &= matrix.data_ptr() % _ALIGNED_BYTES == 0 and matrix.numel() > 0
        is_taken &= matrix.ndim == 2 or (
            matrix.stride(0) % step == 0 and len(matrix) <= _MAX_GROUPS
        )
        if offs is not None and matrix.ndim == 2 and cut_axis == dense_axis:
            is_taken &= not (offs[:-1] % step).any()
    if not is_taken:
        raise NotImplementedError(
            "it needs dense rows or columns that start at multiples of 16 bytes"
        )


def _run_grouped_kernel(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None) -> Tensor:
    _require_grouped_operands(mat_a, mat_b, offs)
    if mat_a.dtype is torch.float64:
        raise NotImplementedError("it takes no float64")
    _require_layout(mat_a, -2 if mat_b.ndim == 3 else -1, offs)
    _require_layout(mat_b, -1 if mat_a.ndim == 3 else -2, offs)
    if offs is not None and mat_a.is_cuda:
        # The result has dense rows, and so has the gradient of an operand that has them.
        step = _ALIGNED_BYTES // mat_a.itemsize
        if mat_a.ndim == 3 and (offs[:-1] % step).any():
            raise NotImplementedError("its groups of columns must start at multiples of 16 bytes")
    y: Tensor = torch._grouped_mm(mat_a, mat_b, offs=offs)
    if y.requires_grad:  # the backward pass hands the upstream gradient to the same kernel
        y.register_hook(lambda g: _require_layout(g, -1 if mat_a.ndim == 3 else -2, offs))
    return y


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    (tokens, hidden), topk = hidden_states.shape, topk_ids.shape[-1]
    require_shape("w1", w1, len(w2), 2 * w2.shape[-1], hidden)
    require_shape("topk_weights", topk_weights, tokens, topk)
    if activation not in ("silu", "gelu"):
        raise ValueError(f"activation must be 'silu' or 'gelu', not {activation!r}")
    rows, owners = hidden_states[:, None].expand(-1, topk, -1).flatten(0, 1), topk_ids.flatten()
    gate, up = widen(_multiply_rows(rows, w1.mT, owners)).chunk(2, -1)
    gated = (getattr(F, activation)(gate) * up).to(rows.dtype)
    results = _multiply_rows(gated, w2.mT, owners).view(tokens, topk, hidden)
    return (results * widen(topk_weights)[..., None]).sum(1).to(rows.dtype)


def top_k_top_p_filter(logits: Tensor, k: Tensor | None = None, p: Tensor | None = None) -> Tensor:
    require_shape("k", k, len(logits))
    require_shape("p", p, len(logits))
    ranked, order = logits.sort(stable=True, dim=-1)
    if k is not None:
        places = torch.arange(logits.shape[-1], 0, -1, device=logits.device)
        ranked = ranked.masked_fill(places > k[:, None], -math.inf)
    if p is not None:  # from the least chance up, so that a long tail is not lost in the sum
        is_dropped = widen(ranked).softmax(-1).cumsum(-1) <= 1 - p[:, None]
        is_dropped[:, -1] = False
        ranked = ranked.masked_fill(is_dropped, -math.inf)
    return ranked.gather(-1, order.argsort(-1))


EXPERTS: dict[str, Kernel] = {
    "moe_topk": moe_topk,
    "grouped_mm": grouped_mm,
    "fused_moe": fused_moe,
    "top_k_top_p_filter": top_k_top_p_filter,
}
GROUPED_KERNELS = {"grouped_mm": {"native": _run_grouped_kernel, "composed": grouped_mm}}
