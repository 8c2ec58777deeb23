"""In 16-bit types, a coordinate far outside the image gives NaN or a pixel in place of zero."""

import torch
import torch.nn.functional as F

got = []
for dtype, far in ((torch.float16, 2.0**15), (torch.bfloat16, 2.0**40)):
    image, grid = torch.ones(1, 1, 8, 8, dtype=dtype), torch.tensor([[[[far, 0]]]], dtype=dtype)
    got += [
        F.grid_sample(image, grid, m, align_corners=False).item() for m in ("bilinear", "nearest")
    ]
assert got == [0] * 4, f"the samples are {got}, exactly 0"
