"""oneDNN's bfloat16 transposed convolution leaves the gradient of cropped taps unwritten."""

import torch
import torch.nn.functional as F

torch.set_num_threads(2)
worst = 0.0
for _ in range(20):
    weight = torch.randn(1, 3, 8, dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
    x = torch.randn(8, 1, 1, dtype=torch.bfloat16)
    y = F.conv_transpose1d(x, weight, stride=3, padding=1)
    y.backward(torch.randn_like(y))
    worst = max(worst, weight.grad[..., ::2].nan_to_num(1e30).abs().max().item())
assert worst == 0, f"the gradient of a tap that reaches no output is {worst:.2g}, exactly 0"
