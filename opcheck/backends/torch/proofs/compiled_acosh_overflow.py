"""acosh squares its input, and so gives infinity from 2**64 on."""

import math

import torch

x = torch.full((64,), 2.0**70)
got = torch.compile(torch.acosh)(x)[0].item()

exact = math.acosh(2.0**70)
assert math.isclose(got, exact, rel_tol=1e-3), f"acosh is {got}, exactly {exact}"
