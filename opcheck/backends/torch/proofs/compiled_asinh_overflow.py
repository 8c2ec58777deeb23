"""asinh squares its input, and so gives infinity from 2**64 on."""

import math

import torch

x = torch.full((64,), 2.0**70)
got = torch.compile(torch.asinh)(x)[0].item()

exact = math.asinh(2.0**70)
assert math.isclose(got, exact, rel_tol=1e-3), f"asinh is {got}, exactly {exact}"
