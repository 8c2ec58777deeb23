"""Records the calls of one step of a model, forward and backward."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opcheck.api.torch.arguments import outputs_in
from opcheck.api.torch.tensors import device_of
from opcheck.cases.views import CONTIGUOUS, layout_of

_TOP = "(the model)"
# They read no values.
_FILLS = ("empty_like", "zeros_like", "ones_like", "full_like", "new_")


@dataclass(eq=False)
class Recorded:
    """args, kwargs: with copies of the tensors as they were before the call.

    outputs: tensors without data. layers: each that made such a call, in order.
    upstream: the layout of the gradient that came back to it.
    """

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    outputs: list[Tensor]
    autocast: bool
    layers: list[str] = field(default_factory=list)
    upstream: str = CONTIGUOUS

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.function))


@dataclass
class Step:
    """functions: the names of the autograd Functions in it, whose insides may be any code."""

    calls: list[Recorded]
    functions: list[str]


class _Recorder(TorchFunctionMode):
    def __init__(self, keeps_all: bool) -> None:
        super().__init__()
        self.calls: dict[object, Recorded] = {}
        self.layers, self._keeps_all = [_TOP], keeps_all

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not tensors or name.startswith((*_FILLS, "__get__", "__set__")):
            return func(*args, **kwargs)
        form = repr(tree_map_only(Tensor, _form, (args, kwargs)))
        key = len(self.calls) if self._keeps_all else (func, form)
        copies = None if key in self.calls else tree_map_only(Tensor, _copy, (args, kwargs))
        versions = list(map(_version, tensors))
        returned = func(*args, **kwargs)
        outputs = [y for y in outputs_in(returned) if isinstance(y, Tensor)]
        if versions == list(map(_version, tensors)) and all(_is_view(y, tensors) for y in outputs):
            return returned  # it has computed nothing
        if copies:
            forms = [
                torch.empty(y.shape, dtype=y.dtype, device="meta")
                for y in outputs
                if not y.is_nested
            ]
            autocast = torch.is_autocast_enabled(device_of(tensors).type)
            self.calls[key] = call = Recorded(func, copies[0], copies[1], forms, autocast)
            if outputs and outputs[0].requires_grad:
                outputs[0].register_hook(partial(_note_layout, call))
        self.calls[key].layers.append(self.layers[-1])
        return returned


def recorded(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    gradients: bool,
    keeps_all: bool,
) -> Step:
    """keeps_all: calls that differ only in their values are distinct too."""
    recorder = _Recorder(keeps_all)
    with _left_as_it_was(model), torch.set_grad_enabled(gradients and torch.is_grad_enabled()):
        with _naming_layers(model, recorder.layers), recorder:
            returned = model(*args, **kwargs)
        ends = [y for y in outputs_in(returned) if isinstance(y, Tensor) and y.grad_fn]
        nodes = _nodes_behind(ends)
        if leaves := [node.variable for node in nodes if hasattr(node, "variable")]:
            torch.autograd.grad(ends, leaves, list(map(torch.randn_like, ends)), allow_unused=True)
    custom = (node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction))
    names = sorted({type(node).__name__.removesuffix("Backward") for node in custom})
    return Step(list(recorder.calls.values()), names)


@contextmanager
def _left_as_it_was(model: torch.nn.Module) -> Iterator[None]:
    """Its running statistics, and the random state."""
    buffers = {x: x.clone() for x in model.buffers() if not torch.nn.parameter.is_lazy(x)}
    device = device_of([*model.parameters(), *buffers])
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        with torch.no_grad():
            for x, before in buffers.items():
                if x.shape == before.shape and not x.is_inference() and not torch.equal(x, before):
                    x.copy_(before)


@contextmanager
def _naming_layers(model: torch.nn.Module, stack: list[str]) -> Iterator[None]:
    def leave(*_: object) -> None:
        stack.pop()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            enter = partial(_enter, stack, name or _TOP)
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def _enter(stack: list[str], name: str, *_: object) -> None:
    stack.append(name)


def _nodes_behind(outputs: list[Tensor]) -> list[Any]:
    seen: dict[Any, None] = {}
    waiting = [y.grad_fn for y in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(seen)


def _is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested


def _form(x: Tensor) -> object:
    strides = (x.shape, x.stride()) if _is_dense(x) else x.layout
    return x.dtype, strides, x.device, x.requires_grad and torch.is_grad_enabled()


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _copy(x: Tensor) -> Tensor:
    """With its strides and its offset. A parameter is not copied, since a step leaves it alone."""
    copy = x.detach()
    if _is_dense(x) and not isinstance(x, torch.nn.Parameter):
        span = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
        offset = int(x.storage_offset()) % 256
        memory = copy.as_strided(
            [offset + span if x.numel() else 0], [1], x.storage_offset() - offset
        )
        copy = memory.clone().as_strided(x.shape, x.stride(), offset if x.numel() else 0)
    return copy.requires_grad_(x.requires_grad and torch.is_grad_enabled())


def _is_view(y: Tensor, inputs: list[Tensor]) -> bool:
    def memory(x: Tensor) -> object:
        return x.untyped_storage() if _is_dense(x) else x

    return any(memory(y) is memory(x) for x in inputs)


def _note_layout(call: Recorded, gradient: Tensor | None) -> None:
    if gradient is not None and _is_dense(gradient):
        call.upstream = layout_of(tuple(gradient.shape), gradient.stride()) or "transposed"
