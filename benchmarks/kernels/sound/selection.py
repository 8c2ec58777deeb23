"""Sound kernels that sort and scatter, and that break ties in other ways than PyTorch's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide

Ranked = tuple[Tensor, Tensor]
# From a number of elements: a permutation, whose earlier entries win ties.
Preference = Callable[[int], Tensor]
PREFERENCES: dict[str, Preference] = {
    "first": torch.arange,
    "last": lambda n: torch.arange(n).flip(0),
    "random": lambda n: torch.randperm(n, generator=torch.Generator().manual_seed(0)),
}


def _widen(x: Tensor) -> Tensor:
    return wide(x) if x.is_floating_point() else x


def rank_along(choose: Callable[[Tensor], Tensor], input: Tensor, dim: int) -> Ranked:
    """choose: from a matrix, the indices that each of its rows returns."""
    moved = torch.atleast_1d(input.movedim(dim, -1))
    rows = moved.detach().reshape(moved.shape[:-1].numel(), moved.shape[-1])
    chosen = choose(rows)
    indices = chosen.reshape(*moved.shape[:-1], chosen.shape[1]).movedim(-1, dim)
    indices = indices if input.ndim else indices.reshape(())
    return input.gather(dim, indices), indices


def order_rows(rows: Tensor, descending: bool, prefer: Preference = torch.arange) -> Tensor:
    before = prefer(rows.shape[1])
    return before[rows[:, before].argsort(dim=1, descending=descending, stable=True)]


def topk(
    prefer: Preference,
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Ranked:
    input.detach().topk(k, dim)  # to refuse invalid calls

    def choose(rows: Tensor) -> Tensor:
        best = order_rows(rows, largest, prefer)[:, :k]
        return best if sorted else best.sort(1).values[:, prefer(k)]

    return rank_along(choose, input, dim)


def sort(
    prefer: Preference, input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
) -> Ranked:
    prefer = torch.arange if stable else prefer
    return rank_along(lambda rows: order_rows(rows, descending, prefer), input, dim)


def list_scattered(input: Tensor, dim: int, index: Tensor, src: Any) -> tuple[Tensor, Tensor]:
    """Return the flat place of each write, and its term."""
    with torch.no_grad():
        input.scatter(dim, index, src)  # to refuse invalid calls
    if torch.is_tensor(src):
        terms = src[tuple(map(slice, index.shape))]
    else:
        terms = input.new_full(index.shape, src)
    places = torch.arange(input.numel()).view(input.shape).gather(dim, index)
    return places.flatten(), terms.flatten()


def find_winners(places: Tensor, prefer: Preference) -> Tensor:
    """Return one writer for each place that is written, in the order of the places."""
    writers = order_rows(places[None], False, prefer)[0]
    counts = places[writers].unique_consecutive(return_counts=True)[1]
    return writers[counts.cumsum(0) - counts]


def overwrite(prefer: Preference, input: Tensor, places: Tensor, terms: Tensor) -> Tensor:
    winners = find_winners(places, prefer)
    return input.flatten().index_put((places[winners],), terms[winners]).view(input.shape)


def scatter(prefer: Preference, input: Tensor, dim: int, index: Tensor, src: Any) -> Tensor:
    return overwrite(prefer, input, *list_scattered(input, dim, index, src))


def index_put(
    prefer: Preference, input: Tensor, indices: Any, values: Tensor, accumulate: bool = False
) -> Tensor:
    if accumulate:
        return _widen(input).index_put(tuple(indices), _widen(values), True).to(input.dtype)
    places = torch.arange(input.numel()).view(input.shape)[tuple(indices)]
    return overwrite(prefer, input, places.flatten(), values.expand(places.shape).flatten())


def scatter_reduce(
    prefer: Preference,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor:
    """One of equal extremes gets all of the gradient."""
    places, terms = list_scattered(input, dim, index, src)
    if reduce not in ("amax", "amin"):
        own, terms = _widen(input.flatten()), _widen(terms)
        y = own.scatter_reduce(0, places, terms, reduce, include_self=include_self)
        return y.view(input.shape).to(input.dtype)
    if include_self:
        places = torch.cat([torch.arange(input.numel()), places])
        terms = torch.cat([input.flatten(), terms])
    best = order_rows(terms.detach()[None] * (1 if reduce == "amax" else -1), True, prefer)[0]
    return overwrite(lambda n: best, input, places, terms)


_KERNELS: list[Kernel] = [topk, sort, scatter, index_put, scatter_reduce]
SOUND: dict[str, tuple[str, Kernel]] = {
    f"{kernel.__name__}, random at ties": (kernel.__name__, partial(kernel, PREFERENCES["random"]))
    for kernel in _KERNELS
}
