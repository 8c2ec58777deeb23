"""Adam's bias correction is computed in float32, even for float64 weights."""

import math

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
weight = torch.zeros(4, dtype=torch.float64, device=device, requires_grad=True)
weight.grad = torch.ones_like(weight)
torch.compile(torch.optim.Adam([weight], lr=1, eps=0).step)()
got = weight[0].item()

exact = -1
assert math.isclose(got, exact, rel_tol=1e-10), f"the weight is {got}, exactly {exact}"
