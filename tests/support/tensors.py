"""Seeded inputs for `compare`, and options that keep its cases few."""

import torch


def normal(*shape, dtype=torch.float32, seed=0, requires_grad=True):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return x.to(dtype).requires_grad_(requires_grad)


def plain(case):
    return not case.layouts


FEW = {"level": "quick", "checks": "parity", "where": plain}
