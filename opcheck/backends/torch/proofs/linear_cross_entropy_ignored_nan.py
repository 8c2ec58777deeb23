"""The chunked `linear_cross_entropy` lets a NaN in an ignored row reach the loss."""

import math

import torch
import torch.nn.functional as F

rows, weight = torch.tensor([[1.0], [torch.nan]]), torch.ones(2, 1)
chunking = torch.nn.LinearCrossEntropyOptions()
got = F.linear_cross_entropy(rows, weight, torch.tensor([0, -100]), options=chunking).item()
assert math.isclose(got, math.log(2), rel_tol=1e-5), f"the loss is {got}, exactly log(2)"
