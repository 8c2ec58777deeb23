"""On the CPU, `gelu` never writes an `out=` tensor that is not contiguous."""

import torch
import torch.nn.functional as F

out = torch.zeros(2, 2).t()
F.gelu(torch.full((2, 2), 16.0), out=out)

got, exact = out.tolist(), [[16, 16], [16, 16]]
assert got == exact, f"out holds {got}, exactly {exact}"
