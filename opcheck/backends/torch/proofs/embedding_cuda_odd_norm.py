"""With max_norm, a CUDA embedding takes a norm of order 3 without absolute values."""

import torch
import torch.nn.functional as F

weight = torch.tensor([[4.0, -4.0]], device="cuda")
row = F.embedding(torch.zeros(1, dtype=torch.long, device="cuda"), weight, None, 1.0, 3.0)
got = row.abs().pow(3).sum().item()
assert abs(got - 1) < 1e-3, f"the cube of the row's norm is {got}, exactly 1"
