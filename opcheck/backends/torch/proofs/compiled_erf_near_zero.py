"""In float32 too, erf has an absolute error of about 1e-7, so small results lose all digits."""

import math

import torch

x = torch.full((64,), 2.0**-30)
got = torch.compile(torch.erf)(x)[0].item()

exact = math.erf(2.0**-30)
assert math.isclose(got, exact, rel_tol=1e-3), f"erf is {got}, exactly {exact}"
