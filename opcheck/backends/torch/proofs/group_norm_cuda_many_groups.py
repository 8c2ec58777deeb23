"""CUDA group_norm's backward pass fails to launch on more than 65,535 groups."""

import torch
import torch.nn.functional as F

x = torch.ones(2, 2**17, 3, device="cuda", requires_grad=True)
try:
    got = torch.autograd.grad(F.group_norm(x, 2**16).sum(), x)[0].abs().max().item()
except RuntimeError as error:
    got = str(error).splitlines()[0]
assert got == 0, f"the gradient is exactly 0, but: {got}"
