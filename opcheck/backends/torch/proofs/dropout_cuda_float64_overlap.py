"""On large tensors, CUDA's float64 dropout takes random numbers from the call before."""

import torch
import torch.nn.functional as F

card = torch.cuda.get_device_properties(0)
half = 2 * card.multi_processor_count * card.max_threads_per_multi_processor
x = torch.ones(2 * half, dtype=torch.float64, device="cuda")
first, second = (F.dropout(x, 0.5) for _ in range(2))

agreement = (first[half:] == second[:half]).float().mean().item()
assert agreement < 0.6, f"{agreement:.0%} of these elements agree, where chance gives 50%"
