"""With reflection in a 16-bit type, the second derivative of grid_sample raises."""

import torch
import torch.nn.functional as F

image = torch.ones(1, 1, 4, 4, dtype=torch.bfloat16, requires_grad=True)
grid = torch.zeros(1, 1, 1, 2, dtype=torch.bfloat16, requires_grad=True)
y = F.grid_sample(image, grid, padding_mode="reflection", align_corners=False)
[slope] = torch.autograd.grad(y, grid, create_graph=True)
slope.sum().backward()
assert image.grad.sum() == 0
