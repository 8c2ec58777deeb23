"""triton_softmax.py with a common bug: it takes its input to be contiguous. opcheck fails it."""

import torch
import triton
import triton.language as tl

import opcheck


@triton.jit
def kernel(out, x, cols, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * cols + col
    row = tl.load(x + at, col < cols, other=-float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(out + at, powers / tl.sum(powers), col < cols)


def softmax(x):
    (rows, cols), out = x.shape, x.new_empty(x.shape)
    kernel[(rows,)](out, x, cols, triton.next_power_of_2(cols))
    return out


x = torch.randn(8192, 4096, dtype=torch.bfloat16, device="cuda")
sizes = {"rows": 8192, "cols": 4096}
opcheck.compare(softmax, lambda x: x.softmax(-1), x, sizes=sizes, gradients=False)
