"""oneDNN's bfloat16 convolution gives garbage for some strided or padded calls on narrow images.

Seen on an Intel processor with AMX.
"""

import torch
import torch.nn.functional as F

x = torch.arange(2 * 3 * 5 * 7).remainder(3).reshape(2, 3, 5, 7).bfloat16()
y = F.conv2d(x, torch.ones(4, 3, 1, 5, dtype=torch.bfloat16), stride=(1, 3))

got, exact = y[0, 0, :, 0].tolist(), x[0, :, :, :5].float().sum((0, 2)).tolist()
assert got == exact, f"the output column is {got}, exactly {exact}"
