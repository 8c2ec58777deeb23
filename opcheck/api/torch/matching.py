"""Finds the reference's counterpart of each parameter and buffer of the kernel."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from opcheck.api.torch.captures import Captured
from opcheck.api.torch.probing import Usage
from opcheck.api.torch.state import is_plain

Key = Callable[[Captured], Iterable[Hashable]]

# From the surest sign to the weakest, which is for a layer inside a wrapper.
_KEYS: tuple[Key, ...] = (
    lambda own: [id(own.tensor)],
    lambda own: own.paths,
    lambda own: own.names,
    lambda own: [name.rpartition(".")[2] for name in own.names],
)


def match_tensors(kernel: Usage, reference: Usage, are_modules: bool) -> dict[Captured, Captured]:
    """Return, by the kernel's tensor, the reference's.

    are_modules: both are modules, so a tensor that neither uses here may matter in another case.
    """
    ours, theirs = kernel.captures.tensors, reference.captures.tensors
    # A closure may reach more than it uses, such as the other side's module.
    rounds = [(kernel.active, reference.active), (ours, reference.active), (kernel.active, theirs)]
    pairs: dict[Captured, Captured] = {}
    for left, right in rounds:
        for key in _KEYS:
            _match_by(key, left, right, pairs)
    if are_modules:
        _match_by(lambda own: own.names if own.is_saved else [], ours, theirs, pairs)
    return pairs


def have_equal_values(a: Tensor, b: Tensor) -> bool:
    if a is b or not (is_plain(a) and is_plain(b) and a.shape == b.shape):
        return a is b
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    a, b = (x.detach().to("cpu", wide) for x in (a, b))
    return torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _match_by(
    key: Key, ours: Sequence[Captured], theirs: Sequence[Captured], pairs: dict[Captured, Captured]
) -> None:
    """Add the pairs that share a key. Where several do, their values must tell them apart."""
    groups = defaultdict[Hashable, tuple[list[Captured], list[Captured]]](lambda: ([], []))
    for side, (tensors, taken) in enumerate([(ours, set(pairs)), (theirs, set(pairs.values()))]):
        for own in (own for own in tensors if own not in taken):
            for word in dict.fromkeys(key(own)):
                groups[word][side].append(own)
    for left, right in groups.values():
        found = [(a, b) for a in left for b in right]
        if len(found) > 1:
            found = [(a, b) for a, b in found if have_equal_values(a.tensor, b.tensor)]
        for a, b in found:
            is_unique = sum(a is c or b is d for c, d in found) == 1
            if is_unique and a not in pairs and b not in pairs.values():
                pairs[a] = b
