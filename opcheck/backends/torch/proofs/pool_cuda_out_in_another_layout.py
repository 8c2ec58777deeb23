"""On CUDA, average pooling gives `out=` its input's strides, and so scrambles its base."""

import torch

x = torch.arange(8.0, device="cuda").reshape(1, 2, 2, 2).to(memory_format=torch.channels_last)
bases = torch.zeros(8, device="cuda"), torch.zeros(8, device="cuda")
torch._C._nn.adaptive_avg_pool2d(x, (2, 2), out=bases[0].view(1, 2, 2, 2))
torch._C._nn.avg_pool2d(x, 1, out=bases[1].view(1, 2, 2, 2))

got, exact = [base.tolist() for base in bases], x.flatten().tolist()
assert got == [exact] * 2, f"the bases hold {got}, each exactly {exact}"
