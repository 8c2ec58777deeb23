"""A vector times a matrix resizes its `out=` tensor, and so writes outside a view."""

import torch

memory = torch.zeros(6)
torch.matmul(torch.ones(2), torch.ones(2, 3), out=memory[::2])

got, exact = memory.tolist(), [2, 0] * 3
assert got == exact, f"the memory holds {got}, exactly {exact}"
