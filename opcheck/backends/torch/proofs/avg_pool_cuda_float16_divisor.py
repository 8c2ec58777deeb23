"""CUDA's avg_pool2d divides its gradient by a window's size in float16, which may overflow."""

import torch
import torch.nn.functional as F

x = torch.zeros(1, 1, 256, 256, dtype=torch.float16, device="cuda", requires_grad=True)
(1024 * F.avg_pool2d(x, 256)).sum().backward()
got = x.grad.unique().tolist()
assert got == [1 / 64], f"the gradient is {got}, exactly 1 / 64"
