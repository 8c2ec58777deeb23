"""On CUDA scatter_reduce counts tied extremes in the 16-bit type, so each gets too much."""

import torch

src = torch.ones(1024, dtype=torch.bfloat16, device="cuda", requires_grad=True)
index = torch.zeros(1024, dtype=torch.int64, device="cuda")

src.new_zeros(1).scatter_reduce(0, index, src, "amax", include_self=False).backward()
got = src.grad.double().sum().item()
assert got == 1, f"the shares of the gradient add up to {got}, exactly 1"
