"""Vectorised CPU sinh and cosh overflow with exp(x), though their result is half of that."""

import math

import torch

x = torch.full((64,), 89.0)

got, exact = (x.sinh()[0].item(), x.cosh()[0].item()), math.cosh(89)
assert math.inf not in got, f"sinh and cosh of 89 are {got}, exactly {exact:.6g}, which fits"
