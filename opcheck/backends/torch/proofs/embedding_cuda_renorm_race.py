"""With max_norm, CUDA embeddings may scale a row once for each time that it is looked up."""

import torch
import torch.nn.functional as F

shortest = 1.0
for _ in range(50):
    weight = torch.ones(88, 100, device="cuda")
    F.embedding(torch.randint(88, (4096,), device="cuda"), weight, max_norm=1.0)
    shortest = min(shortest, weight.norm(dim=1).min().item())
assert shortest > 0.999, f"a row's norm is {shortest:.3g}, exactly 1"
