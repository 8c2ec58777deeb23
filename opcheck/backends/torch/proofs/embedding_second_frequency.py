"""The second derivative of embedding leaves out scale_grad_by_freq."""

import torch
import torch.nn.functional as F

weight = torch.zeros(1, 1, requires_grad=True)
upstream = torch.ones(4, 1, requires_grad=True)
y = F.embedding(torch.zeros(4, dtype=torch.int64), weight, scale_grad_by_freq=True)
torch.autograd.grad(y, weight, upstream, create_graph=True)[0].sum().backward()

got = upstream.grad.flatten().tolist()
assert got == [0.25] * 4, f"the slope of a mean of four is {got}"
