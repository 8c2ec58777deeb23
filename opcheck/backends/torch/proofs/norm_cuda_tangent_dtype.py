"""In forward mode on CUDA, the 16-bit output of a norm can get a float32 tangent."""

import torch
import torch.nn.functional as F

x = torch.arange(8.0, device="cuda").reshape(2, 4).half()
norms = [lambda x: F.rms_norm(x, [4]), lambda x: F.layer_norm(x, [4], torch.ones_like(x[0]))]
got = [torch.func.jvp(norm, (x,), (x,))[1].dtype for norm in norms]

assert got == [torch.float16] * 2, f"the tangents are {got}, and the outputs float16"
