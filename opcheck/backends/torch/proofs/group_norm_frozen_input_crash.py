"""CPU group_norm crashes in its backward pass on channels-last data that needs no gradient."""

import torch
import torch.nn.functional as F

x = torch.randn(2, 6, 2, 7).contiguous(memory_format=torch.channels_last)
weight, bias = (torch.ones(6, requires_grad=True) for _ in range(2))
F.group_norm(x, 2, weight, bias).backward(torch.ones_like(x))

assert bias.grad.tolist() == [28] * 6, f"the bias gradient is {bias.grad.tolist()}, exactly 28"
