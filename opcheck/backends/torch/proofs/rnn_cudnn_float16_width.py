"""cuDNN's float16 LSTM and GRU give wrong outputs with 40 hidden units."""

import torch

torch.manual_seed(0)
layer = torch.nn.LSTM(56, 40).cuda().half()
x = torch.randn(8, 80, 56, device="cuda").half()
got = layer(x)[0]

error = (got - layer.double()(x.double())[0]).abs().max().item()
assert error < 0.01, f"outputs, which lie between -1 and 1, are off by {error:.2g}"
