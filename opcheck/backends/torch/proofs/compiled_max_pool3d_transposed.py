"""On a transposed input, max_pool3d's gradient goes to the wrong elements."""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x = torch.randperm(105).float().to(device).view(1, 1, 3, 7, 5).transpose(3, 4).requires_grad_()
y = torch.compile(lambda x: F.max_pool3d(x, 3, stride=1))(x)
y.sum().backward()

got, exact = set(x[x.grad != 0].tolist()), set(y.flatten().tolist())
assert got == exact, f"the values {got} have a gradient, but the maxima are {exact}"
