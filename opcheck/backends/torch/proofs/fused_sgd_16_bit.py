"""The CPU's fused SGD does not store the vectorised part of 16-bit weights."""

import torch

weight = torch.full((37,), 2.0, dtype=torch.bfloat16)
weight.grad = torch.ones_like(weight)
torch.optim.SGD([weight], lr=0.5, fused=True).step()

got, exact = weight.tolist(), [1.5] * 37
assert got == exact, f"{got.count(2.0)} of 37 weights stay at 2.0"
