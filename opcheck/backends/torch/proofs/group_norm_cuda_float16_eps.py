"""CUDA's group_norm rounds eps to float16, where a small one is zero."""

import torch
import torch.nn.functional as F

x = torch.ones(1, 2, 4, dtype=torch.float16, device="cuda")
got = F.group_norm(x, 1, eps=1e-8).unique().tolist()
assert got == [0], f"a constant input gives {got}, exactly 0"
