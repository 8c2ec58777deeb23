"""scatter and index_put give a gradient to values that a repeated index has overwritten."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
index, zero = torch.tensor([0, 0], device=device), torch.zeros(1, device=device)
src = torch.tensor([1.0, 2.0], device=device, requires_grad=True)

# The result is one of the two values, so their derivatives add up to 1.
results = zero.scatter(0, index, src), zero.index_put([index], src)
got = [torch.autograd.grad(y.sum(), src)[0].tolist() for y in results]
assert all(sum(each) == 1 for each in got), f"the gradients are {got}, exactly [0, 1] or [1, 0]"
