"""cuDNN batch_norm updates a copy of running statistics that are not contiguous."""

import torch
import torch.nn.functional as F

x = torch.full((4, 2, 3, 3), 8.0, device="cuda")
mean, variance = torch.zeros(4, device="cuda")[::2], torch.ones(2, device="cuda")
weight, bias = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda")
F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.5)

got, exact = mean.tolist(), [4.0, 4.0]
assert got == exact, f"the running mean is {got}, exactly {exact}"
