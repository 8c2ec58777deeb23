"""Faults in the random masks of dropout and attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.plumbing import exactly, is_dense
from benchmarks.kernels.parts import Kernel, forward_by
from benchmarks.kernels.witness import Probe, distance, randn

# From a count, the rate and the data's type: which of that many elements to keep.
Draw = Callable[[int, float, torch.dtype], Tensor]


def _fair(count: int, p: float, _: torch.dtype, generator: torch.Generator | None = None) -> Tensor:
    return torch.rand(count, dtype=torch.float64, generator=generator) >= p


def _dropout(draw: Draw, redraw: Callable[[Tensor, Tensor], Tensor] | None = None) -> Kernel:
    """redraw: from the mask and the input, the mask of the backward pass."""

    def kernel(
        input: Tensor, p: float = 0.5, training: bool = True, *, axes: Sequence[int] = ()
    ) -> Tensor:
        if not 0 <= p <= 1:
            raise ValueError(f"p must be between 0 and 1, not {p}")
        if not training or p == 0:
            return input.clone()
        shape = list(input.shape)
        for axis in axes:
            shape[axis] = 1
        keep = draw(math.prod(shape), p, input.dtype).view(shape)

        def masked(mask: Tensor) -> Kernel:
            return lambda x: (x.double() * mask / (1 - p if p < 1 else 1)).to(x.dtype)

        if redraw is None or axes:
            return masked(keep)(input)
        return forward_by(masked(keep), masked(redraw(keep, input)))(input)

    return kernel


def _likeness(first: Tensor, second: Tensor) -> float:
    """Near 0 for independent masks of the rate one half, and 1 for equal ones."""
    return abs(2 * float(((first == 0) == (second == 0)).double().mean()) - 1)


@fault("dropout", Kind.MASKS, lambda probe: _likeness(*probe.kernel(torch.ones(2, 2**16))))
def dropout_mask_repeats_with_each_pass_of_the_grid(faulty: bool) -> Kernel:
    """Each of 65,536 threads draws once, outside its loop."""

    def draw(count: int, p: float, dtype: torch.dtype) -> Tensor:
        keep = _fair(count, p, dtype)
        return keep[torch.arange(count) % 2**16] if faulty else keep

    return _dropout(draw)


def _rate_error(probe: Probe) -> float:
    y = probe.kernel(torch.ones(2**20, dtype=torch.float16), 0.05)
    return abs(float((y == 0).double().mean()) - 0.05)


@fault("dropout", Kind.MASKS, _rate_error)
def dropout_of_16_bit_data_truncates_the_rate_to_a_byte(faulty: bool) -> Kernel:
    def draw(count: int, p: float, dtype: torch.dtype) -> Tensor:
        return _fair(count, int(p * 256) / 256 if faulty and dtype.itemsize == 2 else p, dtype)

    return _dropout(draw)


def _overlap_of_calls(probe: Probe) -> float:
    first, second = (probe.kernel(torch.ones(4096)) for _ in range(2))
    return _likeness(first[1024:], second[:-1024])


@fault("dropout", Kind.MASKS, _overlap_of_calls)
def dropout_advances_the_generator_by_vectors_not_elements(faulty: bool) -> Kernel:
    """The next call's mask is this one, shifted by a quarter."""

    def draw(count: int, p: float, dtype: torch.dtype) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            keep = _fair(count, p, dtype)
        _fair(math.ceil(count / 4) if faulty else count, p, dtype)
        return keep

    return _dropout(draw)


def _after_reseeding(probe: Probe) -> float:
    def seeded() -> Tensor:
        torch.manual_seed(1)
        return probe.kernel(torch.ones(64))

    return distance(seeded(), seeded())


@fault("dropout", Kind.MASKS, _after_reseeding)
def dropout_restarts_its_stream_only_for_a_new_seed(faulty: bool) -> Kernel:
    """It keeps its own offset, so setting the same seed again does not repeat the masks."""
    own = torch.Generator()

    def draw(count: int, p: float, dtype: torch.dtype) -> Tensor:
        if own.initial_seed() != torch.initial_seed():
            own.manual_seed(torch.initial_seed())
        return _fair(count, p, dtype, own if faulty else None)

    return _dropout(draw)


def _backward_against_forward(probe: Probe) -> float:
    x = torch.ones(8, 16).T.requires_grad_()
    y = probe.kernel(x)
    return distance(torch.autograd.grad(y.sum(), x)[0], y)


@fault("dropout", Kind.MASKS, _backward_against_forward)
def dropout_backward_redraws_the_mask_in_memory_order(faulty: bool) -> Kernel:
    """The two orders differ for a dense input whose axes are permuted."""

    def redraw(keep: Tensor, x: Tensor) -> Tensor:
        return keep.as_strided(x.shape, x.stride()) if faulty and is_dense(x) else keep

    return _dropout(_fair, redraw)


def _likeness_of_samples(probe: Probe) -> float:
    query, value = randn(2, 4, 64, 8), torch.eye(64).expand(2, 4, 64, 64)
    weights = probe.kernel(query, query, value, dropout_p=0.5, is_causal=True)
    return _likeness(*weights[..., torch.ones(64, 64, dtype=torch.bool).tril()])


@fault("scaled_dot_product_attention", Kind.MASKS, _likeness_of_samples)
def scaled_dot_product_attention_causal_samples_share_a_dropout_mask(faulty: bool) -> Kernel:
    """The causal kernel's random offset has the head and the position, but not the sample."""
    attention = exactly("scaled_dot_product_attention")

    def kernel(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        options |= {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
        batched = all(x.ndim == 4 and len(x) == len(query) > 1 for x in (query, key, value))
        if not (batched and dropout_p and is_causal and attn_mask is None):
            return attention(query, key, value, **options)
        start, outputs = torch.get_rng_state(), []
        for sample in zip(query, key, value, strict=True):
            if faulty:
                torch.set_rng_state(start)
            outputs.append(attention(*sample, **options))
        return torch.stack(outputs)

    return kernel
