"""PyTorch's native convolution adds up parameter gradients sample by sample in 16 bits."""

import torch
import torch.nn.functional as F

torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
x = torch.ones(1024, 1, 1, 1, dtype=torch.bfloat16)
weight, bias = x.new_ones(1, 1, 1, 1).requires_grad_(), x.new_ones(1).requires_grad_()
F.conv2d(x, weight, bias, dilation=2).backward(torch.ones_like(x))

got, exact = (weight.grad.item(), bias.grad.item()), (1024, 1024)
assert got == exact, f"the weight and bias gradients are {got}, exactly {exact}"
