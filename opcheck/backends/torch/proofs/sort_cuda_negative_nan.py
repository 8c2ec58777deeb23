"""On CUDA sort and topk take a NaN whose sign bit is set for the least value."""

import torch

x = torch.arange(200.0)
x.view(torch.int32)[1] = -(2**22)  # what 0/0 gives on x86

# NaN is the greatest value, as it is on the CPU and in short rows.
got = [x.cuda().sort().indices[-1].item(), x.cuda().topk(100).indices[0].item()]
assert got == [1, 1], f"the greatest values lie at {got}, and the NaN at 1"
