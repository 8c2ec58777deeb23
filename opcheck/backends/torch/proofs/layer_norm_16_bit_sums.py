"""CPU layer_norm adds up its parameter gradients in the 16-bit type."""

import torch
import torch.nn.functional as F

torch.set_num_threads(2)
x = torch.randn(1024, 8, dtype=torch.bfloat16)
weight = torch.ones(8, dtype=torch.bfloat16)
bias = torch.zeros(8, dtype=torch.bfloat16, requires_grad=True)
F.layer_norm(x, (8,), weight, bias).backward(torch.ones_like(x))

got, exact = bias.grad[0].item(), 1024
assert got == exact, f"the bias gradient is {got}, exactly {exact}"
