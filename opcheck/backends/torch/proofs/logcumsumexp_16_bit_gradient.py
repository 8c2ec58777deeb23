"""The backward pass of logcumsumexp rounds the logarithms of its gradients to the 16-bit type."""

import torch

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
x = torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)
x.logcumsumexp(0).backward(torch.tensor([2.0**24], dtype=torch.bfloat16) * 1.0625)

got = x.grad.item() / 2**24
assert got == 1.0625, f"the gradient is {got} * 2**24, exactly 1.0625 * 2**24"
