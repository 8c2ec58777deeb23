"""Faults in the causal convolution, the selective scan and the gated delta rule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness, fault
from benchmarks.kernels.faults.batch1.splicing import learning
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.sound.state_spaces import gated_delta_rule, update_one_chunk
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels.state_spaces import causal_conv1d, selective_scan
from opcheck.reference.ops import OPS


def _changed(op: str, right: Kernel, change: Callable[..., dict[str, Any]] | None) -> Kernel:
    """change: from the arguments by name, those that the right kernel gets in their place."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = OPS[op].spec.signature.bind(*args, **kwargs).arguments
        return right(**given | (change(**given) if change else {}))

    return kernel


@fault(
    "causal_conv1d",
    Kind.RAGGED,
    lambda probe: probe.errors(randn(1, 8, 2), randn(8, 4), None, None, randn(1, 8, 3), True),
)
def causal_conv1d_pads_a_short_inputs_final_state_with_zeros(faulty: bool) -> Kernel:
    """The rest of that state should come from the initial one."""

    def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = causal_conv1d(x, *args, **kwargs)
        if not (faulty and isinstance(result, tuple)):
            return result
        y, state = result
        return y, state.where(torch.arange(-state.shape[2], 0) >= -x.shape[2], 0)

    return kernel


@fault(
    "causal_conv1d",
    Kind.RAGGED,
    lambda probe: probe.errors(
        randn(1, 8, 6), randn(8, 4), None, torch.tensor([[0, 0, 1, 2, 2, 2]])
    ),
)
def causal_conv1d_misses_a_sequence_of_one_step(faulty: bool) -> Kernel:
    """Of two neighbouring starts it sees the first alone."""

    def change(seq_idx: Tensor | None = None, **_: Any) -> dict[str, Any]:
        if seq_idx is None:
            return {}
        starts = F.pad(seq_idx.diff() != 0, (1, 0))
        return {"seq_idx": (starts & ~F.pad(starts[:, :-1], (1, 0))).cumsum(1)}

    return _changed("causal_conv1d", causal_conv1d, change if faulty else None)


