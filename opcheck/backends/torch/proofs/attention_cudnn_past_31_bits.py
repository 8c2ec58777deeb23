"""cuDNN's attention gives wrong gradients past 2**31 elements. Seen on an 80 GB card."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
one = torch.randn(1, 2, 264, 64, dtype=torch.float16, device="cuda")


def last_gradient(samples):
    x = one.repeat(samples, 1, 1, 1)
    query = x.detach().requires_grad_()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        F.scaled_dot_product_attention(query, x, x).backward(x)
    return query.grad[-1].clone()


try:
    error = (last_gradient(1) - last_gradient(63_600)).abs().max().item()
except RuntimeError as lost:
    error = str(lost).splitlines()[0]
assert isinstance(error, float), f"the last of equal samples has no gradient: {error}"
assert error < 0.01, f"the last of equal samples has a gradient that is off by {error:.2g}"
