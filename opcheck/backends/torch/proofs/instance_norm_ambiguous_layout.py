"""CPU instance_norm misreads the channels-last upstream gradient of one sample."""

import torch
import torch.nn.functional as F

x = torch.randn(1, 2, 2, 2)
weight, bias = torch.ones(2), torch.zeros(2, requires_grad=True)
upstream = torch.arange(8.0).view(1, 2, 2, 2).contiguous(memory_format=torch.channels_last)
F.instance_norm(x.requires_grad_(), weight=weight, bias=bias).backward(upstream)
got, x.grad = x.grad, None
F.instance_norm(x, weight=weight, bias=bias).backward(upstream.contiguous())

error = (got - x.grad).abs().max()
assert error < 1e-3, f"the layout of the upstream gradient moves the input's by {error:.2g}"
