"""PyTorch's native convolution adds up the input gradient tap by tap in 16 bits."""

import torch
import torch.nn.functional as F

torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
x = torch.ones(1, 1, 15, 15, 15, dtype=torch.bfloat16, requires_grad=True)
y = F.conv3d(x, torch.ones(1, 1, 8, 8, 8, dtype=torch.bfloat16))
y.backward(torch.ones_like(y))

got, exact = x.grad[0, 0, 7, 7, 7].item(), 8**3
assert got == exact, f"the centre's gradient is {got}, exactly {exact}"
