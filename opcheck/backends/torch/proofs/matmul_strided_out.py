"""A batch times a matrix raises if the rows of its `out=` tensor cannot be viewed as one matrix."""

import torch

out = torch.zeros(2, 5, 3).mT
try:
    got = torch.matmul(torch.ones(2, 3, 4), torch.ones(4, 5), out=out).unique().tolist()
except RuntimeError as error:
    got = error

assert got == [4], f"got {got}, exactly 4 throughout"
