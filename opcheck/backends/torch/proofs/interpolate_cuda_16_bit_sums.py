"""On CUDA, the backward pass of interpolate adds in the 16-bit type, except for `nearest`."""

import torch
import torch.nn.functional as F

image = torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16, device="cuda", requires_grad=True)
F.interpolate(image, 64, mode="bilinear").sum().backward()

got = image.grad.item()
assert got == 4096, f"the gradient is {got}, exactly 4,096"
