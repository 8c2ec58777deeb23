"""CPU cross_entropy stores the losses' sum in float16 before it divides, so a mean overflows."""

import torch
import torch.nn.functional as F

x = torch.tensor([[0, 32]] * 4096, dtype=torch.float16)
got, exact = F.cross_entropy(x, torch.zeros(4096, dtype=torch.int64)).item(), 32
assert got == exact, f"the loss is {got}, exactly {exact}"
