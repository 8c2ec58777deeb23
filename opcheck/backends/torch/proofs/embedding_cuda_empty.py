"""With max_norm or scale_grad_by_freq, CUDA embeddings fail to launch on no indices."""

import torch
import torch.nn.functional as F

weight = torch.ones(2, 3, device="cuda", requires_grad=True)
nothing = torch.zeros(0, dtype=torch.int64, device="cuda")
errors = []
for options in ({"max_norm": 1.0}, {"scale_grad_by_freq": True}):
    try:
        F.embedding(nothing, weight, **options).sum().backward()
    except RuntimeError as error:
        errors.append((options, str(error).splitlines()[0]))
assert not errors, f"the output is empty and the gradient zero, but: {errors}"
