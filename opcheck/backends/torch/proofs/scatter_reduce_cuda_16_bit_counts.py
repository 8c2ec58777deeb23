"""On CUDA scatter_reduce counts the terms of a mean in the 16-bit type, up to 256 in bfloat16."""

import torch

src = torch.zeros(1024, dtype=torch.bfloat16, device="cuda")
src[0] = 1024
index = torch.zeros(1024, dtype=torch.int64, device="cuda")

got = src.new_zeros(1).scatter_reduce(0, index, src, "mean", include_self=False).item()
assert got == 1, f"the mean is {got}, exactly 1"
