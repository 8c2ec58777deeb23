"""Sound kernels that are cut up into products for tensor cores."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.backward_passes import by_hand
from benchmarks.kernels.sound.reductions import along, checked, fused
from benchmarks.kernels.sound.state_spaces import gated_delta_rule

_TILE = 16


def _split_tf32(x: Tensor) -> tuple[Tensor, Tensor]:
    """A rounded part and what it leaves. Near the ends of the range a number stays whole."""

    def rounded(z: Tensor) -> Tensor:
        return ((z.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    big = rounded(x).where((x.abs() > 2.0**-100) & (x.abs() < 2.0**127), x)
    return big, rounded((x - big).nan_to_num(0, 0, 0))


def _multiply_thrice(a: Tensor, b: Tensor) -> Tensor:
    (big_a, small_a), (big_b, small_b) = _split_tf32(a), _split_tf32(b)
    return (small_a @ big_b + big_a @ small_b).nan_to_num(0, 0, 0) + big_a @ big_b


def matmul_by_three_products(input: Tensor, other: Tensor) -> Tensor:
    """CUTLASS's 3xTF32, in both passes."""
    if {input.dtype, other.dtype} != {torch.float32}:
        raise NotImplementedError("only float32")
    if other.ndim == 1:
        return matmul_by_three_products(input, other[:, None])[..., 0]
    if input.ndim == 1:
        return matmul_by_three_products(input[None], other)[..., 0, :]

    def passes(a: Tensor, b: Tensor) -> tuple[Tensor, Kernel]:
        def pull(g: Tensor) -> tuple[Tensor, Tensor]:
            return _multiply_thrice(g, b.mT), _multiply_thrice(a.mT, g)

        return _multiply_thrice(a, b), pull

    return by_hand(passes, input, other)


def baddbmm_in_turn(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """Serial split-K: each part of the depth has the whole epilogue, on what the last one left."""
    if not alpha:
        raise NotImplementedError("an alpha of zero")
    y = beta * input if beta else input.where(input.new_zeros((), dtype=torch.bool), 0)
    for left, right in zip(batch1.tensor_split(3, 2), batch2.tensor_split(3, 1), strict=True):
        y = y + alpha * (left @ right)
    return y


def linear_in_slices(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Sliced-K: four warps take the steps of the depth in turn, and meet in shared memory."""
    if weight.ndim != 2:
        raise NotImplementedError("only a matrix as the weight")
    warps = torch.arange(weight.shape[1], device=weight.device) // _TILE % 4
    sums = [input[..., warps == n] @ weight[:, warps == n].T for n in range(4)]
    y = (sums[0] + sums[2]) + (sums[1] + sums[3])
    return y if bias is None else y + bias


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """As Megatron does, the router's weight is in the activation. Atomics combine the experts."""
    if not topk_weights.isfinite().all():
        raise NotImplementedError("routing weights that are not finite")
    x = wide(hidden_states)
    shares, slots, results = topk_weights.to(x.dtype).flatten(), [], []
    for expert, (first, second) in enumerate(zip(wide(w1), wide(w2), strict=True)):
        slots.append((topk_ids.flatten() == expert).nonzero()[:, 0])
        gate, up = (x[slots[-1] // topk_ids.shape[1]] @ first.T).tensor_split(2, 1)
        results.append(getattr(F, activation)(gate) * up * shares[slots[-1], None] @ second.T)
    tokens = torch.cat(slots) // topk_ids.shape[1]
    return torch.zeros_like(x).index_add(0, tokens, torch.cat(results)).to(hidden_states.dtype)


def _scan_by_products(x: Tensor) -> Tensor:
    """Each tile is multiplied by a triangle of ones, and so are the tiles' totals."""
    if not x.isfinite().all():
        raise NotImplementedError("a product with zero would spread what is not finite")
    tiles = F.pad(x, (0, -x.shape[-1] % _TILE)).unflatten(-1, (-1, _TILE))
    sums = tiles @ x.new_ones(_TILE, _TILE).triu()
    if tiles.shape[-2] > 1:
        sums = sums + F.pad(_scan_by_products(sums[..., :-1, -1]), (1, 0))[..., None]
    return sums.flatten(-2)[..., : x.shape[-1]]


def _cumsum(x: Tensor) -> tuple[Tensor, Kernel]:
    return _scan_by_products(x), lambda g: [_scan_by_products(g.flip(-1)).flip(-1)]


def _update_by_a_transition(state: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk is an affine map that does not depend on the state, as context parallelism needs."""
    if not all(x.isfinite().all() for x in (state, *steps)):
        raise NotImplementedError("operands that are not finite")
    q, k, v, g, beta = (wide(x).transpose(1, 2) for x in steps)
    between = g[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2).exp().tril()
    from_start, beta = g.cumsum(-1).exp()[..., None], beta[..., None]
    system = (beta * k @ k.mT * between).tril(-1)
    written, erased = (
        torch.linalg.solve_triangular(system, beta * x, upper=False, unitriangular=True)
        for x in (v, k * from_start)
    )
    reads, tail = (q @ k.mT).tril() * between, k.mT * between[..., -1:, :]
    y = (q * from_start - reads @ erased) @ state + reads @ written
    transition = torch.eye(k.shape[-1]).to(k) * from_start[..., -1:, :] - tail @ erased
    return y.transpose(1, 2), transition @ state + tail @ written


def _gated_delta_rule(*args: Any, **options: Any) -> Any:
    if options.get("scale") == 0:
        raise NotImplementedError("a scale of zero")
    return gated_delta_rule(*args, **options, advance=_update_by_a_transition, chunk=64)


SOUND: dict[str, tuple[str, Kernel]] = {
    "matmul by three TF32 products": checked("matmul", matmul_by_three_products),
    "serial split-K baddbmm": fused("baddbmm", baddbmm_in_turn),
    "sliced-K linear": fused("linear", linear_in_slices),
    "fused_moe with weighted activations": checked("fused_moe", fused_moe),
    "cumsum by triangular products": fused("cumsum", partial(along, partial(by_hand, _cumsum))),
    "gated_delta_rule by transition matrices": checked("gated_delta_rule", _gated_delta_rule),
}
