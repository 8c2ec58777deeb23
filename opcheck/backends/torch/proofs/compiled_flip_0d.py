"""The compiler crashes on flipping a 0-d tensor."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
try:
    got = torch.compile(lambda x: x.flip(0))(torch.tensor(3, device=device)).item()
except Exception as error:
    got = " ".join(str(error).splitlines()[:2])

exact = 3
assert got == exact, f"the result is {got!r}, exactly {exact}"
