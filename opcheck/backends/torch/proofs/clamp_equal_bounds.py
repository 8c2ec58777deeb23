"""Where clamp's tensor bounds are equal and the input is below them, neither gets a gradient."""

import torch

bound = torch.zeros(1, requires_grad=True)
torch.clamp(torch.tensor([-1.0]), bound, bound).backward()

# The result is `bound` itself, for any value near this one.
got = bound.grad.item()
assert got == 1, f"the gradient is {got}, exactly 1"
