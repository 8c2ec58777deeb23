"""cuDNN's GRU adds up the gradient of the hidden state in the 16-bit type."""

import torch

torch.manual_seed(0)
layer = torch.nn.GRU(2, 255, bias=False, device="cuda", dtype=torch.bfloat16)
half = torch.randint(-64, 64, (127, 255))
with torch.no_grad():
    layer.weight_ih_l0.zero_()
    layer.weight_hh_l0.zero_()[-254:] = torch.cat([half, -half[torch.randperm(127)]])
h0 = torch.zeros(1, 3, 255, device="cuda", dtype=torch.bfloat16, requires_grad=True)
y, _ = layer(h0.new_zeros(2, 3, 2), h0)
y[0].backward(torch.full_like(y[0], 4))

# Both gates are 1/2, so the gradient is 4/2 plus a column sum of whole numbers that cancel.
got, exact = (h0.grad.min().item(), h0.grad.max().item()), (2, 2)
assert got == exact, f"the gradient of h0 spans {got}, exactly {exact}"
