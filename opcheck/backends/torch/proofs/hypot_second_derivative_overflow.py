"""Differentiating hypot's gradient divides by the result first, and overflows if that is tiny."""

import torch

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
x, y = torch.tensor(3 * 2.0**-135, requires_grad=True), torch.tensor(4 * 2.0**-135)
upstream = torch.ones((), requires_grad=True)
[slope] = torch.autograd.grad(torch.hypot(x, y), x, upstream, create_graph=True)
got = torch.autograd.grad(slope, upstream)[0].item()
assert abs(got - 0.6) < 1e-3, f"the derivative in the upstream gradient is {got}, exactly 0.6"
