"""CPU batch_norm's backward pass misreads a one-sample tensor that fits two memory formats."""

import torch
import torch.nn.functional as F

x = torch.randn(1, 2, 3, 1).transpose(1, 2)
weight, bias = torch.ones(3), torch.zeros(3, requires_grad=True)
upstream = torch.arange(6.0).reshape(1, 3, 2, 1)
F.batch_norm(x, None, None, weight, bias, training=True).backward(upstream)

got, exact = bias.grad.tolist(), [1.0, 5.0, 9.0]
assert got == exact, f"the bias gradient is {got}, exactly {exact}"
