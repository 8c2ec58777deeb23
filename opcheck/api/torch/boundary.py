"""Gives a function's inputs and outputs the form that cases have: real, and with unique values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.api.torch.tensors import is_plain
from opcheck.reference.frontends.aten.factorisations import sign_watcher
from opcheck.reference.frontends.aten.shadow_storage import PAIRS

# By an output's position, the axis that counts its vectors. They change sign together.
SignGroup = dict[int, int]


class Boundary:
    """Stands between cases and the two functions of one comparison.

    A complex tensor is a real one to a case, with a last axis for its two parts, and pairs of
    float4 are bytes. Returned eigenvectors, singular vectors and QR factors get one sign on both
    sides, so the gradients are those of one function too, whichever signs a kernel picks.
    """

    def __init__(self) -> None:
        self._complex, self._float4 = set[str](), set[str]()
        self._factors: list[Sequence[tuple[Tensor, int]]] = []
        self._groups: list[SignGroup] = []

    def convert_inputs(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = {name: x for name, x in tensors.items() if x.is_complex() and is_plain(x)}
        self._complex |= found.keys()
        self._float4 |= {name for name, x in tensors.items() if x.dtype is PAIRS and is_plain(x)}
        return {name: _view_as_bytes(x) for name, x in tensors.items()} | {
            name: torch.view_as_real(x.detach().resolve_conj()).requires_grad_(x.requires_grad)
            for name, x in found.items()
        }

    def call(self, function: Callable[[dict[str, Any]], Any], arguments: Mapping[str, Any]) -> Any:
        """Call a function on a case's arguments, with its complex tensors restored."""
        pairs = {name: arguments[name] for name in self._complex & arguments.keys()}
        copies = {name: _copy_pairs(x) for name, x in pairs.items() if not _is_paired(x)}
        restored = {name: torch.view_as_complex(x) for name, x in (pairs | copies).items()}
        restored |= {name: arguments[name].view(PAIRS) for name in self._float4 & arguments.keys()}
        self._factors = []
        token = sign_watcher.set(self._factors.append)
        try:
            returned = function({**arguments, **restored})
        finally:
            sign_watcher.reset(token)
        for name, copy in copies.items():
            if copy._version:
                pairs[name].copy_(copy)
        return returned

    def convert_outputs(self, outputs: Sequence[Any]) -> list[Any]:
        """Convert the outputs of the last call. Only the reference's notes its factors."""
        if self._factors:
            groups = [_find_outputs(factors, outputs) for factors in self._factors]
            self._groups, self._factors = list(filter(None, groups)), []
        outputs = list(map(_view_as_bytes, outputs))
        for group in self._groups:
            if all(n < len(outputs) and _is_matrix(outputs[n]) for n in group):
                columns = {n: outputs[n] if a == -1 else outputs[n].mH for n, a in group.items()}
                for n, x in _normalise_columns(columns).items():
                    outputs[n] = x if group[n] == -1 else x.mH
        # The backward pass of `view_as_real` would refuse an upstream gradient at an odd offset.
        return [torch.stack([y.real, y.imag], -1) if is_complex(y) else y for y in outputs]


def is_complex(y: object) -> bool:
    return isinstance(y, Tensor) and y.is_complex()


def _view_as_bytes(y: Any) -> Any:
    is_float4 = isinstance(y, Tensor) and y.dtype is PAIRS and is_plain(y)
    return y.detach().view(torch.uint8) if is_float4 else y


def _is_paired(x: Tensor) -> bool:
    """True if a complex tensor can have this layout."""
    *strides, last = x.stride()
    return last == 1 and not any(n % 2 for n in (*strides, x.storage_offset()))


def _copy_pairs(x: Tensor) -> Tensor:
    """Return a copy whose version counts its writes, even in inference mode."""
    is_recording = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_recording):
        return x.clone(memory_format=torch.contiguous_format)


def _is_matrix(y: object) -> bool:
    return isinstance(y, Tensor) and y.ndim > 1 and (y.is_floating_point() or y.is_complex())


def _find_outputs(factors: Sequence[tuple[Tensor, int]], outputs: Sequence[Any]) -> SignGroup:
    group: SignGroup = {}
    for n, y in enumerate(outputs):
        for x, axis in factors if _is_matrix(y) else ():
            if y.untyped_storage() is x.untyped_storage() and not y.storage_offset():
                if y.stride() == x.stride():
                    group[n] = axis
                elif y.mT.stride() == x.stride():
                    group[n] = -3 - axis
    return group


def _normalise_columns(columns: dict[int, Tensor]) -> dict[int, Tensor]:
    """Make a weighted sum of each column of the first matrix positive. Turn the others alike."""
    first, count = next(iter(columns.values())), min(x.shape[-1] for x in columns.values())
    if any(x.shape[:-2] != first.shape[:-2] for x in columns.values()):
        return {}
    # No vector of ordinary data is orthogonal to these weights, as many are to a row of ones.
    weights = torch.arange(first.shape[-2], device=first.device).add(1.0).sqrt().sin()
    signs = (first[..., :count] * weights[:, None]).sum(-2, keepdim=True).sgn().conj()
    signs = signs if signs.is_complex() else signs.detach()
    signs = torch.where(signs == 0, 1, signs)
    return {
        n: torch.cat([x[..., :count] * signs.to(x.dtype), x[..., count:]], -1)
        for n, x in columns.items()
    }
