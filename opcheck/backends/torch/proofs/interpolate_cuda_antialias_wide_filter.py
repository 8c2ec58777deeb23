"""On CUDA, interpolate with `antialias` raises where it shrinks an axis some hundred times."""

import torch
import torch.nn.functional as F

image = torch.ones(1, 1, 1, 513, device="cuda")
assert abs(F.interpolate(image, 1, mode="bicubic", antialias=True).item() - 1) < 1e-5
