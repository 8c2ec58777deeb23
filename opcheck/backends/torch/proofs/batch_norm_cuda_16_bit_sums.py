"""CUDA batch_norm rounds partial sums of the bias gradient to the 16-bit type.

In float16 they also overflow: an upstream gradient of 30,000 and -30,000 in turn gives NaN.
"""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
half = torch.randint(-128, 128, (2, 8, 512))
upstream = torch.cat([half, -half[..., torch.randperm(512)]], -1).to("cuda", torch.bfloat16)
x = torch.randn_like(upstream)
weight, bias = x.new_ones(8), x.new_zeros(8).requires_grad_()
F.batch_norm(x, None, None, weight, bias, training=True).backward(upstream)

# Whole numbers this small add up exactly in float32, in any order.
got, exact = bias.grad.tolist(), [0.0] * 8
assert got == exact, f"the bias gradient is {got}, exactly {exact}"
