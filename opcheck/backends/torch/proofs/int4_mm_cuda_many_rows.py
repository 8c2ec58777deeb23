"""On CUDA the int4 product fails to launch on over 1,048,560 rows, which are 65,535 tiles."""

import torch

weight = torch.full((8, 64), 0x99, dtype=torch.uint8, device="cuda")  # each code stands for 1
packed = torch._convert_weight_to_int4pack(weight, 8)
scales_and_zeros = torch.tensor([1, 0], dtype=torch.bfloat16, device="cuda").repeat(1, 8, 1)
for rows in (16 * 65535, 16 * 65536):
    x = torch.ones(rows, 128, dtype=torch.bfloat16, device="cuda")
    print(rows, "rows", flush=True)
    y = torch._weight_int4pack_mm(x, packed, 128, scales_and_zeros)
assert (y == 128).all()
