"""cuDNN's CTC, which int32 targets on the host select, misreads strided log-probabilities."""

import torch
import torch.nn.functional as F

probabilities = torch.tensor([[[0.5, 0.25, 0.25], [0.125, 0.75, 0.125]]], device="cuda")
log_probs = probabilities.log().mT.contiguous().mT
targets = torch.tensor([1, 1], dtype=torch.int32)
losses = F.ctc_loss(log_probs, targets, (1, 1), (1, 1), reduction="none")

got, exact = [round(p, 3) for p in (-losses).exp().tolist()], [0.25, 0.75]
assert got == exact, f"the targets' probabilities are {got}, exactly {exact}"
