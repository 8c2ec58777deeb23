"""A product of 64 rows and 64 columns on tensor cores, in one loop over its depth."""

import torch
import triton
import triton.language as tl


@triton.jit
def _multiply(a, b, out, depth):
    rows, terms, total = tl.arange(0, 64), tl.arange(0, 32), tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 32):
        left = tl.load(a + rows[:, None] * depth + start + terms[None])
        total = tl.dot(left, tl.load(b + (start + terms[:, None]) * 64 + rows[None]), total)
    tl.store(out + rows[:, None] * 64 + rows[None], total)


def multiply(a, b):
    out = a.new_empty(64, 64, dtype=torch.float32)
    _multiply[(1,)](a.contiguous(), b.contiguous(), out, a.shape[1])
    return out
