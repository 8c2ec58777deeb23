"""CUDA batch_norm with a bias and no weight raises in its backward pass, or gives zero."""

import torch
import torch.nn.functional as F

x = torch.randn(4, 1, 7, device="cuda", requires_grad=True)
bias = torch.zeros(1, device="cuda", requires_grad=True)
try:
    F.batch_norm(x, None, None, None, bias, training=True).backward(torch.ones_like(x))
    got = bias.grad.item()
except RuntimeError as error:
    got = repr(error)

exact = 28
assert got == exact, f"the bias gradient is {got}, exactly {exact}"
