"""Faults of memory, state and repeatability, each with a twin that lacks only the fault."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel


class Twins(NamedTuple):
    """make: from whether it is to be faulty, a kernel. words: what its failure must say."""

    op: str
    make: Callable[[bool], Kernel]
    check: str
    ordeal: str
    words: str
    gradients: bool = False


def custom(forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Kernel:
    """Both take a namespace of their call first."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return forward(ctx, x)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, upstream: Tensor) -> Tensor:
            return backward(ctx, upstream)

    return lambda x: Custom.apply(x)


def neighbour(x: Tensor, index: int) -> Tensor:
    """What a pointer into a contiguous tensor reaches, with no check of bounds."""
    memory = (ctypes.c_byte * x.element_size()).from_address(
        x.data_ptr() + index * x.element_size()
    )
    return torch.frombuffer(memory, dtype=x.dtype)


def reads_past_its_input(faulty: bool) -> Kernel:
    def relu(x: Tensor) -> Tensor:
        y = x.relu()
        if x.numel() and x.is_contiguous():
            y += 0 * neighbour(x, x.numel() - 1 + faulty)[0]
        return y

    return relu


def writes_outside_its_output(before: bool) -> Callable[[bool], Kernel]:
    def make(faulty: bool) -> Kernel:
        def neg(x: Tensor) -> Tensor:
            y = torch.empty(x.shape, dtype=x.dtype)
            # Only where it finds poison, so that this test leaves the heap in one piece.
            if y.numel() and (y.flatten()[0].isnan() or y.flatten()[0].abs() > 6e4):
                beyond = neighbour(y, -faulty if before else y.numel() - 1 + faulty)
                if beyond.view(torch.uint8).equal(y.flatten()[:1].view(torch.uint8)):
                    beyond.zero_()
            return torch.neg(x, out=y)

        return neg

    return make


def writes_past_its_input(faulty: bool) -> Kernel:
    def neg(x: Tensor) -> Tensor:
        room = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
        if faulty and x.is_contiguous() and room > x.numel() > 0:
            neighbour(x, x.numel()).zero_()
        return -x

    return neg


def skips_zeros(faulty: bool) -> Kernel:
    def relu(x: Tensor) -> Tensor:
        y = (torch.empty_like if faulty else torch.zeros_like)(x)
        y[~(x <= 0)] = x[~(x <= 0)]
        return y

    return relu


def trusts_malloc(faulty: bool) -> Kernel:
    """Its workspace does not come from PyTorch."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.calloc.restype = ctypes.c_void_p

    def neg(x: Tensor) -> Tensor:
        address = libc.malloc(2**22) if faulty else libc.calloc(2**22, 1)
        total = torch.frombuffer((ctypes.c_byte * 8).from_address(address + 2**21), dtype=x.dtype)
        y = total[0] - x
        libc.free(ctypes.c_void_p(address))
        return y

    return neg


def uses_its_input_as_scratch(faulty: bool) -> Kernel:
    def relu(x: Tensor) -> Tensor:
        return (x if faulty and x.is_contiguous() else x.clone()).relu_().clone()

    return relu


def changes_the_upstream_gradient(faulty: bool) -> Kernel:
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream.neg_() if faulty and upstream.is_contiguous() else -upstream

    return custom(lambda ctx, x: -x, backward)


def returns_a_static_buffer(faulty: bool) -> Kernel:
    buffers: dict[object, Tensor] = {}

    def neg(x: Tensor) -> Tensor:
        y = buffers.setdefault((x.shape, x.dtype), x.new_empty(x.shape)).copy_(-x)
        return y if faulty else y.clone()

    return neg


def shares_what_it_saves(faulty: bool) -> Kernel:
    shared: dict[str, Tensor] = {}

    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.saved = shared if faulty else {}
        ctx.saved["output"] = x.exp()
        return x.exp()

    return custom(forward, lambda ctx, upstream: upstream * ctx.saved["output"])


def remembered(key: Callable[..., object], plan: Callable[..., Any]) -> Callable[..., Any]:
    """A cache of one plan. It holds its tensor, so that no other can get the same address."""
    last: list[Any] = [None, None, None]

    def cached(x: Tensor, *rest: Any) -> Any:
        if key(x, *rest) != last[0]:
            last[:] = key(x, *rest), plan(x, *rest), x
        return last[1]

    return cached


def place(x: Tensor) -> tuple[object, ...]:
    return x.data_ptr(), x.shape


def packs_its_weight_once(faulty: bool) -> Kernel:
    packed = remembered(
        lambda w: (place(w), w.stride(), w.dtype, faulty or w._version), lambda w: w.clone()
    )
    return lambda input, weight, bias=None: F.linear(input, packed(weight), bias)


def keeps_its_strides(faulty: bool) -> Kernel:
    strides = remembered(lambda x: (place(x), faulty or x.stride()), Tensor.stride)
    return lambda x: -x.as_strided(x.shape, strides(x))


def keeps_its_dtype(faulty: bool) -> Kernel:
    dtype = remembered(lambda x: (place(x), faulty or x.dtype), lambda x: x.dtype)
    return lambda x: -x.to(dtype(x)).to(x.dtype)


def keeps_its_scalar(faulty: bool) -> Kernel:
    slope = remembered(lambda x, s: (place(x), x._version, faulty or s), lambda x, s: s)
    return lambda x, negative_slope=0.01: F.leaky_relu(x, slope(x, negative_slope))


def as_rows(x: Tensor, dim: Any, keepdim: bool, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Any reduction, as one along the rows of a contiguous matrix."""
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [axis % max(x.ndim, 1) for axis in axes][: x.ndim]
    shape = [
        1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes
    ]
    moved = x.movedim(axes, list(range(x.ndim - len(axes), x.ndim)))
    kept = x.ndim - len(axes)
    return reduce(
        moved.reshape(moved.shape[:kept].numel(), moved.shape[kept:].numel()).contiguous()
    ).view(shape)


