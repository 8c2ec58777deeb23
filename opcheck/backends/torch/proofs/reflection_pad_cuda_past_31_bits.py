"""CUDA's reflection padding raises on a large input. Needs 10 GB."""

import torch
import torch.nn.functional as F

x = torch.ones(2**23 + 64, 1, 16, 16, dtype=torch.float16, device="cuda")
try:
    got = F.pad(x, (1, 0, 0, 0), mode="reflect")[-1].unique().tolist()
except RuntimeError as error:
    got = error
assert got == [1], f"every element is exactly 1, but: {got}"
