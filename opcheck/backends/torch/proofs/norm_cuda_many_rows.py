"""On many short rows, CUDA layer_norm gives a weight of two axes a gradient of one."""

import torch
import torch.nn.functional as F

x = torch.ones(66597, 3, 3, device="cuda")
weight = torch.ones(3, 3, device="cuda", requires_grad=True)
try:
    got = torch.autograd.grad(F.layer_norm(x, (3, 3), weight).sum(), weight)[0].shape
except RuntimeError as error:
    got = str(error).splitlines()[0]
assert got == (3, 3), f"the gradient has the weight's shape, but: {got}"
