"""Calls a PyTorch function on `Var`s, so that it can be the maths of an op."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from opcheck.core.dtypes import Array
from opcheck.core.errors import Unmodelled
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.definition import update_state
from opcheck.reference.engine import Patch, Var, arithmetic, is_recording
from opcheck.reference.frontends.aten.mode import Rounding
from opcheck.reference.frontends.aten.operation import dtype_name
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage
from opcheck.reference.frontends.aten.ties import Sites
from opcheck.reference.ties.sites import recorder

Sources = list[tuple[Var, Tensor]]
_EXITS = ("numpy", "__array__", "__dlpack__", "data_ptr")
_EXTREMES = ("max", "min", "amax", "amin")


class Pass:
    """One forward pass under the current arithmetic, and the backward passes through it.

    dtype: the one under test. After a call, `seen` names its operations, `dtypes` are its
    outputs', and `written` names the inputs that it changed.
    """

    def __init__(self, dtype: str) -> None:
        self._dtype, self._shadows = dtype, ShadowStorage()
        self.seen: set[str] = set()
        self.dtypes: list[str] = []
        self.written: list[str] = []

    def __call__(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Mapping[str, Var],
        dtypes: Mapping[str, str],
    ) -> list[Var]:
        """function: takes the tensors by name."""
        with torch.inference_mode(False), torch.enable_grad():
            tensors = {name: self._tensor(x, dtypes[name]) for name, x in inputs.items()}
            sites = Sites(current, self._shadows) if (current := recorder.get()) else None
            with _plain_kernels(), _Watch(self._shadows, sites), self._rounding(sites):
                outputs = function(**tensors)
        self.dtypes = [dtype_name(y.dtype) for y in outputs]
        found = self._wired(
            outputs, [(inputs[n], x) for n, x in tensors.items() if x.requires_grad]
        )
        if current and current.has_flipped:
            for y, var in zip(outputs, found, strict=True):
                if not (y.is_floating_point() or y.dtype is torch.bool):
                    var.samples = _open_where_doubtful(var.samples)
        for name, x in tensors.items():
            if (shadow := self._shadows.find(x)) and shadow.is_written:
                self.written.append(name)
                update_state(inputs[name], Var(self._shadows.samples(x).numpy()))
        return found

    def _tensor(self, x: Var, dtype: str) -> Tensor:
        samples = torch.from_numpy(np.array(x.samples))
        like = torch.empty(x.shape, device="meta")
        tensor = self._shadows.made(like, getattr(torch, dtype), samples, dtype == self._dtype)
        return tensor.requires_grad_(x.requires_grad)

    def _wired(self, outputs: Sequence[Tensor], sources: Sources) -> list[Var]:
        """Their gradients meet in one flat tensor, so that autograd gets them all at once."""
        live = [y for y in outputs if y.requires_grad]
        ends = list(accumulate(y.numel() for y in live))
        places = [slice(end - y.numel(), end) for y, end in zip(live, ends, strict=True)]
        back = lru_cache(1)(partial(self._backward, live, places, sources))
        vjps = [(x, partial(_nth, back, index)) for index, (x, _) in enumerate(sources)]
        joint, own = Var(np.broadcast_to(0.0, (1, max(ends, default=0))), *vjps), iter(places)
        return [
            Var(
                self._shadows.samples(y).numpy(),
                *([(joint, partial(_placed, next(own)))] if y.requires_grad else []),
            )
            for y in outputs
        ]

    def _backward(
        self, outputs: list[Tensor], places: list[slice], sources: Sources, joint: Var
    ) -> list[Var]:
        inputs = [x for _, x in sources]
        parts = [joint[at].reshape(*y.shape) for y, at in zip(outputs, places, strict=True)]
        with torch.inference_mode(False), torch.enable_grad():
            upstream = [
                self._tensor(g, dtype_name(y.dtype)) for g, y in zip(parts, outputs, strict=True)
            ]
            with torch.autograd.set_multithreading_enabled(False), self._rounding():
                found = torch.autograd.grad(
                    outputs, inputs, upstream, True, is_recording(), allow_unused=True
                )
        zeros = map(partial(torch.zeros_like, requires_grad=False), inputs)
        gradients = [zero if g is None else g for g, zero in zip(found, zeros, strict=True)]
        return self._wired(
            gradients, sources + list(zip(parts, upstream, strict=True)) * joint.requires_grad
        )

    def _rounding(self, sites: Sites | None = None) -> Rounding:
        return Rounding(self._shadows, arithmetic(), self._dtype, self.seen, sites)


class _Watch(TorchFunctionMode):
    """Refuses the ways out of PyTorch, and treats an extreme as `choices.maybe_held` does."""

    def __init__(self, shadows: ShadowStorage, sites: Sites | None) -> None:
        self._shadows, self._sites = shadows, sites

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in _EXITS:
            raise Unmodelled(
                f"what is computed outside PyTorch, after Tensor.{name}()",
                "Write the reference in PyTorch's operations, or in NumPy's with @opcheck.op",
            )
        if name == "aminmax" and "out" not in (kwargs or {}):  # each extreme has ties of its own
            given = {key: x for key, x in (kwargs or {}).items() if x is not None}
            ends = [
                self.__torch_function__(f, types, args, given) for f in (torch.amin, torch.amax)
            ]
            return torch.return_types.aminmax((ends[0], ends[1]))
        returned = func(*args, **kwargs or {})
        if self._sites:
            self._sites.hook_nodes()
        if name in _EXTREMES:
            for y in [returned] if isinstance(returned, Tensor) else returned:
                if y.requires_grad:
                    y.register_hook(partial(self._mirrored, arithmetic()))
        return returned

    def _mirrored(self, rules: Arithmetic, gradient: Tensor | None) -> Tensor | None:
        copy = None if gradient is None else gradient.clone()
        if copy is not None and (shadow := self._shadows.find(copy)):
            shadow.memory = torch.from_numpy(rules.mirror_errors(shadow.memory.numpy()))
        return copy


@contextmanager
def _plain_kernels() -> Iterator[None]:
    """Attention and recurrent layers then come as simpler operations."""
    # The public flag cannot be set once PyTorch's own test utilities are imported.
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _open_where_doubtful(indices: Array) -> Array:
    """Leave a tied index open until the kernel's own choice is imposed. NaN frees it."""
    return np.concatenate([indices[:1], np.where(indices[1:] == indices[:1], indices[1:], np.nan)])


def _nth(function: Callable[[Var], list[Var]], index: int, g: Var) -> Var:
    return function(g)[index]


def _placed(place: slice, g: Var) -> Patch:
    return Patch((slice(None), place), g.reshape(place.stop - place.start))
