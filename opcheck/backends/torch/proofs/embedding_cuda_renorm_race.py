"""With max_norm, repeats in a 2-d index race to scale their row of a CUDA embedding."""

import torch
import torch.nn.functional as F

worst = 0.0
for width in (104, 1000, 10_000, 100_000) * 25:
    for lookups in (768, 1500):
        weight = torch.ones(88, width, device="cuda")
        index = torch.randint(88, (lookups, 1), device="cuda")
        F.embedding(index, weight, max_norm=1.0)
        worst = max(worst, (weight[index.unique()].norm(dim=1) - 1).abs().max().item())
assert worst < 0.01, f"a row's norm is off by {worst:.2g}, exactly 1"
