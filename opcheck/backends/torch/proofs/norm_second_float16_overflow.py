"""Norms of float16 data with a small variance have NaN for a second derivative."""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
NORMS = {
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "instance_norm": F.instance_norm,
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "group_norm": lambda x: F.group_norm(x, 1),
}


def second_derivative(norm, dtype):
    x = torch.tensor([[[0.0, 1, 3, 7]]], dtype=dtype, device=device) / 256
    direction = torch.tensor([[[1.0, -1, 0, 0]]], dtype=dtype, device=device) / 16
    (first,) = torch.autograd.grad(norm(x.requires_grad_()), x, direction, create_graph=True)
    return torch.autograd.grad(first, x, direction)[0].flatten()


wrong = []
for name, norm in NORMS.items():
    got, exact = (second_derivative(norm, dtype) for dtype in (torch.float16, torch.float64))
    if not got.isfinite().all():
        wrong.append(f"{name} gives {got.tolist()}, and in float64 {exact.round().tolist()}")
assert not wrong, "\n".join(wrong)
