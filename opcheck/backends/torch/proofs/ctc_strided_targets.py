"""ctc_loss leaves the stride out of each sample's offset in concatenated targets."""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
log_probs = torch.tensor([[[-4.0, -1.0, -2.0, -3.0]] * 2], device=device)
targets = torch.tensor([1, 3, 2], device=device)[::2]
losses = F.ctc_loss(log_probs, targets, (1, 1), (1, 1), reduction="none")

got, exact = losses.tolist(), [1.0, 2.0]
assert got == exact, f"the losses are {got}, exactly {exact}"
