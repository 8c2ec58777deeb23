"""On CUDA, interpolate with `antialias` raises on an empty batch."""

import torch
import torch.nn.functional as F

images = torch.zeros(0, 3, 5, 7, device="cuda")
assert F.interpolate(images, (8, 11), mode="bilinear", antialias=True).shape == (0, 3, 8, 11)
