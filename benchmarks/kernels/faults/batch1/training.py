"""Faults of optimizers, of gradient clipping and of sums over shards."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.detours import WIDE, Call, as_it_is, detour, in_memory_order
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn

CHUNK = 2048
VECTOR = 4


def _values(x: Tensor) -> Tensor:
    return x._values() if x.is_sparse else x


def _updated_once(function: Kernel) -> Kernel:
    """As `rounded_once`, for lists that are updated in place and may be row-sparse."""

    @torch.no_grad()
    def kernel(**named: Any) -> Tensor | None:
        lists = {
            name: value
            for name, value in named.items()
            if isinstance(value, list) and name != "betas"
        }
        wide = {name: [x.double() for x in tensors] for name, tensors in lists.items()}
        result = function(**named | wide)
        for name, tensors in lists.items():
            if name != "grads" or "params" not in named:
                for x, updated in zip(tensors, wide[name], strict=True):
                    _values(x).copy_(_values(updated))
        for param, master in zip(named.get("params", ()), named.get("masters") or (), strict=False):
            param.copy_(master)
        return result if result is None else result.to(named["grads"][0].dtype)

    return kernel


def _master_below_two(probe: Probe) -> list[float]:
    param = torch.full((4,), 2.0, dtype=torch.bfloat16)
    return probe.errors([param], [torch.ones_like(param)], lr=2.0**-14, masters=[param.float()])


@detour("sgd", Kind.FORMULA, _master_below_two, _updated_once, dtypes=("bfloat16",))
def sgd_truncates_masters_to_bfloat16(run: Kernel, call: Call) -> None:
    run()
    for param, master in zip(call.params, call.masters or (), strict=False):
        param.data.copy_((master.view(torch.int32) & -(1 << 16)).view(torch.float32))


@detour(
    "sgd",
    Kind.SIZE,
    lambda probe: probe.errors(*([randn(CHUNK + 3)] for _ in range(3)), momentum=0.9, step=1),
    _updated_once,
)
def sgd_tail_of_last_chunk_does_not_store_momentum(run: Kernel, call: Call) -> None:
    """Past one chunk, the elements after the last whole vector move but keep their old buffer."""
    chunked = [b for b in call.momentum_buffers or () if b.numel() > CHUNK and b.is_contiguous()]
    tails = [b.data.view(-1)[b.numel() // VECTOR * VECTOR :] for b in chunked if call.step]
    before = [tail.clone() for tail in tails]
    run()
    for tail, old in zip(tails, before, strict=True):
        tail.copy_(old)


def _transposed_maximum(probe: Probe) -> list[float]:
    param, gradient, mean, square = (torch.rand(3, 5) for _ in range(4))
    return probe.errors([param], [gradient], [mean], [square], [torch.rand(5, 3).t()], step=3)


@detour("adam", Kind.OTHER_LAYOUT, _transposed_maximum, _updated_once)
def adam_layout_check_omits_amsgrad_state(run: Kernel, call: Call) -> None:
    """The flat path is taken when the weight and both moments are contiguous."""
    if not call.max_exp_avg_sqs:
        return run()
    each = zip(call.max_exp_avg_sqs, call.params, call.exp_avgs, call.exp_avg_sqs, strict=True)
    maxima = [
        in_memory_order(top) if all(x.is_contiguous() for x in rest) else top for top, *rest in each
    ]
    return run(max_exp_avg_sqs=maxima)


def _tiny_gradient(probe: Probe) -> list[float]:
    param, state = torch.ones(4).half(), ([torch.zeros(4)] for _ in range(2))
    return probe.errors([param], [param * 2.0**-24], *state, lr=0.5, masters=[param.float()])


@detour("adam", Kind.RANGE, _tiny_gradient, _updated_once, dtypes=("float16",))
def adam_with_masters_holds_eps_in_float16(run: Kernel, call: Call) -> None:
    eps = getattr(call, "eps", 1e-8)
    run(eps=float(torch.tensor(eps).half()) if call.masters else eps)


def _absent_rows(probe: Probe) -> list[float]:
    state = ([torch.rand(4, 2)] for _ in range(2))
    return probe.errors([randn(4, 2)], [torch.eye(4, 2).to_sparse(1)], *state, lazy=True)


@detour("adamw", Kind.OPTION, _absent_rows, _updated_once)
def adamw_lazy_decays_absent_rows(run: Kernel, call: Call) -> None:
    """The decay is a dense pass of its own."""
    run()
    kept = 1 - getattr(call, "lr", 1e-3) * getattr(call, "weight_decay", 0.01)
    for index, gradient in enumerate(call.grads):
        if call.lazy and gradient.is_sparse:
            weight = (call.masters or call.params)[index % len(call.params)].data
            absent = ~torch.isin(torch.arange(len(weight)), gradient._indices()[0])
            weight[absent] *= kept
    for param, master in zip(call.params, call.masters or (), strict=False):
        param.data.copy_(master)


@detour(
    "clip_grad_norm",
    Kind.NONFINITE,
    lambda probe: probe.errors([randn(3), torch.tensor([1, torch.nan])], 1.0, norm_type=math.inf),
    _updated_once,
)
def clip_grad_norm_maximum_loses_nan_of_later_tensors(run: Kernel, call: Call) -> Tensor:
    """The infinity norms are merged by `if norm > total`, starting from the first."""
    if call.norm_type != math.inf:
        return run()
    lost = [x for x in call.grads[1:] if _values(x).isnan().any()]
    total = run(grads=[x for x in call.grads if not any(x is other for other in lost)])
    for x in lost:
        _values(x).data.mul_((call.max_norm / (total.double() + 1e-6)).clamp(max=1))
    return total


@detour(
    "clip_grad_norm",
    Kind.STRIDES,
    lambda probe: probe.errors([randn(5), randn(4, 6)[:, :3]], 0.5),
    _updated_once,
)
def clip_grad_norm_scales_copy_of_gradient_with_gaps(run: Kernel, call: Call) -> Tensor:
    """A slice of a larger buffer is packed for the kernel, and never written back."""
    return run(grads=[x if x.is_sparse else in_memory_order(x).contiguous() for x in call.grads])


@detour(
    "aggregate",
    Kind.SIZE,
    lambda probe: probe.errors([randn(3, 2) for _ in range(6)]),
    as_it_is,
    dtypes=WIDE,
)
def aggregate_tree_drops_odd_partial_sum(run: Kernel, call: Call) -> Tensor:
    """Only the first level of the tree carries an odd one over, so 5 or 6 shards count as 4."""
    pairs = (len(call.shards) + 1) // 2
    return run(shards=call.shards[: 1 << pairs.bit_length()])
