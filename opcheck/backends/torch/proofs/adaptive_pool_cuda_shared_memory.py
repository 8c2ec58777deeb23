"""CUDA adaptive average pooling has no gradient for a tall channels-last image."""

import torch
import torch.nn.functional as F

x = torch.ones(2, 3, 33829, 3, device="cuda").contiguous(memory_format=torch.channels_last)
try:
    y = F.adaptive_avg_pool2d(x.requires_grad_(), (None, 3))
    got = torch.autograd.grad(y, x, torch.ones_like(y))[0].unique().tolist()
except RuntimeError as error:
    got = str(error).splitlines()[0]
assert got == [1], f"the gradient is exactly 1, but: {got}"
