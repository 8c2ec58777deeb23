"""Records the calls of one step of a model, forward and backward."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.weak import WeakIdKeyDictionary

from opcheck.api.torch.arguments import flatten_outputs
from opcheck.api.torch.captures import Captures
from opcheck.api.torch.external import ExternalWatch
from opcheck.api.torch.functions import intercept_functions
from opcheck.api.torch.gradients import lacks_backward
from opcheck.api.torch.tensors import (
    copy_with_layout,
    find_device,
    find_grad_leaves,
    imitate,
    is_dense,
    is_plain,
    is_uniform,
    list_tensors,
    vary_uniform,
)
from opcheck.backends.torch.dynamo import force_eager, on_compiled_call
from opcheck.cases.views import CONTIGUOUS, find_layout
from opcheck.core.errors import UsageError
from opcheck.reference.frontends.aten.codes import is_narrow

_ROOT_LAYER = "(the model)"
# These functions read no values.
_FILLS = ("empty_like", "zeros_like", "ones_like", "full_like", "new_")
# PyTorch's Functions for backward hooks and checkpoints, which compute nothing.
_PLUMBING = ("torch.nn.modules._functions.BackwardHookFunction", "torch.utils.checkpoint.")


@dataclass(frozen=True)
class Layer:
    """A module that made a call.

    lineage: its name and its class's, and those of the modules that called it.
    """

    name: str
    lineage: frozenset[str] = frozenset()


@dataclass(eq=False)
class RecordedCall:
    """One distinct call that the model made.

    args, kwargs: with copies of the tensors as they were before the call.
    function: a PyTorch function, a custom op or an autograd Function's class.
    outputs: tensors without data. layers: each that made such a call, in order.
    upstream: the layout of the gradient that came back to it.
    returned_in_place: the copies of those tensors that it wrote and returned.
    is_varied: some weight's elements were all equal, so its copy has other values.
    number: its place among the calls that are checked, which its case's id shows.
    """

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    outputs: list[Tensor] = field(default_factory=list)
    autocast: bool = False
    layers: list[Layer] = field(default_factory=list)
    upstream: str = CONTIGUOUS
    returned_in_place: list[Tensor] = field(default_factory=list)
    is_varied: bool = False
    number: int = 0

    @property
    def name(self) -> str:
        return name_function(self.function)

    @property
    def is_custom(self) -> bool:
        return _is_custom(self.function)

    @property
    def requires_grad(self) -> bool:
        return any(x.requires_grad for x in list_tensors((self.args, self.kwargs)))


def name_function(function: object) -> str:
    """Return the name of a function or a class, or a custom op's as `namespace::name`."""
    op = getattr(function, "_opoverload", function)
    op = getattr(op, "overloadpacket", op)
    qualified = str(getattr(op, "_qualified_op_name", "")).removeprefix("aten::")
    return qualified or str(getattr(function, "__name__", function))


def record_step(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    gradients: bool,
    keeps_repeats: Callable[[RecordedCall], bool],
) -> "Recorder":
    """Run the model on copies of its inputs. The caller restores its tensors.

    keeps_repeats: says of a call whether those that differ from it only in values are distinct.
    """
    # The caller's no_grad must not hide a wrong backward pass.
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), keep_random_state(model):
        _replace_inference_tensors(model)
        recorder = Recorder(model, keeps_repeats)
        args, kwargs = tree_map_only(Tensor, cache(_copy_input), (args, kwargs))
        with force_eager():
            with recorder.recording(model):
                returned = model(*args, **kwargs)
            outputs = [y for y in flatten_outputs(returned) if isinstance(y, Tensor)]
            recorder.external.note_reads(outputs)
            _run_backward([y for y in outputs if y.grad_fn and not is_narrow(y.dtype)])
    return recorder


def keep_random_state(model: nn.Module) -> AbstractContextManager[Any]:
    device = find_device([*model.parameters(), *model.buffers()])
    devices = [] if device.type == "cpu" else [device]
    return torch.random.fork_rng(devices, device_type=device.type if devices else "cuda")


