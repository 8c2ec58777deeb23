"""On the CPU, `adaptive_avg_pool2d` gives `out=` its input's strides, and so scrambles its base."""

import torch

x = torch.arange(8.0).reshape(1, 2, 2, 2).to(memory_format=torch.channels_last)
base = torch.zeros(8)
torch._C._nn.adaptive_avg_pool2d(x, (2, 2), out=base.view(1, 2, 2, 2))

got, exact = base.tolist(), x.flatten().tolist()
assert got == exact, f"the base holds {got}, exactly {exact}"
