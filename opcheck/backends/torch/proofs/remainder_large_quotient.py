"""Vectorised CPU remainder gives NaN where the quotient would overflow."""

import torch

remainders = torch.remainder(torch.full((64,), 2.0**100), torch.full((64,), 2.0**-100))

got, exact = remainders[0].item(), 0
assert got == exact, f"2**100 % 2**-100 is {got}, exactly {exact}"
