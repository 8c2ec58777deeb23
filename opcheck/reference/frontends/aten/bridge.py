"""Calls a PyTorch function on `Var`s, so that it can be the maths of an op."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from opcheck.core.errors import Unmodelled
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.definition import update_state
from opcheck.reference.engine import Patch, Var, arithmetic, is_recording
from opcheck.reference.frontends.aten.mode import RoundingMode
from opcheck.reference.frontends.aten.operation import Context, dtype_name, list_tensors
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage, map_numpy
from opcheck.reference.ties.sites import current_recorder

# Each tensor that requires a gradient, with the `Var` that it stands for.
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
        """Run `function`, which takes the tensors by name."""
        recorder = current_recorder.get()
        mode = RoundingMode(Context(self._shadows, self._dtype, recorder), self.seen)
        with torch.inference_mode(False), torch.enable_grad():
            tensors = {name: self._to_tensor(x, dtypes[name]) for name, x in inputs.items()}
            with _use_plain_kernels(), _FunctionMode(self._shadows, mode), mode:
                outputs = function(**tensors)
        self.dtypes = [dtype_name(y.dtype) for y in outputs]
        sources = [(inputs[name], x) for name, x in tensors.items() if x.requires_grad]
        found = self._to_vars(outputs, sources)
        for y, var in zip(outputs, found, strict=True):
            is_integer = not (y.is_floating_point() or y.dtype is torch.bool)
            if is_integer and recorder and recorder.has_flipped:
                # NaN leaves a tied index open until the kernel's own choice is imposed.
                var.samples = np.where(var.samples == var.samples[:1], var.samples, np.nan)
        for name, x in tensors.items():
            if (shadow := self._shadows.find(x)) and shadow.is_written:
                self.written.append(name)
                update_state(inputs[name], Var(self._shadows.read(x).numpy()))
        return found

    def _to_tensor(self, x: Var, dtype: str) -> Tensor:
        like, samples = torch.empty(x.shape, device="meta"), torch.from_numpy(np.array(x.samples))
        tensor = self._shadows.create(like, getattr(torch, dtype), samples, dtype == self._dtype)
        return tensor.requires_grad_(x.requires_grad)

    def _to_vars(self, outputs: Sequence[Tensor], sources: Sources) -> list[Var]:
        """Wrap outputs. Their gradients meet in one flat tensor, so autograd gets all at once."""
        live = [y for y in outputs if y.requires_grad]
        bounds = list(accumulate((y.numel() for y in live), initial=0))
        places = list(starmap(slice, pairwise(bounds)))
        backward = lru_cache(1)(partial(self._backward, live, places, sources))
        vjps = [(x, partial(_select_gradient, backward, n)) for n, (x, _) in enumerate(sources)]
        joint = Var(np.broadcast_to(0.0, (1, bounds[-1])), *vjps)
        into_joint = ((joint, partial(_make_patch, place)) for place in places)
        return [
            Var(self._shadows.read(y).numpy(), *[next(into_joint)] if y.requires_grad else [])
            for y in outputs
        ]

    def _backward(
        self, outputs: list[Tensor], places: list[slice], sources: Sources, joint: Var
    ) -> list[Var]:
        inputs = [x for _, x in sources]
        parts = [joint[at].reshape(*y.shape) for y, at in zip(outputs, places, strict=True)]
        mode = RoundingMode(Context(self._shadows, self._dtype, None), self.seen)
        with torch.inference_mode(False), torch.enable_grad():
            upstream = list(map(self._to_tensor, parts, [dtype_name(y.dtype) for y in outputs]))
            with torch.autograd.set_multithreading_enabled(False), mode:
                found = torch.autograd.grad(
                    outputs, inputs, upstream, True, is_recording(), allow_unused=True
                )
        pairs = zip(found, inputs, strict=True)
        gradients = [torch.zeros_like(x) if g is None else g for g, x in pairs]
        if joint.requires_grad:
            sources = [*sources, *zip(parts, upstream, strict=True)]
        return self._to_vars(gradients, sources)


class _FunctionMode(TorchFunctionMode):
    """Sees each PyTorch function above autograd, to add hooks and to refuse ways out of PyTorch."""

    def __init__(self, shadows: ShadowStorage, mode: RoundingMode) -> None:
        self._shadows, self._mode = shadows, mode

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
            low = self.__torch_function__(torch.amin, types, args, given)
            high = self.__torch_function__(torch.amax, types, args, given)
            return torch.return_types.aminmax((low, high))
        returned = func(*args, **kwargs or {})
        self._mode.attach_redirections()
        for y in list_tensors(returned) if name in _EXTREMES else ():
            if y.requires_grad:
                y.register_hook(partial(self._mirror_errors, arithmetic()))
        return returned

    def _mirror_errors(self, rounding: Arithmetic, gradient: Tensor | None) -> Tensor | None:
        """Treat the gradient of a maximum or minimum as `maybe_detach` does."""
        copy = None if gradient is None else gradient.clone()
        if copy is not None and (shadow := self._shadows.find(copy)):
            shadow.memory = map_numpy(rounding.mirror_errors, shadow.memory)
        return copy


@contextmanager
def _use_plain_kernels() -> Iterator[None]:
    """Make attention and recurrent layers run as simpler operations, not as fused kernels."""
    # The public flag cannot be set once PyTorch's own test utilities are imported.
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _select_gradient(backward: Callable[[Var], list[Var]], index: int, g: Var) -> Var:
    return backward(g)[index]


def _make_patch(place: slice, g: Var) -> Patch:
    return Patch((slice(None), place), g.flatten())
