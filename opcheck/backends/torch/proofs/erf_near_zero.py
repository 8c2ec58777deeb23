"""Vectorised CPU erf in 16-bit types has an absolute, not a relative, error bound."""

import math

import torch

x = torch.full((64,), 2.0**-30, dtype=torch.bfloat16)

got, exact = x.erf()[0].item(), math.erf(2.0**-30)
assert abs(got - exact) < exact / 100, f"erf(2**-30) is {got}, exactly {exact:.6g}"
