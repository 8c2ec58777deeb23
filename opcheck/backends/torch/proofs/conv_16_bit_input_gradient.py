"""PyTorch's native CPU convolution adds up the input gradient tap by tap in 16 bits."""

import torch
import torch.nn.functional as F

torch.backends.mkldnn.enabled = False  # as on a processor without bfloat16 instructions
x = torch.ones(1, 1, 15, 15, 15, dtype=torch.bfloat16, requires_grad=True)
y = F.conv3d(x, torch.ones(1, 1, 8, 8, 8, dtype=torch.bfloat16))
y.backward(torch.ones_like(y))

got, exact = x.grad[0, 0, 7, 7, 7].item(), 8**3
assert got == exact, f"the centre's gradient is {got}, exactly {exact}"
