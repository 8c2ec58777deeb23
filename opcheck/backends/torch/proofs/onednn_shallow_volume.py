"""oneDNN's bfloat16 conv3d gives garbage for the weight gradient on channels-last depth 2.

It was seen on an AMD processor with AVX512-BF16. From 17 channels on, any layout shows it.
"""

import torch
import torch.nn.functional as F

x = torch.ones(2, 2, 2, 4, 4, dtype=torch.bfloat16).to(memory_format=torch.channels_last_3d)
weight = torch.ones(5, 2, 3, 3, 3, dtype=torch.bfloat16, requires_grad=True)
got = set()
for _ in range(3):  # it reads memory that nothing wrote, which may hold zeros at first
    [gradient] = torch.autograd.grad(F.conv3d(x, weight, padding=1).sum(), weight)
    got |= set(gradient[:, :, 1, 1, 1].flatten().tolist())

exact = 64  # the middle tap sees every element
assert got == {exact}, f"the middle taps' gradients are {got}, each exactly {exact}"
