"""In a 16-bit type, `grid_sample` on a CPU reads the wrong pixel past an offset of 2**15."""

import torch
import torch.nn.functional as F

image = torch.tensor([1, 2], dtype=torch.bfloat16).repeat(1, 2**16, 1, 1)
image = image.contiguous(memory_format=torch.channels_last)
grid = torch.tensor([[[[1, 0]]]], dtype=torch.bfloat16)
got = F.grid_sample(image, grid, align_corners=True).unique().tolist()

assert got == [2], f"the right-hand pixel holds {got}, exactly 2"
