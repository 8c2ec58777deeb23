"""oneDNN's float16 convolution crashes the process where windows hold nothing but padding.

Seen on an Intel processor with AVX512-FP16.
"""

import torch
import torch.nn.functional as F

x = torch.ones(2, 8, 1, dtype=torch.float16, requires_grad=True)
weight = torch.ones(8, 1, 1, dtype=torch.float16, requires_grad=True)
y = F.conv1d(x, weight, stride=2, padding=1, dilation=2, groups=8)
y.backward(torch.ones_like(y))

got, exact = weight.grad.abs().max().item(), 0
assert got == exact, f"the weight gradient reaches {got}, exactly {exact}"
