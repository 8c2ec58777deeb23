"""Trial runs that show which tensors a function reads and writes."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from opcheck.api.torch.captures import CapturedTensor, Captures
from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.gradients import Function
from opcheck.api.torch.state import SavedTensor, imitate, is_plain
from opcheck.api.torch.tensors import can_be_operand, copy_with_layout, find_leaves, given_of
from opcheck.backends.torch.dynamo import force_eager
from opcheck.cases.given import Given
from opcheck.cases.space import MAX_ELEMENTS
from opcheck.core.errors import UsageError

_METADATA = ("__get__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point")


@dataclass
class Usage:
    """What one call did with the tensors that its function holds.

    reassigned: those of `written` that it replaced, or gave other memory.
    resized: the names of the persistent buffers that it gave a new shape, or a first one.
    leaves: other tensors with requires_grad that its outputs depend on.
    unknown_modules: those that it called, and that the search had not found.
    """

    captures: Captures
    read: set[CapturedTensor] = field(default_factory=set)
    written: set[CapturedTensor] = field(default_factory=set)
    reassigned: set[CapturedTensor] = field(default_factory=set)
    resized: set[str] = field(default_factory=set)
    leaves: set[Tensor] = field(default_factory=set)
    unknown_modules: dict[int, nn.Module] = field(default_factory=dict)
    error: UsageError | None = None

    @property
    def active(self) -> list[CapturedTensor]:
        """The tensors that matter to the call. A cache that it only replaces does not."""
        kept = {own for own in self.written if own.is_saved or own not in self.reassigned}
        return [own for own in self.captures.tensors if own in self.read or own in kept]


def probe_kernel(
    function: Function, roots: Sequence[object], inputs: Mapping[str, Tensor]
) -> Usage:
    """Run the kernel on its device. If it raises, the cases will show that."""

    def run(usage: Usage) -> None:
        copies = {name: copy_with_layout(x) for name, x in inputs.items()}
        with suppress(Exception), torch.enable_grad():
            _observe(function, copies, {own: own.tensor for own in usage.captures.tensors}, usage)

    return _probe(roots, run)


def probe_reference(
    function: Function, roots: Sequence[object], inputs: Mapping[str, Given]
) -> Usage:
    """Run the reference as the cases will: on the CPU, with its writes kept in shadow storage."""

    def run(usage: Usage) -> None:
        tensors, cpu = usage.captures.tensors, torch.device("cpu")
        small = [own for own in tensors if own.tensor.numel() <= MAX_ELEMENTS]
        slots = {f"held {i}": own for i, own in enumerate(small) if can_be_operand(own.tensor)}
        given = {
            name: replace(given_of(name, own.tensor.detach().cpu(), cpu), is_captured=True)
            for name, own in slots.items()
        }

        def observe(**arguments: Tensor) -> list[Any]:
            values = {own: own.tensor for own in tensors}
            values |= {
                own: imitate(arguments[name].detach(), own.tensor) for name, own in slots.items()
            }
            # The first tensor is for a reference that only reassigns its buffers.
            return [torch.zeros(()), *_observe(function, arguments, values, usage)]

        try:
            compared = TorchReference(observe, {**inputs, **given})
        except UsageError as error:
            usage.error = error
        else:
            usage.written |= {own for name, own in slots.items() if compared.tensors[name].updated}

    usage = _probe(roots, run)
    if usage.error:
        raise usage.error
    return usage


def _probe(roots: Sequence[object], run: Callable[[Usage], None]) -> Usage:
    captures = Captures(roots)

    def run_once() -> Usage:
        usage = Usage(captures)
        with (
            torch.inference_mode(False),
            force_eager(),
            captures.preserve(),
            _watch_modules(usage),
        ):
            run(usage)
        return usage

    first = run_once()
    if not (first.unknown_modules or first.leaves):
        return first
    # What a function makes anew on each call is no state of its own.
    last = run_once()
    persistent = [own for key, own in last.unknown_modules.items() if key in first.unknown_modules]
    if persistent:
        captures.search(persistent)
        first, last = last, run_once()
    last.leaves &= first.leaves
    return last


@contextmanager
def _watch_modules(usage: Usage) -> Iterator[None]:
    known = dict(usage.captures.modules)

    def note(module: nn.Module, _: object) -> None:
        if id(module) not in known:
            usage.unknown_modules[id(module)] = module
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                captures = Captures([module])
                stack.enter_context(captures.preserve())
            known.update(captures.modules)

    with ExitStack() as stack, register_module_forward_pre_hook(note), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")
        yield


class _ReadWatch(TorchFunctionMode):
    def __init__(self, values: Mapping[CapturedTensor, Tensor], read: set[CapturedTensor]) -> None:
        super().__init__()
        self._by_id, self._read = {id(x): own for own, x in values.items()}, read

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        returned = func(*args, **kwargs or {})
        if isinstance(returned, Tensor) or getattr(func, "__name__", "") not in _METADATA:
            given = map(id, tree_leaves((args, kwargs)))
            self._read.update(self._by_id[key] for key in given if key in self._by_id)
        return returned


def _observe(
    function: Function,
    arguments: Mapping[str, Tensor],
    values: Mapping[CapturedTensor, Tensor],
    usage: Usage,
) -> list[Any]:
    """Call the function with `values` in the places of its tensors, and fill in `usage`."""
    with torch._C._DisableTorchDispatch():
        saved = {own: SavedTensor(x) for own, x in values.items() if is_plain(x)}
    shapes = {own: x.shape for own, x in values.items() if own in saved}
    empty = usage.captures.empty_buffers
    try:
        for own, x in values.items():
            own.install(x)
        with _ReadWatch(values, usage.read) if values else nullcontext():
            outputs = function(**arguments)
        usage.resized |= {name for name, place in empty.items() if place.get() is not None}
        for own, before in saved.items():
            now = own.find_successor(values[own])
            with torch._C._DisableTorchDispatch():
                if before.has_other_values():
                    usage.written.add(own)
            if now is not values[own] or before.has_moved():
                usage.written.add(own)
                usage.reassigned.add(own)
            if getattr(now, "shape", None) != shapes[own]:
                usage.written.discard(own)
                usage.resized |= {own.name} if own.is_saved else set()
    finally:
        for own in values:
            own.install(own.tensor)
    leaves = find_leaves(outputs, values.values()) | {y for y in outputs if isinstance(y, Tensor)}
    usage.read |= {own for own, x in values.items() if x in leaves}
    usage.leaves = {x for x in leaves if x.requires_grad and x.is_leaf}
    usage.leaves -= {*values.values(), *arguments.values()}
    return outputs
