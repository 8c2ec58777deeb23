"""`make_graphed_callables` returns its static buffer, so a later call changes an earlier result."""

import torch

graphed = torch.cuda.make_graphed_callables(lambda x: x + 1, (torch.zeros(1, device="cuda"),))
first = graphed(torch.full((1,), 2.0, device="cuda"))
graphed(torch.full((1,), 20.0, device="cuda"))

got, exact = first.item(), 3
assert got == exact, f"the first result is {got}, exactly {exact}"
