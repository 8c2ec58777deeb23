"""With create_graph, group_norm rounds each sample's share of a gradient to 16 bits."""

import torch
import torch.nn.functional as F

x = torch.randn(2, 1, 2, dtype=torch.bfloat16)
weight, bias = (torch.ones(1, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
upstream = torch.tensor([[[256, 1]], [[-256, 0]]], dtype=torch.bfloat16)
[got] = torch.autograd.grad(F.group_norm(x, 1, weight, bias), bias, upstream, create_graph=True)
assert got.item() == 1, f"the bias gradient is {got.item()}, exactly 1"
