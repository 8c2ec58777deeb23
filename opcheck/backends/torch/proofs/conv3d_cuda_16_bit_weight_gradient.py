"""Grouped CUDA conv3d rounds partial sums of the weight gradient to the 16-bit type."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
half = torch.randint(-128, 128, (1, 8, 1, 3, 5))
upstream = torch.cat([half, -half.flip(-1, -2)])
upstream[0, :, 0, 0, 0] += 1
x = torch.ones(2, 6, 3, 5, 7, device="cuda", dtype=torch.bfloat16)
weight = x.new_ones(8, 3, 3, 3, 3).requires_grad_()
F.conv3d(x, weight, groups=2).backward(upstream.to(x))

# Whole numbers this small add up exactly in float32, in any order.
got, exact = weight.grad.unique().tolist(), [1.0]
assert got == exact, f"the weight gradient holds {got}, exactly {exact}"
