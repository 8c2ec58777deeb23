"""The compiler divides by zero in the gradient of an empty mean squared error."""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.ones(0, 3, device=device, requires_grad=True)
try:
    got = torch.compile(lambda x: F.mse_loss(x, x.detach()))(x).item()
except Exception as error:
    got = " ".join(str(error).splitlines()[:2])

assert got != got, f"the mean of nothing is {got!r}, and not NaN"
