"""On a CPU with several threads, the compiler crashes on the gradient of resizing one pixel."""

import torch
import torch.nn.functional as F

torch.set_num_threads(2)
image = torch.ones(2, 3, 1, requires_grad=True)
resize = torch.compile(lambda x: F.interpolate(x, 2, mode="linear", align_corners=True))
try:
    resize(image).sum().backward()
    got = image.grad.max().item()
except Exception as error:
    got = type(error).__name__

assert got == 2, f"the gradient is {got!r}, exactly 2"
