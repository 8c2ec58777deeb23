"""CUDA cross_entropy adds up the losses of images in the 16-bit type."""

import math

import torch
import torch.nn.functional as F

x = torch.zeros(4096, 2, 1, 1, dtype=torch.bfloat16, device="cuda")
target = torch.zeros(4096, 1, 1, dtype=torch.int64, device="cuda")

got, exact = F.cross_entropy(x, target, reduction="sum").item(), 4096 * math.log(2)
assert abs(got - exact) < 32, f"the loss is {got}, exactly {exact:.0f}"
