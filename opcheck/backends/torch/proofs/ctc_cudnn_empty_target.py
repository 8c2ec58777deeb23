"""cuDNN's CTC, which int32 targets on the host select, gives no loss for an empty target."""

import math

import torch
import torch.nn.functional as F

log_probs = torch.full((4, 2, 2), -math.log(2), device="cuda")
targets = torch.tensor([1], dtype=torch.int32)
losses = F.ctc_loss(log_probs, targets, (4, 4), (0, 1), reduction="none")

got, exact = losses[0].item(), 4 * math.log(2)
assert abs(got - exact) < 0.001, f"the loss is {got}, exactly {exact:.6g}"
