"""grid_sample finds its pixels in the 16-bit type. On CUDA its backward pass does."""

import torch
import torch.nn.functional as F

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
image = torch.zeros(1, 1, 1, 1025, dtype=torch.bfloat16, requires_grad=True)
# This is exactly pixel 513.
grid = torch.tensor([[[[1 / 512, 0]]]], dtype=torch.bfloat16)
F.grid_sample(image, grid, align_corners=True).backward()

got = image.grad.argmax().item()
assert got == 513, f"the gradient goes to pixel {got}, exactly 513"
