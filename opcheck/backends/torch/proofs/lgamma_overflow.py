"""CPU lgamma overflows for results within about 1% of the largest number."""

import math

import torch

x = torch.full((64,), 4.06e36)
got, exact = x.lgamma()[0].item(), math.lgamma(x[0].item())
assert math.isclose(got, exact, rel_tol=1e-3), f"the result is {got}, exactly {exact:.4g}"
