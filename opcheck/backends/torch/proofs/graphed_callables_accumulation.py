"""`make_graphed_callables` adds up micro-batches wrongly: the gradient is its static buffer."""

import torch

layer = torch.nn.Linear(1, 1, bias=False, device="cuda")
graphed = torch.cuda.make_graphed_callables(layer, (torch.zeros(1, 1, device="cuda"),))
for value in (2.0, 20.0):
    graphed(torch.full((1, 1), value, device="cuda")).sum().backward()

got, exact = layer.weight.grad.item(), 22
assert got == exact, f"the weight's gradient is {got}, exactly {exact}"
