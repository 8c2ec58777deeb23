"""atanh is computed as log((1 + x) / (1 - x)) / 2, so small results lose all digits."""

import math

import torch

x = torch.full((64,), 2.0**-30)
got = torch.compile(torch.atanh)(x)[0].item()

exact = math.atanh(2.0**-30)
assert math.isclose(got, exact, rel_tol=1e-3), f"atanh is {got}, exactly {exact}"
