"""CPU instance_norm misreads the channels-last upstream gradient of one sample."""

import torch
import torch.nn.functional as F

x = torch.randn(1, 2, 2, 2, requires_grad=True)
weight, bias = torch.ones(2), torch.zeros(2, requires_grad=True)
upstream = torch.arange(8.0).view(1, 2, 2, 2).contiguous(memory_format=torch.channels_last)
F.instance_norm(x, weight=weight, bias=bias).backward(upstream)

got, exact = bias.grad.tolist(), [6, 22]
assert got == exact, f"the bias gradient is {got}, exactly {exact}"
