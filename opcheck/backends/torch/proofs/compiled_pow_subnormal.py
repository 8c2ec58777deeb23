"""pow takes a subnormal base neither as it is nor as zero, but as about 2**-127."""

import math

import torch

x = torch.full((64,), 2.0**-144, device="cuda")
got = torch.compile(torch.pow)(x, torch.full_like(x, 0.25))[0].item()

exact = 2.0**-36
assert got == 0 or math.isclose(got, exact, rel_tol=1e-3), f"the power is {got}, exactly {exact}"
