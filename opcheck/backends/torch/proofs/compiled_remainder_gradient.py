"""In remainder's gradient, a negative quotient that underflows is floored to 0 and not to -1."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
a = torch.full((64,), -(2.0**-100), device=device)
b = torch.full((64,), 2.0**100, device=device, requires_grad=True)
torch.compile(torch.remainder)(a, b).sum().backward()
got = b.grad[0].item()

exact = 1  # the remainder is a + b
assert got == exact, f"the gradient is {got}, exactly {exact}"
