"""CPU group_norm takes the variance of channels-last data as E[x^2] - E[x]^2."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
x = 200 + 0.05 * torch.randn(2, 8, 12, 12)
exact = F.group_norm(x.double(), 2)
usual = (F.group_norm(x, 2) - exact).abs().max()
error = (F.group_norm(x.contiguous(memory_format=torch.channels_last), 2) - exact).abs().max()
assert error < 100 * usual, f"the error is {error:.2g}, and {usual:.2g} when contiguous"
