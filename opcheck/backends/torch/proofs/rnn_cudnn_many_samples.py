"""cuDNN's 16-bit recurrent layers lose the last of very many samples in a weight gradient."""

import copy

import torch

torch.manual_seed(0)
layer = torch.nn.RNN(2, 8, 2, device="cuda", dtype=torch.float16)
exact = copy.deepcopy(layer).double()
x = torch.randn(2, 132160, 2, device="cuda").half()
layer(x)[0][:, -1].sum().backward()
exact(x[:, -1:].double())[0].sum().backward()
got, wanted = layer.weight_ih_l1.grad, exact.weight_ih_l1.grad
error = float((got - wanted).abs().max() / wanted.abs().max())
assert error < 0.02, f"the second layer's weight gradient is off by {error:.0%} of its largest"
