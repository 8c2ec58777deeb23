"""remainder is computed as a - floor(a / b) * b, which is wrong where the quotient is large."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
a, b = torch.full((64,), 2.0**40, device=device), torch.full((64,), 7.0, device=device)
got = torch.compile(torch.remainder)(a, b)[0].item()

exact = 2**40 % 7
assert got == exact, f"the remainder is {got}, exactly {exact}"
