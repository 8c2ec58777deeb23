"""CPU embedding_bag stores a bag's sum in float16 before it divides, so a mean overflows."""

import torch
import torch.nn.functional as F

weight = torch.full((1, 1), 1024.0, dtype=torch.float16)
got, exact = F.embedding_bag(torch.zeros(1, 64, dtype=torch.int64), weight).item(), 1024
assert got == exact, f"the mean is {got}, exactly {exact}"
