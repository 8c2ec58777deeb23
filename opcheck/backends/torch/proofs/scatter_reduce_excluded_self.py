"""With include_self=False, scatter_reduce's amax and amin lose gradient to an equal input."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
index, input = torch.tensor([0], device=device), torch.ones(1, device=device)
src = torch.ones(1, device=device, requires_grad=True)

input.scatter_reduce(0, index, src, "amax", include_self=False).sum().backward()
assert src.grad.item() == 1, f"the result is src itself, and its gradient is {src.grad.item()}"
