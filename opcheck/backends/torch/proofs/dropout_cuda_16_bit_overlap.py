"""CUDA's 16-bit dropout takes half of its random numbers from the call before."""

import torch
import torch.nn.functional as F

x = torch.ones(4096, 8, dtype=torch.float16, device="cuda")
first, second = (F.dropout(x, 0.5) for _ in range(2))

agreement = (first[:, 4:] == second[:, :4]).float().mean().item()
assert agreement < 0.6, f"{agreement:.0%} of these elements agree, where chance gives 50%"
