"""The CPU's native conv_transpose2d raises backward on some channels-last weights of height 1."""

import torch
import torch.nn.functional as F

torch.backends.mkldnn.enabled = False
x = torch.ones(1, 4, 2, 2).contiguous(memory_format=torch.channels_last)
weight = torch.ones(4, 5, 1, 2).transpose(1, 3).requires_grad_()
try:
    F.conv_transpose2d(x, weight).sum().backward()
    got = weight.grad.unique().tolist()
except RuntimeError as error:
    got = error
assert got == [4], f"the weight gradient is exactly 4, but: {got}"
