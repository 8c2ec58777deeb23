"""Calls a PyTorch function on `Var`s, so that it can be the maths of an op."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opcheck.core.arrays import Array, get_device
from opcheck.core.errors import Unmodelled
from opcheck.core.torch.array import TorchDevice, to_tensor
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.definition import update_state
from opcheck.reference.engine import Patch, Var, arithmetic, is_recording
from opcheck.reference.frontends.aten.attention import FlashBackward
from opcheck.reference.frontends.aten.codes import find_coding, find_packing
from opcheck.reference.frontends.aten.flags import compute_reproducibly, use_plain_kernels
from opcheck.reference.frontends.aten.mode import RoundingMode
from opcheck.reference.frontends.aten.operation import Context, dtype_name, list_tensors
from opcheck.reference.frontends.aten.rules import find_formula
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage
from opcheck.reference.frontends.aten.slice_memory import SampleMemory
from opcheck.reference.frontends.aten.steps import add_reordering_error
from opcheck.reference.ties.sites import current_recorder

# Each tensor that requires a gradient, with the `Var` that it stands for.
Sources = list[tuple[Var, Tensor]]
_EXITS = ("numpy", "__array__", "__dlpack__", "data_ptr")
_NORMS = (torch.linalg.vector_norm, torch.norm, Tensor.norm)
_EXTREMES = ("max", "min", "amax", "amin")


class Pass:
    """One forward pass under the current arithmetic, and the backward passes through it.

    dtype: the one under test. After a call, `seen` counts its operations, `dtypes` are its
    outputs', and `written` names the inputs that it changed. `packings` has the format of each
    packed result, by an output's position or an input's name.
    returns_codes: False if all results are known to be floats of 16 bits or more.
    """

    def __init__(self, dtype: str, returns_codes: bool = True) -> None:
        self._returns_codes, self.packings = returns_codes, dict[int | str, str]()
        self._dtype, self._shadows, self._keeps_graph = dtype, ShadowStorage(), True
        self.seen, self._flash = Counter[str](), FlashBackward()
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
        if large := [to_tensor(x.samples) for x in inputs.values() if get_device(x.samples)]:
            narrowest = min((x.dtype for x in large), key=lambda dtype: dtype.itemsize)
            self._shadows = ShadowStorage(TorchDevice(large[0].device), narrowest)
            self._keeps_graph = False
        context = Context(self._shadows, self._dtype, recorder, self._returns_codes)
        mode = RoundingMode(context, self.seen, self._flash.follow_forward)
        with torch.inference_mode(False), torch.enable_grad(), self._hold_flags():
            tensors = {name: self._to_tensor(x, dtypes[name]) for name, x in inputs.items()}
            with use_plain_kernels(), _FunctionMode(self._shadows, mode), mode:
                outputs = function(**tensors)
        for y in outputs:
            if type(y).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                what = f"a result that is a {type(y).__name__}, a subclass of Tensor"
                raise Unmodelled(what, "Return the plain tensors that it holds")
        self.dtypes = [dtype_name(y.dtype) for y in outputs]
        sources = [(inputs[name], x) for name, x in tensors.items() if x.requires_grad]
        found = self._to_vars(outputs, sources)
        for y, var in zip(outputs, found, strict=True):
            is_integer = not (y.is_floating_point() or y.dtype is torch.bool)
            is_quantised = y.itemsize == 1 and find_coding(self._shadows, y)
            is_index = is_integer and not (is_quantised or find_packing(self._shadows, y))
            if is_index and (recorder or context).has_flipped:
                # NaN leaves a tied index open until the kernel's own choice is imposed.
                var.samples = np.where(var.samples == var.samples[:1], var.samples, np.nan)
        for name, x in tensors.items():
            if (shadow := self._shadows.find(x)) and shadow.is_written:
                self.written.append(name)
                update_state(inputs[name], Var(self._read(x)))
        results: dict[int | str, Tensor] = dict(enumerate(outputs))
        results |= {name: tensors[name] for name in self.written}
        self.packings = {k: f for k, y in results.items() if (f := find_packing(self._shadows, y))}
        return found

    def _hold_flags(self) -> AbstractContextManager[object]:
        return compute_reproducibly() if self._shadows.device else nullcontext()

    def _read(self, x: Tensor) -> Array:
        samples = self._shadows.read(x)
        is_mask = samples.dtype is torch.bool
        return self._shadows.to_array(samples.to(self._shadows.dtype) if is_mask else samples)

    def _to_tensor(self, x: Var, dtype: str) -> Tensor:
        like, samples = torch.empty(x.shape, device="meta"), self._shadows.from_array(x.samples)
        tensor = self._shadows.create(like, getattr(torch, dtype), samples, dtype == self._dtype)
        return tensor.requires_grad_(x.requires_grad)

    def _to_vars(self, outputs: Sequence[Tensor], sources: Sources) -> list[Var]:
        """Wrap outputs. Their gradients meet in one node, so autograd gets all at once."""
        backward = lru_cache(1)(partial(self._backward, outputs, sources))
        vjps = [(x, partial(_select_gradient, backward, n)) for n, (x, _) in enumerate(sources)]
        joint = _Joint(np.zeros(1), *vjps)
        return [
            Var(self._read(y), *[(joint, partial(Patch, (n,)))] if y.requires_grad else [])
            for n, y in enumerate(outputs)
        ]

    def _backward(self, outputs: Sequence[Tensor], sources: Sources, joint: "_Joint") -> list[Var]:
        inputs, parts = [x for _, x in sources], list(joint.gradients.values())
        outputs = [outputs[n] for n in joint.gradients]
        context = Context(self._shadows, self._dtype, None, False)
        mode = RoundingMode(context, self.seen, self._flash.follow_backward)
        # A large pass frees its saved tensors on the way, unless second derivatives follow.
        self._keeps_graph |= is_recording()
        with torch.inference_mode(False), torch.enable_grad(), self._hold_flags():
            upstream = list(map(self._to_tensor, parts, [dtype_name(y.dtype) for y in outputs]))
            with torch.autograd.set_multithreading_enabled(False), mode:
                found = torch.autograd.grad(
                    outputs, inputs, upstream, self._keeps_graph, is_recording(), allow_unused=True
                )
        pairs = zip(found, inputs, strict=True)
        gradients = [x.new_zeros(x.shape) if g is None else g for g, x in pairs]
        tracked = [(part, g) for part, g in zip(parts, upstream, strict=True) if part.requires_grad]
        results = self._to_vars(gradients, [*sources, *tracked])
        for result in results if self._shadows.has_loop else ():
            result.samples = add_reordering_error(result.samples, arithmetic())
        return results


class _Joint(Var):
    """Stands for all outputs of a pass. As a gradient, it holds theirs by position."""

    gradients: dict[int, Var]

    def collect(self, parts: list[Var | Patch]) -> Var:
        joint = _Joint(self.samples)
        patches = [part for part in parts if isinstance(part, Patch)]
        joint.gradients = dict(sorted((where[0], gradient) for where, gradient in patches))
        return joint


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
        if name == "tolist" and self._shadows.find(args[0]):  # a large tensor's memory is unused
            with torch._C._DisableTorchDispatch():
                return self._shadows.read(args[0])[0].to(args[0].dtype).tolist()
        if name == "aminmax" and "out" not in (kwargs or {}):  # each extreme has ties of its own
            given = {key: x for key, x in (kwargs or {}).items() if x is not None}
            low = self.__torch_function__(torch.amin, types, args, given)
            high = self.__torch_function__(torch.amax, types, args, given)
            return torch.return_types.aminmax((low, high))
        if func in _NORMS and (extreme := _read_infinite_norm(*args, **kwargs or {})):
            return self.__torch_function__(extreme[0], types, [args[0].abs(), *extreme[1:]])
        if formula := find_formula(func):
            with self:  # above autograd, so that the gradients are the formula's too
                return formula(*args, **kwargs or {})
        if func is torch.nn.functional.scaled_dot_product_attention:
            func = _attend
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
            with torch._C._DisableTorchDispatch():
                mirrored = self._shadows.apply(rounding.mirror_errors, shadow.memory.read())
            shadow.memory = SampleMemory(mirrored)
        return copy


def _read_infinite_norm(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool] | None:
    """Return an infinity norm as `amax` or `amin` with its arguments, whose ties are matched."""
    given = dict(zip(("input", "ord", "dim", "keepdim"), args, strict=False)) | kwargs
    order, dim = given.get("p", given.get("ord")), given.get("dim")
    is_plain = given.get("dtype") is None and given.get("out") is None and len(args) in range(1, 5)
    if not (is_plain and isinstance(order, float) and math.isinf(order) and args[0].numel()):
        return None
    extreme = torch.amax if order > 0 else torch.amin
    return extreme, () if dim is None else dim, given.get("keepdim", False)


def _attend(query: Tensor, *args: Any, scale: float | None = None, **kwargs: Any) -> Tensor:
    """Apply attention's scale once. PyTorch's plain form has its root twice, with two errors."""
    scaled = query * (1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale)
    kwargs["scale"] = 1.0
    return torch.nn.functional.scaled_dot_product_attention(scaled, *args, **kwargs)


def _select_gradient(backward: Callable[[Any], list[Var]], index: int, g: Var) -> Var:
    return backward(g)[index]
