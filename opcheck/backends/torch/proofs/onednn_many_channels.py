"""With AVX512-BF16, the backward pass of a strided convolution with many channels crashes."""

import torch
import torch.nn.functional as F

x = torch.ones(2, 3, 3, dtype=torch.bfloat16, requires_grad=True)
weight = torch.ones(2**16, 3, 3, dtype=torch.bfloat16)
F.conv1d(x, weight, stride=2).sum().backward()

got = x.grad.unique().tolist()
assert got == [2**16], f"the gradient holds {got}, exactly {2**16} throughout"
