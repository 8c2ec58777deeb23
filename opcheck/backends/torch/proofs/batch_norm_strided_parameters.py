"""CPU batch_norm's backward pass reads the weight and running statistics as if contiguous."""

import torch
import torch.nn.functional as F

x = torch.ones(2, 2, requires_grad=True)
weight = torch.tensor([1.0, 100.0, 2.0])[::2]
F.batch_norm(x, torch.zeros(2), torch.full((2,), 0.75), weight, eps=0.25).backward(torch.ones(2, 2))

got, exact = x.grad[0].tolist(), [1.0, 2.0]
assert got == exact, f"the input gradient is {got}, exactly {exact}"
