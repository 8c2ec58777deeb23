"""sinh and cosh overflow with exp(x), though their result is half of that."""

import math

import torch

x = torch.full((64,), 89.0)
got = torch.compile(torch.cosh)(x)[0].item()

exact = math.cosh(89)
assert math.isclose(got, exact, rel_tol=1e-3), f"cosh is {got}, exactly {exact}"
