"""On a GPU, `_grouped_mm` in bfloat16 ignores the stride of `offs`.

It reads the elements in between, and loses the device if those do not ascend.
"""

import torch

rows = torch.ones(32, 16, dtype=torch.bfloat16, device="cuda")
weights = torch.ones(2, 16, 16, dtype=torch.bfloat16, device="cuda")
weights[1] = 2
counts = torch.tensor([[8, 16], [32, 32]], dtype=torch.int32, device="cuda")
torch.full_like(rows, -1)  # what the result's memory holds, once this is freed
got = torch._grouped_mm(rows, weights, offs=counts[:, 0])[-1, 0].item()
assert got == 32, f"the last row holds {got}, exactly 32"
