"""Variable-length flash attention takes a misaligned view, and then loses the device."""

import torch

x = torch.ones(8 * 2 * 8 + 1, dtype=torch.float16, device="cuda")[1:].view(8, 2, 8)
starts = torch.tensor([0, 8], dtype=torch.int32, device="cuda")
try:
    y, *_ = torch.ops.aten._flash_attention_forward(x, x, x, *[starts] * 2, 8, 8, 0.0, False, False)
    got = y.unique().tolist()
except RuntimeError as error:
    got = str(error).splitlines()[0]
assert got == [1], f"every element is exactly 1, but: {got}"
