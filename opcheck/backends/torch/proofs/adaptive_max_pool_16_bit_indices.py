"""CPU adaptive max pooling rounds the index of the maximum to the 16-bit type."""

import torch
import torch.nn.functional as F

x = torch.zeros(1, 1, 513, dtype=torch.bfloat16)
x[0, 0, 261] = 1
got = F.adaptive_max_pool1d(x, 2, return_indices=True)[1][0, 0, 1].item()
assert got == 261, f"the index is {got}, exactly 261"
