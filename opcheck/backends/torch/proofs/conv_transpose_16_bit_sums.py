"""Native transposed convolutions add up samples and taps in the 16-bit type."""

import torch
import torch.nn.functional as F

torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False
options = {"dtype": torch.bfloat16, "device": "cuda" if torch.cuda.is_available() else "cpu"}
weight = torch.ones(1, 1, 1, requires_grad=True, **options)
F.conv_transpose1d(torch.ones(1024, 1, 1, **options), weight).sum().backward()
cube = torch.ones(1, 1, 8, 8, 8, **options)
line = cube.view(1, 1, 512)
outputs = F.conv_transpose3d(cube, cube), F.conv_transpose1d(line, line)

got, exact = (weight.grad.item(), *(y.max().item() for y in outputs)), (1024, 512, 512)
assert got == exact, f"the weight gradient and the outputs are {got}, exactly {exact}"
