"""cuDNN batch_norm on channels-last data loses the device if a parameter has an odd offset."""

import torch
import torch.nn.functional as F

x = torch.randn(1, 2, 1, 8, device="cuda").permute(0, 3, 1, 2).requires_grad_()
weight, bias = torch.ones(8, device="cuda"), torch.zeros(9, device="cuda")[1:]
try:
    got = round(F.batch_norm(x, None, None, weight, bias, training=True).sum().item(), 3)
except RuntimeError as error:
    got = str(error).splitlines()[0]

exact = 0
assert got == exact, f"the outputs add up to {got!r}, exactly {exact}"
