"""CUDA's group_norm rounds the mean to the 16-bit type, and takes its gradient around that."""

import torch
import torch.nn.functional as F

x = torch.tensor([[1024, 1025]], dtype=torch.float16, device="cuda", requires_grad=True)
F.group_norm(x, 1, eps=0.75)[0, 0].backward()
got = x.grad.tolist()
assert got == [[0.375, -0.375]], f"the gradient is {got}, exactly [[0.375, -0.375]]"
