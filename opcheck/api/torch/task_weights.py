"""Matches a solution's weights to its task's, which it may have renamed, reshaped or dropped."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from opcheck.api.torch.captures import Captures
from opcheck.api.torch.tensors import is_uniform, vary_uniform
from opcheck.core.wording import abbreviate

_STATISTICS = ("running_mean", "running_var")
_COUNTER = "num_batches_tracked"


def share_weights(kernel: nn.Module, reference: nn.Module) -> list[str]:
    """Make a renamed weight one tensor in both models, and return hints for a failure.

    Both were built under one seed, so equal values identify a weight. One whose elements are all
    equal gets varied values even if the kernel lacks it, so that dropping it does not pass.
    """
    captured = {each.tensor: each for each in Captures([kernel]).tensors if each.in_module}
    own = {name.replace(".", "_"): x for name, x in _list_weights(kernel, all_buffers=True)}
    wanted = dict(_list_weights(reference, all_buffers=False))
    namesakes = {name: own.get(name.replace(".", "_")) for name in wanted}
    twins = {n: x for n, x in namesakes.items() if x is not None and _are_equal(x, wanted[n])}
    # Where several are equal, the order of registration decides.
    free = dict.fromkeys([*own.values(), *captured])
    for x in twins.values():
        free.pop(x, None)
    for name in (name for name in wanted if name not in twins):
        for x in [x for x in free if _are_equal(x, wanted[name])][:1]:
            twins[name] = x
            del free[x]

    uniform = [name for name, x in wanted.items() if is_uniform(x)]
    for seed, (name, x) in enumerate(wanted.items()):
        twin = twins.get(name)
        if twin is not None and twin.shape == x.shape:
            if twin in captured and name not in captured[twin].names:
                captured[twin].install(x)
        elif name in uniform:  # `compare` varies only what both hold in one shape
            values = vary_uniform(x, seed)
            for each in [x] if twin is None else [x, twin]:
                each.detach().copy_(values.reshape(each.shape))
    missing = [name for name in wanted if name not in twins]
    hints = {
        "built under the task's seed, the solution holds no tensor with these values": missing,
        "all elements were equal, so they were given other values": uniform,
    }
    return [f"{abbreviate(names)}: {text}." for text, names in hints.items() if names]


def drop_running_stats(kernel: nn.Module, reference: nn.Module, only_counters: bool) -> None:
    """Leave batch norms' buffers unjudged, where no output depends on them."""
    has_dropped = False
    for norm in reference.modules():
        if isinstance(norm, _NormBase) and norm.training and norm.track_running_stats:
            # Without a momentum, the counter weighs the averages.
            names = [_COUNTER] * (norm.momentum is not None) if only_counters else [*norm._buffers]
            has_dropped |= bool(names)
            norm._buffers.update(dict.fromkeys(names))
    for module in kernel.modules() if has_dropped else ():
        for name in module._buffers:
            if not only_counters or name.endswith(_COUNTER):
                module._non_persistent_buffers_set.add(name)


def _list_weights(model: nn.Module, all_buffers: bool) -> Iterator[tuple[str, Tensor]]:
    """List parameters and running statistics. Other buffers are constants, which may be inlined."""
    buffers = (
        each for each in model.named_buffers() if all_buffers or each[0].endswith(_STATISTICS)
    )
    return chain(model.named_parameters(), buffers)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """True if both have the same values in the same order, whatever their shapes."""
    is_alike = (a.numel(), a.dtype, a.device) == (b.numel(), b.dtype, b.device)
    if is_alike and a.itemsize == 1:  # PyTorch compares no pairs of float4
        a, b = a.view(torch.uint8), b.view(torch.uint8)
    return is_alike and a.layout is torch.strided and torch.equal(a.flatten(), b.flatten())
