"""Checking one function. Run it with: pytest examples/test_my_kernel.py"""

import torch

import opcheck


def my_softmax(x, dim):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide - wide.logsumexp(dim, keepdim=True)).exp().to(x.dtype)


def test_my_softmax():
    opcheck.check("softmax", my_softmax, dtypes=["float16", "float32"])
