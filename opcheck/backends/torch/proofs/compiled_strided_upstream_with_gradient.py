"""A compiled backward pass with create_graph raises on a strided upstream that needs a gradient."""

import torch
import torch.nn.functional as F

x = torch.ones(1, 1, 1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
y = torch.compile(lambda x: F.adaptive_avg_pool3d(x, 3))(x)
upstream = torch.ones(1, 1, 3, 3, 6, dtype=y.dtype)[..., ::2].requires_grad_()
try:
    got = torch.autograd.grad(y, x, upstream, create_graph=True)[0].item()
except RuntimeError as error:
    got = str(error)
assert got == 27, f"the gradient is {got!r}, exactly 27"
