"""On an empty batch, a convolution's backward pass fails an assertion on strides."""

import torch
import torch.nn.functional as F

x, weight = torch.ones(0, 3, 5, 7), torch.ones(4, 3, 3, 3, requires_grad=True)
try:
    torch.compile(lambda x, weight: F.conv2d(x, weight))(x, weight).sum().backward()
    got = weight.grad.abs().sum().item()
except Exception as error:
    got = " ".join(str(error).splitlines()[:2])

exact = 0
assert got == exact, f"the gradient adds up to {got!r}, exactly {exact}"
