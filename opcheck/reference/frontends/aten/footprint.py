"""Tells a watcher how large the tensors of a reference get, before they are made if possible."""

import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar

import numpy as np
import torch

from opcheck.reference.frontends.aten.operation import Operation
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage

# Gets the number of elements of a tensor, and the live tensors. It may raise to end the pass.
Watcher = Callable[[int, ShadowStorage], None]
size_watcher: ContextVar[Watcher | None] = ContextVar("size_watcher", default=None)


def watch_size(call: Operation) -> None:
    if watcher := size_watcher.get():
        watcher(max([_predict_size(call), *(x.numel() for x in call.tensors)]), call.shadows)
        watcher(max([0, *(y.numel() for y in call.results)]), call.shadows)


def _predict_size(call: Operation) -> int:
    """Return the size of the result of the calls that commonly make far more than they get."""
    shapes = [x.shape for x in call.tensors]
    if call.name in ("mm", "bmm", "addmm", "baddbmm"):
        return math.prod(shapes[-2][:-1]) * math.prod(shapes[-1][-1:])
    if call.name.lstrip("_") == "ctc_loss":  # its table of steps, samples and labels
        labels = max(map(int, call.arguments["target_lengths"]), default=0)
        return math.prod(shapes[0][:-1]) * (2 * labels + 1)
    if torch.Tag.pointwise in call.function.tags and len(set(shapes)) > 1:
        with suppress(ValueError):  # PyTorch's own error follows
            return math.prod(np.broadcast_shapes(*shapes))
    return 0
