"""On CUDA a 16-bit scatter_add also adds 0 to a neighbour that lies outside the tensor."""

import torch

index = torch.full((5, 1), 18, device="cuda")
got = []
# Adding 0 changes the bits of -0, and of most NaNs.
for bits in (-(2**15), -1):
    memory = torch.full((96,), bits, dtype=torch.int16, device="cuda")
    x = memory[:95].view(torch.float16).view(5, 19)
    x.scatter_add_(1, index, x.new_ones(5, 1))
    got.append(memory[95].item())
assert got == [-(2**15), -1], f"the 16 bits behind the tensor were -32768 and -1, and are {got}"
