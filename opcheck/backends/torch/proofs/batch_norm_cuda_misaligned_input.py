"""cuDNN batch_norm loses the device on float16 images of even size that lie at an odd offset."""

import torch
import torch.nn.functional as F

x = torch.randn(505, device="cuda").half()[1:].view(3, 4, 6, 7).requires_grad_()
weight, bias = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda", requires_grad=True)
try:
    y = F.batch_norm(x, None, None, weight, bias, training=True)
    y.backward(torch.ones_like(y))
    got = bias.grad[0].item()
except RuntimeError as error:
    got = str(error).splitlines()[0]

exact = 3 * 6 * 7
assert got == exact, f"the bias gradient is {got!r}, exactly {exact}"
