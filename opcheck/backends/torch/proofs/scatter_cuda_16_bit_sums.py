"""On CUDA scatter_add, scatter_reduce and the gradient of gather add up in the 16-bit type."""

import torch

ones = torch.ones(1024, dtype=torch.bfloat16, device="cuda")
index = torch.zeros(1024, dtype=torch.int64, device="cuda")

got = ones.new_zeros(1).scatter_add(0, index, ones).item()
assert got == 1024, f"the sum is {got}, exactly 1,024"
