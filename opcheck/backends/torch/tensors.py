"""Moves buffers into PyTorch and tensors out of it, bit for bit."""

import numpy as np
import torch

from opcheck.call import Buffer
from opcheck.dtypes import Array, numpy_dtype


def upload(buffer: Buffer, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """A private copy of the buffer's memory, and the tensor that views it."""
    bits = torch.from_numpy(buffer.base.view(f"i{buffer.base.itemsize}"))
    base = bits.to("cpu" if buffer.on_host else device, copy=True)
    base = base.view(getattr(torch, buffer.base.dtype.name))
    view = base.as_strided(buffer.shape, buffer.strides, buffer.offset).detach()
    return base, view.requires_grad_(buffer.needs_gradient)


def download(tensor: torch.Tensor) -> Array:
    host = tensor.detach().to("cpu", copy=True).resolve_neg()
    if host.dtype is torch.bfloat16:
        return host.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return np.asarray(host.numpy())
