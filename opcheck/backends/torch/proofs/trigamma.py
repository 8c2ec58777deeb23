"""In float64, the second derivative of lgamma has only nine right digits."""

import math

import torch

x = torch.ones((), dtype=torch.float64, requires_grad=True)
[first] = torch.autograd.grad(x.lgamma(), x, create_graph=True)
[got] = torch.autograd.grad(first, x)

error = abs(got.item() - math.pi**2 / 6)
assert error < 1e-13, f"trigamma(1) is off by {error:.2g}"
