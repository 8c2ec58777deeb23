"""Ops on CSR tensors, and on row-sparse ones: COO tensors with one sparse axis."""

from typing import Any

import torch
from torch import Tensor

from opcheck.backends.base import Kernel


def _build_row_sparse(index: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(index[None], values, shape, check_invariants=False)


def _add(input: Tensor, other: Tensor) -> Tensor:
    # PyTorch wants the dense operand first.
    return other + input if other.layout is torch.strided else input + other


class _CsrProduct(torch.autograd.Function):
    """`torch.sparse.mm`, with the CSR operand's gradient for the calls where PyTorch has none."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, other: Tensor, transpose: bool) -> Tensor:
        ctx.save_for_backward(input, other)
        ctx.transpose = transpose
        return torch.sparse.mm(input.t() if transpose else input, other)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, None]:
        input, other = ctx.saved_tensors
        dense = other @ g.t() if ctx.transpose else g @ other.t()
        to_other = torch.sparse.mm(input if ctx.transpose else input.t(), g)
        return dense.sparse_mask(input), to_other, None


def _dot(input: Tensor, other: Tensor, transpose: bool = False) -> Tensor:
    other = other.to_dense()
    if input.layout is torch.sparse_csr:
        if transpose or input.element_size() == 2:
            return _CsrProduct.apply(input, other, transpose)  # type: ignore[no-untyped-call]
        return torch.sparse.mm(input, other)
    rows, values = input.indices()[0], input.values()
    if transpose:
        return values.t() @ other[rows]
    return other.new_zeros(len(input), other.shape[1]).index_copy(0, rows, values @ other)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _dot(input, weight.to_dense().t())
    return product if bias is None else product + bias


def retain(input: Tensor, rows: Tensor) -> Tensor:
    stored = input.indices()[0]
    wanted = torch.isin(stored, rows)
    return _build_row_sparse(stored[wanted], input.values()[wanted], input.shape)


SPARSE: dict[str, Kernel] = {
    "sparse_add": _add,
    "sparse_dot": _dot,
    "sparse_linear": _linear,
    "sparse_retain": retain,
}
