"""Several pooling kernels take their `out=` tensor as contiguous, and write outside a view."""

import torch

x = torch.arange(8.0).reshape(2, 1, 1, 2, 2)
outs = [torch.zeros(2, 1, 1, 2, 4)[..., ::2] for _ in range(4)]
# Windows of one element leave the input as it is.
torch._C._nn.adaptive_avg_pool2d(x[:, 0], (2, 2), out=outs[0][:, 0])
torch._C._nn.adaptive_avg_pool3d(x, (1, 2, 2), out=outs[1])
torch._C._nn.adaptive_max_pool3d(x, (1, 2, 2), out=(outs[2], torch.zeros(x.shape).long()))
torch._C._nn.avg_pool3d(x, 1, out=outs[3])

got, exact = [out.flatten().tolist() for out in outs], x.flatten().tolist()
assert got == [exact] * 4, f"the outputs are {got}, each exactly {exact}"
