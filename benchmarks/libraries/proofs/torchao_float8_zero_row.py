"""torchao's float8 quantisation by rows makes NaN of a row of zeros, as of a padded token."""

import torch
from torchao.quantization import Float8Tensor, PerRow

x = torch.ones(16, 32, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
x[0] = 0
got = Float8Tensor.from_hp(x, granularity=PerRow()).dequantize()[0, 0].item()
print(f"got {got}, wanted 0")
assert got == 0, "the bug shows"
