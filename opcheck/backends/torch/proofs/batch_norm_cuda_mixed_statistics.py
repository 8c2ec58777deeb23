"""CUDA's native batch norm reads the running variance as if it had the running mean's type."""

import torch
import torch.nn.functional as F

x = torch.tensor([[0.0] * 4, [2.0] * 4], dtype=torch.float16, device="cuda")
mean, variance = torch.zeros_like(x[0]), torch.ones(4, device="cuda")
with torch.backends.cudnn.flags(enabled=False):
    F.batch_norm(x, mean, variance, training=True, momentum=0.5)
got = variance[-1].item()
assert got == 1.5, f"the running variance is {got}, exactly 1.5"