def adds_in_any_order(faulty: bool) -> Kernel:
    """Only where there is enough work for several blocks."""

    def shuffled_sum(rows: Tensor) -> Tensor:
        seed = int.from_bytes(os.urandom(4)) if faulty and rows.shape[1] > 1024 else 0
        order = torch.randperm(rows.shape[1], generator=torch.Generator().manual_seed(seed))
        return rows[:, order].sum(1)

    return lambda x, dim=None, keepdim=False: as_rows(x, dim, keepdim, shuffled_sum)


def draws_its_own_masks(seed: Callable[[], int]) -> Callable[[bool], Kernel]:
    def make(faulty: bool) -> Kernel:
        def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
            if not training or p in (0, 1):
                return F.dropout(x, p, training)
            own = torch.Generator().manual_seed(seed() if faulty else int(torch.randint(2**62, ())))
            return x * (torch.rand(x.shape, generator=own) >= p) / (1 - p)

        return dropout

    return make


def _memory(op: str, make: Any, ordeal: str, words: str, gradients: bool = False) -> Twins:
    return Twins(op, make, "memory", ordeal, words, gradients)


ON_HOST = {
    "read past the input": _memory("relu", reads_past_its_input, "guards", "outside its inputs"),
    "write past the input": _memory("neg", writes_past_its_input, "guards", "1 elements past its"),
    "write past the output": _memory(
        "neg", writes_outside_its_output(False), "guards", "after its"
    ),
    "write before the output": _memory("neg", writes_outside_its_output(True), "guards", "before"),
    "output left unwritten": _memory("relu", skips_zeros, "guards", "never wrote"),
    "workspace not cleared": _memory("neg", trusts_malloc, "guards", "never wrote"),
    "input as scratch": _memory("relu", uses_its_input_as_scratch, "guards", "input: the kernel c"),
    "upstream changed": _memory("neg", changes_the_upstream_gradient, "guards", "upstream.0", True),
    "static output": _memory("neg", returns_a_static_buffer, "held", "a later call changed"),
    "shared saved tensor": _memory("exp", shares_what_it_saves, "held", "comes between", True),
    "stale data": _memory("linear", packs_its_weight_once, "after_data", "other data"),
    "stale strides": _memory("neg", keeps_its_strides, "after_strides", "other strides"),
    "stale dtype": _memory("neg", keeps_its_dtype, "after_dtype", "another dtype"),
    "stale scalar": _memory("leaky_relu", keeps_its_scalar, "after_option", "another option"),
    "order-dependent sum": Twins("sum", adds_in_any_order, "determinism", "repeats", "run to run"),
    "seed ignored": Twins(
        "dropout",
        draws_its_own_masks(lambda: int.from_bytes(os.urandom(4))),
        "determinism",
        "seeded",
        "the same seed",
    ),
    "one mask for ever": Twins(
        "dropout", draws_its_own_masks(torch.initial_seed), "determinism", "seeded", "no new seed"
    ),
}
