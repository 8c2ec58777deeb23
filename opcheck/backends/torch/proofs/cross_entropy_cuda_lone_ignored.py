"""On CUDA, the mean loss of one unbatched, ignored target is 0. In a batch it is 0 / 0."""

import math

import torch
import torch.nn.functional as F

got = F.cross_entropy(torch.zeros(7, device="cuda"), torch.tensor(-100, device="cuda")).item()
assert math.isnan(got), f"the mean of no losses is {got}, exactly NaN"
