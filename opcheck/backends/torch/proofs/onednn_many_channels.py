"""With AVX512-BF16, a strided convolution with many output channels crashes in its backward pass."""

import torch
import torch.nn.functional as F

x = torch.ones(2, 3, 3, dtype=torch.bfloat16, requires_grad=True)
weight = torch.ones(2**16, 3, 3, dtype=torch.bfloat16)
F.conv1d(x, weight, stride=2).sum().backward()

got = x.grad.unique().tolist()
assert got == [2**16], f"the gradient holds {got}, exactly {2**16} throughout"
