"""CPU embedding_bag divides a row's gradient by another row's count."""

import torch
import torch.nn.functional as F

weight = torch.zeros(3, 1, requires_grad=True)
bags = torch.tensor([[0, 0, 0, 1, 2, 2]])
F.embedding_bag(bags, weight, mode="sum", scale_grad_by_freq=True).sum().backward()

got = weight.grad.flatten().tolist()
assert got == [1, 1, 1], f"the gradient is {got}, exactly 1 in each row"
