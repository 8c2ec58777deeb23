"""index_put with accumulate adds up in the 16-bit type."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
ones = torch.ones(1024, 64, dtype=torch.bfloat16, device=device)
index = torch.zeros(1024, dtype=torch.int64, device=device)

got = ones.new_zeros(1, 64).index_put([index], ones, accumulate=True)[0, 0].item()
assert got == 1024, f"the sum is {got}, exactly 1,024"
