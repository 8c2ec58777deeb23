"""On the CPU scatter_add and scatter_reduce misread `src` by an expanded index of narrower rows."""

import torch

index, src = torch.tensor([[0], [1]]).expand(2, 16), torch.arange(48.0).view(3, 16)[:2]

# The source is read as if its rows had the input's 17 elements, and so past its end.
got = torch.zeros(2, 17).scatter_add(0, index, src)[1].tolist()
assert got == [*range(16, 32), 0], f"the second row is {got}, exactly 16 to 31 and then 0"
