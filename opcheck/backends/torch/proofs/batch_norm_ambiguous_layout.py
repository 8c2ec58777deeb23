"""CPU batch_norm's backward pass misreads a transposed tensor whose last axis has size 1."""

import torch
import torch.nn.functional as F

x = torch.randn(2, 2, 3, 1).transpose(1, 2)
weight, bias = torch.ones(3), torch.zeros(3, requires_grad=True)
upstream = torch.arange(12.0).reshape(2, 3, 2, 1)
F.batch_norm(x, None, None, weight, bias, training=True).backward(upstream)

got, exact = bias.grad.tolist(), [14.0, 22.0, 30.0]
assert got == exact, f"the bias gradient is {got}, exactly {exact}"
