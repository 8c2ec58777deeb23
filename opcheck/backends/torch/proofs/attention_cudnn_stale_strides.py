"""cuDNN's attention reads an upstream gradient with the strides of an earlier call's."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(2, 2, 8, 8, dtype=torch.float16, device="cuda")
upstream = torch.randn_like(x)
found = []
for layout in (upstream, upstream.transpose(1, 2).contiguous().transpose(1, 2)):
    value = x.clone().requires_grad_()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        F.scaled_dot_product_attention(x, x, value).backward(layout)
    found.append(value.grad)

error = (found[0] - found[1]).abs().max().item()
assert error < 0.01, f"the same upstream gradient in another layout moves the result by {error:.2g}"
