"""Native transposed convolutions add up samples and taps in the 16-bit type."""

import torch
import torch.nn.functional as F

torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False
options = {"dtype": torch.bfloat16, "device": "cuda" if torch.cuda.is_available() else "cpu"}
weight = torch.ones(1, 1, 1, requires_grad=True, **options)
F.conv_transpose1d(torch.ones(1024, 1, 1, **options), weight).sum().backward()
cube = torch.ones(1, 1, 8, 8, 8, **options)

got, exact = (weight.grad.item(), F.conv_transpose3d(cube, cube).max().item()), (1024, 512)
assert got == exact, f"the weight gradient and the output are {got}, exactly {exact}"
