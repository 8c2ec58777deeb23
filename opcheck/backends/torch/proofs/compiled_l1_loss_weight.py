"""l1_loss ignores its weight."""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
x, weight = torch.ones(4, device=device), torch.full((4,), 3.0, device=device)
loss = torch.compile(lambda x, weight: F.l1_loss(x, 0 * x, reduction="sum", weight=weight))
got = loss(x, weight).item()

exact = 12
assert got == exact, f"the loss is {got}, exactly {exact}"
