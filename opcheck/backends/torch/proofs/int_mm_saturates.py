"""On a CPU with AVX512-VNNI, `_int_mm` saturates in 16 bits if oneDNN is held to AVX2.

PyTorch asks the processor for VNNI, and not oneDNN, whose AVX2 kernel adds products in pairs.
"""

import os

os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"

import torch

x = torch.full((32, 32), 127, dtype=torch.int8)
got, exact = torch._int_mm(x, x)[0, 0].item(), 32 * 127 * 127
assert got == exact, f"the sum is {got}, exactly {exact}"
