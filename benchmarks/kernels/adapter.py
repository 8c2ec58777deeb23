"""Any backend's op as a differentiable PyTorch function, for witnesses and for gradcheck."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from benchmarks.kernels.parts import Kernel
from opcheck.backends.base import Backend
from opcheck.backends.torch.tensors import download_dense
from opcheck.cases.sparsity import densify
from opcheck.core.call import Buffer, Call, Outcome, Returned, Sparse
from opcheck.core.case import find_leaves, substitute
from opcheck.core.dtypes import get_dtype_name
from opcheck.reference.ops import OPS

_MOST_READ_BACK = 2**24


def as_function(backend: Backend, op: str) -> Kernel:
    """For dense tensors on the CPU. Their strides are kept, and what the op writes comes back."""

    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = OPS[op].spec.signature.bind(*args, **kwargs).arguments
        tensors = dict(find_leaves(arguments, Tensor))
        buffers = {
            name: _buffer(x, is_state=not x.requires_grad and x.numel() < _MOST_READ_BACK)
            for name, x in tensors.items()
        }
        floats = (x for x in tensors.values() if x.is_floating_point() and x.itemsize > 1)
        dtype = str(next(floats, next(iter(tensors.values()))).dtype).removeprefix("torch.")
        call = Call(OPS[op].spec, dtype, substitute(arguments, buffers))
        outputs = _OnBackend.apply(backend, call, *tensors.values())
        return outputs[0] if len(outputs) == 1 else outputs

    return function


def tensor_of(returned: Returned) -> Tensor:
    if isinstance(returned, Sparse):
        return torch.from_numpy(densify(returned)).to(tensor_of(returned.values).dtype)
    bits = torch.from_numpy(np.array(returned).view(f"i{returned.itemsize}"))
    return bits.view(getattr(torch, get_dtype_name(returned.dtype)))


class _OnBackend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.backend, ctx.call = backend, call
        outcome = _executed(backend, call)
        for (name, buffer), x in zip(call.buffers.items(), tensors, strict=True):
            if name in outcome.state and outcome.state[name].tobytes() != buffer.base.tobytes():
                x.data.copy_(tensor_of(buffer.view(outcome.state[name])))
        return tuple(map(tensor_of, outcome.outputs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        pulls = tuple(_buffer(g) if g.is_floating_point() else None for g in upstream)
        found = _executed(ctx.backend, replace(ctx.call, upstream=pulls)).gradients
        gradients = (found.get(name) for name in ctx.call.buffers)
        return None, None, *(None if g is None else tensor_of(g) for g in gradients)


def _executed(backend: Backend, call: Call) -> Outcome:
    outcome = backend.execute(call)
    if error := outcome.error:
        is_declined = error.kind == "unsupported"
        raise (NotImplementedError if is_declined else RuntimeError)(error.message)
    return outcome


def _buffer(x: Tensor, is_state: bool = False) -> Buffer:
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    base, offset = download_dense(memory), int(x.storage_offset())
    return Buffer(base, tuple(x.shape), x.stride(), offset, x.requires_grad, is_state)
