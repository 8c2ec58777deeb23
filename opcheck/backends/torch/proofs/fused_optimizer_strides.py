"""The CPU's fused optimizers take every tensor as contiguous. CUDA's refuse the others."""

import torch

weight = torch.zeros(2, 2)
weight.grad = torch.tensor([[0.0, 2.0], [1.0, 3.0]]).t()
torch.optim.SGD([weight], lr=1.0, fused=True).step()

got, exact = weight.tolist(), [[0, -1], [-2, -3]]
assert got == exact, f"the weights are {got}, exactly {exact}"
