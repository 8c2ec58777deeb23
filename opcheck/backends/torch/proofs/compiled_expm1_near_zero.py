"""expm1 is computed as exp(x) - 1, so small results lose all digits."""

import math

import torch

x = torch.full((64,), 2.0**-30)
got = torch.compile(torch.expm1)(x)[0].item()

exact = math.expm1(2.0**-30)
assert math.isclose(got, exact, rel_tol=1e-3), f"expm1 is {got}, exactly {exact}"
