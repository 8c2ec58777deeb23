"""On CUDA, several pooling kernels ignore the strides of their `out=` tensor."""

import torch

x = torch.arange(16.0, device="cuda").reshape(2, 2, 1, 2, 2)
outs = [torch.zeros_like(x).mT for _ in range(5)]
indices = torch.zeros_like(x).long()
# Windows of one element leave the input as it is.
torch._C._nn.adaptive_avg_pool2d(x[:, :, 0], (2, 2), out=outs[0][:, :, 0])
torch._C._nn.avg_pool2d(x[:, :, 0], 1, out=outs[1][:, :, 0])
torch._C._nn.adaptive_avg_pool3d(x, (1, 2, 2), out=outs[2])
torch._C._nn.adaptive_max_pool3d(x, (1, 2, 2), out=(outs[3], indices))
outs[4] = torch.zeros_like(x).transpose(0, 1)
torch._C._nn.avg_pool3d(x, 1, out=outs[4])

right = [torch.equal(out, x) for out in outs]
assert all(right), f"whether each output equals its input: {right}"