class Recorder(TorchFunctionMode):
    """Records a model's outermost calls of PyTorch functions, custom ops and autograd Functions.

    external.layers, compiled: the layers that ran code whose calls cannot be recorded.
    """

    def __init__(self, model: nn.Module, keeps_repeats: Callable[[RecordedCall], bool]) -> None:
        super().__init__()
        self.calls: list[RecordedCall] = []
        self.compiled: list[Layer] = []
        self._stack, self._is_inside_call = [Layer(_ROOT_LAYER)], False
        self._keeps_repeats = keeps_repeats
        # By function and arguments' form, the call that stands for its repeats too.
        self._merged: dict[object, RecordedCall] = {}
        # By a tensor of the step, its last copy and the checksum that it had then.
        self._copies = WeakIdKeyDictionary()
        self.external = ExternalWatch(lambda: self._stack[-1])
        self._weights = {*model.parameters(), *(x for x in model.buffers() if x.numel() > 1)}
        self._parameter_memory = {x.untyped_storage() for x in model.parameters() if is_plain(x)}

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in model.named_modules():
                enter = partial(self._enter, name or _ROOT_LAYER)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            stack.enter_context(intercept_functions(self._apply))
            stack.enter_context(on_compiled_call(self._note_compiled))
            self.external.note_changes(model.parameters())
            with self.external, self:
                yield
            self.external.note_changes(model.parameters())
            self._copies.clear()
            self._merged.clear()

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self._call(func, func, args, kwargs or {})

    def _enter(self, name: str, module: nn.Module, args: object) -> None:
        self._note_changes(module, args)
        self._stack.append(Layer(name, self._stack[-1].lineage | {name, type(module).__name__}))

    def _leave(self, module: nn.Module, args: object, returned: object) -> None:
        self._note_changes(module, (args, returned))
        self._stack.pop()

    def _note_changes(self, module: nn.Module, nested: object) -> None:
        """Look at a layer's boundaries too, so that an external write is put down to its layer."""
        if not self._is_inside_call:
            own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            self.external.note_changes([*list_tensors(nested), *own])

    def _note_compiled(self) -> None:
        if not self._is_inside_call:
            self.compiled.append(self._stack[-1])

    def _apply(self, cls: type, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if cls is CheckpointFunction:  # it would hide the gradients of the calls inside
            function, _, *inputs = args
            return function(*inputs)
        if f"{cls.__module__}.{cls.__name__}".startswith(_PLUMBING):
            return apply(*args, **kwargs)
        return self._call(cls, apply, args, kwargs)

    def _call(self, function: Any, run: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if self._is_inside_call:
            self.external.forget(list_tensors((args, kwargs)))
            return run(*args, **kwargs)
        self._is_inside_call = True
        try:
            with self.external.paused():
                return self._record(function, run, args, kwargs)
        finally:
            self._is_inside_call = False

    def _record(self, function: Any, run: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name, tensors = name_function(function), list_tensors((args, kwargs))
        is_custom = _is_custom(function)
        if not tensors or (name.startswith((*_FILLS, "__get__", "__set__")) and not is_custom):
            returned = run(*args, **kwargs)
            self.external.note_allocation(name, returned)
            return returned
        self.external.note_function(name)
        self.external.note_changes(tensors)
        key = function, repr(tree_map_only(Tensor, _describe_tensor, (args, kwargs)))
        call = self._merged.get(key)
        copies = {} if call else {x: self._copy_argument(x) for x in tensors}
        # Looked for now, since the call may write them.
        uniform = [x for x in copies if self._is_uniform_weight(x)]
        versions = list(map(_read_version, tensors))
        returned = run(*args, **kwargs)
        outputs = [y for y in flatten_outputs(returned) if isinstance(y, Tensor)]
        self.external.accept_changes([*tensors, *outputs])
        written = {x for x, n in zip(tensors, versions, strict=True) if _read_version(x) != n}
        self.external.note_writes(tensors if is_custom else written)
        if not (is_custom or written) and all(_is_view(y, tensors) for y in outputs):
            return returned  # it has computed nothing
        self.external.note_reads(tensors)
        if call is None:
            for seed, x in enumerate(uniform):
                like = x if isinstance(x, nn.Parameter) else copies[x]
                varied = vary_uniform(like, seed).requires_grad_(copies[x].requires_grad)
                copies[x] = imitate(varied, x)
            call = RecordedCall(
                function, *tree_map_only(Tensor, copies.__getitem__, (args, kwargs))
            )
            call.outputs = [_make_empty(y) for y in outputs if not y.is_nested]
            call.autocast = torch.is_autocast_enabled(find_device(tensors).type)
            call.returned_in_place = [copies[y] for y in outputs if y in written]
            call.is_varied = bool(uniform)
            self.calls.append(call)
            if not self._keeps_repeats(call):
                self._merged[key] = call
            if outputs and outputs[0].grad_fn:
                outputs[0].register_hook(partial(_note_layout, call))
        call.layers.append(self._stack[-1])
        return returned

    def _copy_argument(self, x: Tensor) -> Tensor:
        """Copy a call's argument. A parameter needs no copy, and equal values share one."""
        if isinstance(x, nn.Parameter) or (
            is_plain(x) and x.untyped_storage() in self._parameter_memory
        ):
            copy = x
        else:
            state = self.external.get_checksum(x), _describe_tensor(x)
            before, copy = self._copies.get(x, (None, x))
            if state[0] is None or state != before:
                copy = copy_with_layout(x)
                self._copies[x] = state, copy
        return imitate(copy.detach().requires_grad_(x.requires_grad and torch.is_grad_enabled()), x)

    def _is_uniform_weight(self, x: Tensor) -> bool:
        return (x in self._weights or (x.requires_grad and x.numel() > 1)) and is_uniform(x)


def _replace_inference_tensors(model: nn.Module) -> None:
    """Copy the tensors that were made under inference_mode: those take no gradient or write."""
    for captured in Captures([model]).tensors:
        if captured.in_module and (x := captured.tensor).is_inference():
            copy, is_parameter = x.detach().clone(), isinstance(x, nn.Parameter)
            captured.install(nn.Parameter(copy, x.requires_grad) if is_parameter else copy)


def _run_backward(ends: list[Tensor]) -> None:
    """Run the backward pass, to see the upstream gradients' layouts. No `.grad` is written."""
    try:
        if leaves := list(find_grad_leaves(ends)):
            upstream = list(map(torch.randn_like, ends))
            torch.autograd.grad(ends, leaves, upstream, retain_graph=True, allow_unused=True)
    except Exception as error:
        if not lacks_backward(error):  # the call that has none is named when it is checked
            raise UsageError(
                f"the model's backward pass fails: {type(error).__name__}: {error}\n"
                "If it is only for inference, pass gradients=False"
            ) from error


def _is_custom(function: object) -> bool:
    return isinstance(function, type) or "::" in name_function(function)


def _describe_tensor(x: Tensor) -> object:
    strides = (x.shape, x.stride()) if is_dense(x) else x.layout
    return x.dtype, strides, x.device, x.requires_grad and torch.is_grad_enabled()


def _read_version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _make_empty(y: Tensor) -> Tensor:
    return torch.empty(y.shape, dtype=y.dtype, device="meta")


def _copy_input(x: Tensor) -> Tensor:
    """Copy an input. One with a history gets one again, so that the model may write it."""
    copy = copy_with_layout(x).requires_grad_(x.requires_grad)
    return copy if x.is_leaf else copy.clone()


def _is_view(y: Tensor, inputs: list[Tensor]) -> bool:
    def memory(x: Tensor) -> object:
        return x.untyped_storage() if is_dense(x) else x

    return any(memory(y) is memory(x) for x in inputs)


def _note_layout(call: RecordedCall, gradient: Tensor | None) -> None:
    if gradient is not None and is_dense(gradient):
        call.upstream = find_layout(tuple(gradient.shape), gradient.stride()) or "transposed"
