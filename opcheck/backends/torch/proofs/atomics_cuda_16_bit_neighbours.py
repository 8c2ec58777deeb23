"""On CUDA, a 16-bit atomic sum also adds zero to its neighbour, which changes a NaN's bits."""

import torch

changed = []
for name in ("index_add_", "scatter_add_"):
    memory = torch.full((16,), -1, dtype=torch.int16, device="cuda")
    view, index = memory.view(torch.float16)[::2].zero_(), torch.arange(8, device="cuda")
    getattr(view, name)(0, index, torch.ones_like(view))
    changed.append((memory[1::2] != -1).sum().item())

assert changed == [0, 0], f"{changed} elements outside the view were changed"
