"""cuDNN's attention dropout does not draw rows that lie two apart independently."""

import torch
import torch.nn.functional as F

zeros = torch.zeros(64, 2, 32, 32, dtype=torch.float16, device="cuda")
value = zeros + torch.eye(32, dtype=torch.float16, device="cuda")
with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
    kept = F.scaled_dot_product_attention(zeros, zeros, value, dropout_p=0.5) != 0

agreement = (kept[:, :, 2:] == kept[:, :, :-2]).float().mean().item()
assert abs(agreement - 0.5) < 0.01, (
    f"{agreement:.1%} of these elements agree, where chance gives 50%"
)
