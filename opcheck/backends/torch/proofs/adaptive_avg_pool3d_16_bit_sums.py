"""CPU adaptive_avg_pool3d sums each window in the 16-bit type."""

import torch
import torch.nn.functional as F

got = F.adaptive_avg_pool3d(torch.ones(1, 1, 2, 32, 32, dtype=torch.bfloat16), (2, 1, 1))
assert got.eq(1).all(), f"the mean of ones is {got.flatten().tolist()}"
