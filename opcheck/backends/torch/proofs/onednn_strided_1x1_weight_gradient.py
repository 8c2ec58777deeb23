"""oneDNN gives a strided 1 x 1 convolution of few channels, if they come last, a wrong gradient.

It writes past its workspace, so at other sizes it hangs or crashes. oneDNN knows of it:
https://github.com/uxlfoundation/oneDNN/issues/6035
"""

import torch
import torch.nn.functional as F

torch.set_num_threads(2)
x = torch.ones(2, 2, 10, 10).contiguous(memory_format=torch.channels_last)
weight = torch.ones(1, 2, 1, 1, requires_grad=True)
for _ in range(10):
    F.conv2d(x, weight, stride=2).backward(torch.ones(2, 1, 5, 5))

got, exact = weight.grad.flatten().tolist(), [500, 500]
assert got == exact, f"the weight's gradient is {got}, exactly {exact}"
