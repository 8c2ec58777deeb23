"""cuDNN's recurrent layers round the parts of a long bfloat16 product with the input."""

import torch

torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.manual_seed(0)
layer = torch.nn.RNN(257, 3, nonlinearity="relu", bias=False, device="cuda", dtype=torch.bfloat16)
worst = 0.0
for x in torch.randn(64, 1, 3, 257, device="cuda", dtype=torch.bfloat16):
    exact = (x.double() @ layer.weight_ih_l0.double().T).relu()
    worst = max(worst, ((layer(x)[0] - exact).abs() / (exact * 2**-8 + 1e-4)).max().item())
assert worst < 2, f"an error is {worst:.0f} times that of rounding the result"
