"""The float16 mean of `scatter_reduce` stores its sum before it divides, and so overflows."""

import torch

src, index = torch.full((64,), 2048, dtype=torch.float16), torch.zeros(64, dtype=torch.long)
got = src.new_zeros(1).scatter_reduce(0, index, src, "mean", include_self=False).item()
assert got == 2048, f"the mean is {got}, exactly 2048"
