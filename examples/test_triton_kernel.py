"""A Triton softmax and its backward pass. Run it with: pytest examples/test_triton_kernel.py"""

import pytest
import torch

import opcheck

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)
triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")


@triton.jit
def forward_kernel(y, x, cols, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * cols + col, col < cols
    row = tl.load(x + at, inside, other=-float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(y + at, powers / tl.sum(powers), inside)


@triton.jit
def backward_kernel(dx, y, dy, cols, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * cols + col, col < cols
    p = tl.load(y + at, inside, other=0).to(tl.float32)
    g = tl.load(dy + at, inside, other=0).to(tl.float32)
    tl.store(dx + at, p * (g - tl.sum(p * g)), inside)


def by_rows(kernel, dim, *tensors):
    """The kernels read dense rows, so any other layout is copied."""
    rows = [torch.atleast_1d(x.movedim(dim, -1)).contiguous() for x in tensors]
    out, cols = torch.empty_like(rows[0]), rows[0].shape[-1]
    if cols > 2**14:
        raise NotImplementedError("a row must fit one block")
    if out.numel():
        kernel[(out.numel() // cols,)](out, *rows, cols, max(triton.next_power_of_2(cols), 256))
    return out.movedim(-1, dim).view(tensors[0].shape)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        y = by_rows(forward_kernel, dim, x)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    def backward(ctx, grad):
        if torch.is_grad_enabled():
            raise NotImplementedError("it has no second derivative")
        return by_rows(backward_kernel, ctx.dim, *ctx.saved_tensors, grad), None


def softmax(x, dim):
    return Softmax.apply(x, dim)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_softmax(dtype):
    opcheck.check("softmax", softmax, device="cuda", dtypes=dtype)