@fault("causal_conv1d", Kind.SIZE, lambda probe: probe.errors(randn(1, 8, 1030), randn(8, 4)))
def causal_conv1d_loses_the_taps_before_a_block(faulty: bool) -> Kernel:
    """A block takes 1,024 steps."""

    def change(x: Tensor, seq_idx: Tensor | None = None, **_: Any) -> dict[str, Any]:
        blocks = (torch.arange(x.shape[2]) // 1024).expand(len(x), -1)
        return {"seq_idx": blocks if seq_idx is None else blocks + seq_idx}

    return _changed("causal_conv1d", causal_conv1d, change if faulty else None)


def _scan(length: int, step: float, rate: float, dtype: torch.dtype, **options: Any) -> Witness:
    def witness(probe: Probe) -> list[float]:
        ones = torch.ones(1, 2, length, dtype=dtype)
        return probe.errors(ones, ones * step, torch.full((2, 2), -rate), ones, ones, **options)

    return witness


@fault("selective_scan", Kind.RANGE, _scan(3, 100, 1, torch.float32, delta_softplus=True))
def selective_scan_softplus_has_no_threshold(faulty: bool) -> Kernel:
    def change(delta: Tensor, **rest: Any) -> dict[str, Any]:
        if not rest.get("delta_softplus"):
            return {}
        overflows = delta.to(rest["A"].dtype).exp().isinf()
        return {"delta": delta.masked_fill(overflows, torch.inf)}

    return _changed("selective_scan", selective_scan, change if faulty else None)


@fault(
    "selective_scan",
    Kind.ACCUMULATOR,
    _scan(1024, 1, 2**-10, torch.bfloat16),
    dtypes=("float16", "bfloat16"),
)
def selective_scan_rounds_each_decay_to_storage_type(faulty: bool) -> Kernel:
    """A slow decay becomes none, or one that is far too fast."""

    def change(u: Tensor, A: Tensor, **_: Any) -> dict[str, Any]:
        rounded = A.exp().to(u.dtype).float().clamp(min=1e-30).log()
        return {"A": A + (rounded - A).detach().where(A > -1, 0)}

    return _changed("selective_scan", selective_scan, change if faulty else None)


@fault(
    "selective_scan",
    Kind.OPTION,
    lambda probe: probe.errors(
        randn(1, 4, 5), torch.rand(1, 4, 5), -torch.rand(4, 3), randn(1, 2, 3, 5), randn(1, 2, 3, 5)
    ),
)
def selective_scan_deals_channels_round_the_groups(faulty: bool) -> Kernel:
    """A channel's group is its number modulo that of the groups, in place of the quotient."""

    def change(A: Tensor, B: Tensor, **_: Any) -> dict[str, Any]:
        return {"B": B.repeat(1, len(A) // B.shape[1], 1, 1)} if B.ndim == 4 else {}

    return _changed("selective_scan", selective_scan, change if faulty else None)


def _delta_rule(
    length: int, rate: float, dtype: torch.dtype = torch.float32, heads: int = 2, **options: Any
) -> Witness:
    def witness(probe: Probe) -> list[float]:
        q, k = (F.normalize(randn(1, length, 2, 8), dim=-1).to(dtype) for _ in range(2))
        v, gates = learning(1, length, heads, 4, dtype=dtype), torch.rand(1, length, heads)
        return probe.errors(q, k, v, -rate * gates, (gates / 4).to(dtype), **options)

    return witness


@fault("gated_delta_rule", Kind.SIZE, _delta_rule(100, 0.01))
def gated_delta_rule_passes_no_gradient_between_chunks(faulty: bool) -> Kernel:
    def advance(state: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
        is_computed = state.grad_fn is not None and state.grad_fn.name() == "AddBackward0"
        return update_one_chunk(state.detach() if faulty and is_computed else state, *steps)

    return partial(gated_delta_rule, advance=advance)


@fault("gated_delta_rule", Kind.RANGE, _delta_rule(64, 8))
def gated_delta_rule_divides_two_running_decays(faulty: bool) -> Kernel:
    """exp(a) / exp(b) for exp(a - b) is 0 / 0 once the decay within a chunk has underflowed."""

    def advance(state: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
        y, state = update_one_chunk(state, *steps)
        has_underflowed = (steps[3].cumsum(1).exp() == 0)[..., None]
        return y.masked_fill(has_underflowed, torch.nan) if faulty else y, state

    return partial(gated_delta_rule, advance=advance)


@fault(
    "gated_delta_rule",
    Kind.ACCUMULATOR,
    _delta_rule(64, 8, torch.bfloat16),
    dtypes=("float16", "bfloat16"),
)
def gated_delta_rule_stores_summed_gates_in_storage_type(faulty: bool) -> Kernel:
    def advance(state: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = steps
        if faulty:
            g = F.pad(g.cumsum(1).to(v.dtype).float(), (0, 0, 1, 0)).diff(dim=1)
        return update_one_chunk(state, q, k, v, g, beta)

    return partial(gated_delta_rule, advance=advance)


@fault("gated_delta_rule", Kind.OPTION, _delta_rule(5, 0.1, heads=4))
def gated_delta_rule_tiles_grouped_heads(faulty: bool) -> Kernel:
    def change(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> dict[str, Any]:
        repeats = (1, 1, v.shape[2] // q.shape[2], 1)
        return {"q": q.repeat(repeats), "k": k.repeat(repeats)}

    return _changed("gated_delta_rule", gated_delta_rule, change if faulty else None)


@fault(
    "gated_delta_rule",
    Kind.RAGGED,
    _delta_rule(
        5,
        0.1,
        initial_state=torch.ones(2, 2, 8, 4),
        output_final_state=True,
        cu_seqlens=torch.tensor([0, 0, 5]),
    ),
)
def gated_delta_rule_forgets_the_state_of_an_empty_sequence(faulty: bool) -> Kernel:
    """The final state is written by a sequence's last chunk, and it has none."""

    def change(initial_state: Any = None, cu_seqlens: Any = None, **_: Any) -> dict[str, Any]:
        if initial_state is None or cu_seqlens is None:
            return {}
        return {"initial_state": initial_state * (cu_seqlens.diff() > 0).view(-1, 1, 1, 1)}

    return _changed("gated_delta_rule", gated_delta_rule, change if faulty else None)
