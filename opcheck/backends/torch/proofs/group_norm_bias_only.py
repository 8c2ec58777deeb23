"""group_norm with a bias and no weight cannot be differentiated."""

import torch
import torch.nn.functional as F

x = torch.randn(2, 4, 3, requires_grad=True)
bias = torch.zeros(4, requires_grad=True)
try:
    F.group_norm(x, 2, None, bias).sum().backward()
    got = bias.grad.tolist()
except RuntimeError as error:
    got = error
assert got == [6.0] * 4, f"the bias gradient is exactly 6, but: {got}"
