"""With `antialias`, every row of a result that is one pixel wide is a copy of the first."""

import torch
import torch.nn.functional as F

image = torch.tensor([0.0, 0, 0, 0, 1, 1, 1, 1]).reshape(1, 1, 8, 1)
got = F.interpolate(image, (4, 1), mode="bilinear", antialias=True)[0, 0, -1, 0].item()
assert got == 1, f"the last pixel is {got}, exactly 1"
