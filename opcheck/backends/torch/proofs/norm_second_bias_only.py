"""Norms with a bias and no weight have no second derivative."""

import torch
import torch.nn.functional as F

x = torch.randn(2, 3, requires_grad=True)
bias = torch.zeros(3, requires_grad=True)
upstream = torch.ones(2, 3, requires_grad=True)
y = F.layer_norm(x, (3,), None, bias)
to_x, to_bias = torch.autograd.grad(y, (x, bias), upstream, create_graph=True)
try:
    (0 * to_x.sum() + to_bias.sum()).backward()
    got = upstream.grad.tolist()
except RuntimeError as error:
    got = error
assert got == [[1.0] * 3] * 2, f"the second derivative is exactly 1, but: {got}"
