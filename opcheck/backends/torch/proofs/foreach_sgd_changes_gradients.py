"""With Nesterov momentum, foreach SGD overwrites the gradients. The other kernels leave them."""

import torch

weight = torch.zeros(2)
weight.grad = torch.ones(2)
torch.optim.SGD([weight], lr=1.0, momentum=0.5, nesterov=True, foreach=True).step()

got = weight.grad.tolist()
assert got == [1.0, 1.0], f"the gradient was [1.0, 1.0], and is now {got}"
