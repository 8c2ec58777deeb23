"""CUDA avg_pool2d gives channels-last data a wrong gradient when there is padding."""

import torch
import torch.nn.functional as F

x = torch.zeros(2, 4, 7, 7, device="cuda").contiguous(memory_format=torch.channels_last)
upstream = torch.zeros(2, 4, 4, 4, device="cuda")
upstream[..., 1, 1] = 9  # for the window of rows and columns 1 to 3
F.avg_pool2d(x.requires_grad_(), 3, 2, 1).backward(upstream)

got, exact = x.grad[0, 0, 2].tolist(), [0, 1, 1, 1, 0, 0, 0]
assert got == exact, f"row 2 of the gradient is {got}, exactly {exact}"
