"""CUDA's group_norm rounds the mean to the 16-bit type before it subtracts it."""

import torch
import torch.nn.functional as F

x = torch.tensor([[1024, 1025]], dtype=torch.float16, device="cuda")
got = F.group_norm(x, 1, eps=0.75).tolist()
assert got == [[-0.5, 0.5]], f"the output is {got}, exactly [[-0.5, 0.5]]"
