"""On CUDA, bicubic grid_sample rounds the indices of its pixels to the 16-bit type."""

import torch
import torch.nn.functional as F

image = torch.zeros(1, 1, 1, 1025, dtype=torch.bfloat16, device="cuda")
image[..., 513] = 1
# This is exactly pixel 513.
grid = torch.tensor([[[[1 / 512, 0]]]]).to(image)
got = F.grid_sample(image, grid, "bicubic", align_corners=True).item()
assert got == 1, f"the sample is {got}, exactly 1"
