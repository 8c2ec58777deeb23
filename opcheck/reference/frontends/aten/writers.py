"""Lets any writer win where a scatter stores different values in one element, as on a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcheck.core.arrays import Array
from opcheck.core.dtypes import equal_or_nan
from opcheck.reference.frontends.aten.large_writers import LargeWriters
from opcheck.reference.frontends.aten.operation import Operation
from opcheck.reference.primitives.ranking import choose
from opcheck.reference.ties.candidates import list_ranges
from opcheck.reference.ties.large.sites import current_pass

aten = torch.ops.aten
# By a call that writes: the position of its values, and the call that reads by the same indices.
_WRITES: dict[Any, tuple[int, Any]] = {
    aten.scatter.src: (3, aten.gather.default),
    aten.index_copy.default: (3, aten.index_select.default),
    aten.index_put.default: (2, aten.index.Tensor),
    aten._unsafe_index_put.default: (2, aten.index.Tensor),
    aten._index_put_impl.default: (2, aten.index.Tensor),
    aten.put.default: (2, aten.take.default),
}


def settle_repeats(call: Operation, dispatch: Callable[..., Tensor]) -> Operation:
    """Return the call with the winner's value for each writer, so that no order matters."""
    if call.function not in _WRITES or call.arguments.get("accumulate"):
        return call
    if torch._C._current_autograd_node():  # a backward pass has no choices of its own
        return call
    if call.shadows.device:
        return _settle_large(call, dispatch)
    if recorder := call.context.recorder:
        recorder.advance()
    # Rounding may have changed an index. Then each noise sample keeps its own last writer.
    indices = call.operands[1:-1]
    if call.tensors[-1].numel() < 2 or any((x != x[:1]).any() for x in indices):
        return call
    places, sources = _list_writes(call)
    if len(places.unique()) == places.numel():
        return call
    values = call.operands[-1][0].reshape(-1)[sources.flatten()].resolve_conj().numpy()
    writers, group = _find_rivals(places.flatten().numpy(), values)
    if not len(writers):
        return call
    count = np.bincount(group)
    winners = start = count.cumsum() - count
    if recorder:
        candidates = list_ranges(start, start + count, len(writers), is_exact=True)
        winners = choose(recorder, candidates, start, None).samples.astype(int)
    winners, offsets = np.atleast_2d(winners), sources.flatten().numpy()
    settled = np.tile(offsets, (len(winners), 1))
    settled[:, writers] = offsets[writers[winners[:, group]]]
    return _take_values(call, torch.from_numpy(settled).view(-1, *sources.shape), dispatch)


def _settle_large(call: Operation, dispatch: Callable[..., Tensor]) -> Operation:
    indices = call.tensors[1:-1]
    if call.tensors[-1].numel() < 2 or all(x.dtype is torch.bool for x in indices):
        return call
    if current := current_pass.get():
        current.number += 1
    # Rounding may have changed an index. Then the noise sample has other rivals.
    has_flipped = any(not x[0].equal(x[-1]) for x in call.operands[1:-1])
    writes = [_list_writes(call, n) for n in range(1 + has_flipped)]
    sources, size = writes[0][1], call.results[0].numel()
    if writes[-1][1].shape != sources.shape:
        return call
    offsets = sources.flatten()
    values = call.operands[-1][0].reshape(-1)[offsets]
    sites = [LargeWriters(call.name, size, places.flatten(), values) for places, _ in writes]
    if not any(site.has_repeats for site in sites):
        return call
    if current and current.imposed.observe:
        current.imposed.observe(current.number, sites[0])
    settled = torch.stack([offsets[site.find_winners(current)] for site in sites])
    return _take_values(call, settled.view(-1, *sources.shape), dispatch)


def _take_values(call: Operation, samples: Tensor, dispatch: Callable[..., Tensor]) -> Operation:
    """Return the call with the values at these flat offsets, which have a row for each sample."""
    at = call.shadows.create(samples[0], torch.long, samples.double(), is_tested=False)
    args, position = list(call.args), _WRITES[call.function][0]
    args[position] = dispatch(aten.take.default, [args[position], at], {})
    return Operation(call.function, args, call.kwargs, call.context)


def _list_writes(call: Operation, sample: int = 0) -> tuple[Tensor, Tensor]:
    """Return the flat place of each write, and where its value lies among the flat values."""
    position, read = _WRITES[call.function]
    target, values = (
        torch.arange(x.numel(), device=call.shadows.place).view(x.shape)
        for x in (call.results[0], call.tensors[-1])
    )
    reading = Operation(read, [target, *call.args[1:position]], {}, call.context)
    places = reading.run_sample(sample, [target[None], *call.operands[1:-1]])
    if call.name == "scatter":
        return places, values[tuple(map(slice, places.shape))]
    if call.name == "put":
        return places, values.view(places.shape)
    return places, values.view(values.shape[-places.ndim :]).expand(places.shape)


def _find_rivals(places: Array, values: Array) -> tuple[Array, Array]:
    """Return the writers of the places that get different values, and a group for each place.

    They are ordered by place, and the last writer comes first, since it wins on a CPU.
    """
    order = len(places) - 1 - np.argsort(places[::-1], kind="stable")
    ordered = places[order]
    clashes = (ordered[1:] == ordered[:-1]) & ~equal_or_nan(values[order[1:]], values[order[:-1]])
    writers = order[np.isin(ordered, ordered[1:][clashes])]
    return writers, np.unique(places[writers], return_inverse=True)[1]
