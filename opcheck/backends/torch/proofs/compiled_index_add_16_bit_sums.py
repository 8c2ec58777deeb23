"""index_add, which is index_select's gradient too, adds up in the 16-bit type."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
ones = torch.ones(2, 1024, 2, dtype=torch.bfloat16, device=device)
index = torch.zeros(1024, dtype=torch.int64, device=device)
add = torch.compile(lambda x, index, ones: x.index_add(1, index, ones))
got = add(ones.new_zeros(2, 3, 2), index, ones)[0, 0, 0].item()

exact = 1024
assert got == exact, f"the sum is {got}, exactly {exact}"
