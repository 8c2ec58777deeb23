"""On a CPU, GELU's backward pass raises if the upstream gradient's rows overlap."""

import torch
import torch.nn.functional as F

x = torch.zeros(8, 24, requires_grad=True)
upstream = torch.ones(108).unfold(0, 24, 12)
try:
    got = torch.autograd.grad(F.gelu(x), x, upstream)[0].max().item()
except RuntimeError as error:
    got = error
assert got == 0.5, f"the gradient is {got}, exactly 0.5"
