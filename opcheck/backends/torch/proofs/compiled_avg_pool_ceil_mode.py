"""With ceil_mode, avg_pool's gradient divides an overhanging window by its whole size."""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.ones(1, 1, 5, device=device, requires_grad=True)
torch.compile(lambda x: F.avg_pool1d(x, 4, ceil_mode=True))(x).sum().backward()
got = x.grad[0, 0, 4].item()

exact = 1  # the last window holds this element alone
assert got == exact, f"the gradient is {got}, exactly {exact}"
