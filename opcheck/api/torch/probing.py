"""Trial runs that show which tensors a function reads and writes."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from opcheck.api.torch.arguments import CallTemplate, FlatFunction
from opcheck.api.torch.captures import CapturedTensor, Captures, installed
from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.snapshots import SavedTensor
from opcheck.api.torch.tensors import (
    can_be_operand,
    copy_with_layout,
    find_device,
    find_grad_leaves,
    imitate,
    is_plain,
    list_tensors,
    make_given,
)
from opcheck.backends.torch.dynamo import force_eager
from opcheck.cases.given import Given
from opcheck.core.arrays import LARGE_ELEMENTS
from opcheck.core.errors import UsageError

_METADATA = ("__get__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point")


@dataclass
class Probe:
    """What a trial run showed, beside what it noted on each of the captured tensors.

    resized: the names of the persistent buffers that it gave a new shape, or a first one.
    hidden_leaves: tensors with requires_grad that its outputs depend on, and that were not found.
    unknown_modules: those that it called, and that were not found.
    launches_triton: it ran a kernel of Triton's.
    """

    captures: Captures
    resized: set[str] = field(default_factory=set)
    hidden_leaves: set[Tensor] = field(default_factory=set)
    unknown_modules: dict[int, nn.Module] = field(default_factory=dict)
    error: UsageError | None = None
    launches_triton: bool = False


def probe_kernel(kernel: Callable[..., Any], template: CallTemplate) -> Probe:
    """Run the kernel on its device. If it raises, the cases will show that."""

    def run(probe: Probe) -> None:
        copies = {name: copy_with_layout(x) for name, x in template.tensors.items()}
        values = {captured: captured.tensor for captured in probe.captures.tensors}
        snapshots = {c: SavedTensor(x) for c, x in values.items() if is_plain(x)}
        try:
            with _watch_triton(probe), suppress(Exception), torch.enable_grad():
                _observe(template.wrap(kernel), copies, values, snapshots, probe)
        finally:
            for snapshot in snapshots.values():
                snapshot.restore()

    return _run_probe(kernel, template, run)


def probe_reference(
    reference: Callable[..., Any], template: CallTemplate, inputs: Mapping[str, Given]
) -> Probe:
    """Run the reference as the cases will, with its writes kept in shadow storage."""
    device = find_device(template.tensors.values())

    def run(probe: Probe) -> None:
        # A closure may reach far more than it uses, so its large tensors join once they are read.
        is_module = isinstance(reference, nn.Module)
        tensors = [c for c in probe.captures.tensors if can_be_operand(c.tensor)]
        later = [c for c in tensors if _is_large(c.tensor) and not (is_module and c.in_module)]
        run_with([c for c in tensors if c not in later], probe)
        if any(captured.is_read for captured in later):
            run_with([c for c in tensors if c not in later or c.is_read], probe)

    def run_with(tensors: Sequence[CapturedTensor], probe: Probe) -> None:
        slots, given = {f"held {i}": c for i, c in enumerate(tensors)}, dict(inputs)
        operands = set(tensors)
        for name, captured in slots.items():
            x = captured.tensor.detach()
            given[name] = replace(make_given(name, x, x.device), is_captured=True)

        def observe(**arguments: Tensor) -> list[Any]:
            values = {c: c.tensor for c in probe.captures.tensors}
            values |= {c: imitate(arguments[n].detach(), c.tensor) for n, c in slots.items()}
            with torch._C._DisableTorchDispatch():
                # Writes to an operand show in its shadow, and its own memory may hold no values.
                snapshots = {
                    c: SavedTensor(x, keeps_values=c not in operands and not _is_large(x))
                    for c, x in values.items()
                    if is_plain(x)
                }
            outputs = _observe(template.wrap(reference), arguments, values, snapshots, probe)
            return [torch.zeros(()), *outputs]  # one that only reassigns buffers has no output

        probe.error = None
        try:
            found = TorchReference(observe, given, device, is_probe=True).tensors
        except UsageError as error:  # the next run, with more modules found, may succeed
            probe.error = error
        else:
            for name, captured in slots.items():
                captured.is_written |= found[name].updated

    probe = _run_probe(reference, template, run)
    if probe.error:
        raise probe.error
    return probe


def _is_large(x: Tensor) -> bool:
    return x.numel() > LARGE_ELEMENTS


def _run_probe(function: object, template: CallTemplate, run: Callable[[Probe], None]) -> Probe:
    """Make a trial run, and more of them if it reaches something that the search had missed."""
    captures = Captures([function, *template.non_tensors])
    input_names = {id(x): name for name, x in template.tensors.items()}

    def run_once() -> Probe:
        for captured in captures.tensors:
            captured.is_read = captured.is_written = captured.is_reassigned = False
            if captured.in_module or captured.tensor.requires_grad:
                captured.passed_as = input_names.get(id(captured.tensor))
        probe = Probe(captures)
        with torch.inference_mode(False), force_eager(), captures.preserve(), _watch_modules(probe):
            run(probe)
        return probe

    first = run_once()
    if not (first.unknown_modules or first.hidden_leaves):
        return first
    # What a function makes anew on each call is no state of its own.
    last = run_once()
    if persistent := [m for key, m in last.unknown_modules.items() if key in first.unknown_modules]:
        captures.search(persistent)
        first, last = last, run_once()
    last.hidden_leaves &= first.hidden_leaves
    return last


@contextmanager
def _watch_modules(probe: Probe) -> Iterator[None]:
    """Note each unknown module that is called, and restore it on exit."""
    known = dict(probe.captures.modules)

    def note(module: nn.Module, _: object) -> None:
        if id(module) not in known:
            probe.unknown_modules[id(module)] = module
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                captures = Captures([module])
                stack.enter_context(captures.preserve(copied=captures.tensors))
            known.update(captures.modules)

    with ExitStack() as stack, register_module_forward_pre_hook(note), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")
        yield


@contextmanager
def _watch_triton(probe: Probe) -> Iterator[None]:
    name = "triton.runtime.jit"
    if (jit := sys.modules.get(name)) is None:
        yield
        probe.launches_triton = name in sys.modules  # the call has imported it
        return
    run = jit.JITFunction.run

    def note(*args: Any, **kwargs: Any) -> Any:
        probe.launches_triton = True
        return run(*args, **kwargs)

    with patch.object(jit.JITFunction, "run", note):
        yield


class _ReadWatch(TorchFunctionMode):
    """Marks a captured tensor as read when a function gets the value that stands in its place."""

    def __init__(self, values: Mapping[CapturedTensor, Tensor]) -> None:
        super().__init__()
        self._by_id = {id(x): captured for captured, x in values.items()}

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        returned = func(*args, **kwargs or {})
        if isinstance(returned, Tensor) or getattr(func, "__name__", "") not in _METADATA:
            for key in self._by_id.keys() & map(id, list_tensors((args, kwargs))):
                self._by_id[key].is_read = True
        return returned


def _observe(
    function: FlatFunction,
    arguments: Mapping[str, Tensor],
    values: Mapping[CapturedTensor, Tensor],
    snapshots: Mapping[CapturedTensor, SavedTensor],
    probe: Probe,
) -> list[Any]:
    """Call the function with `values` in place of its tensors, and note what it does to them."""
    shapes = {captured: values[captured].shape for captured in snapshots}
    empty = probe.captures.empty_buffers
    with installed(values):
        with _ReadWatch(values) if values else nullcontext():
            outputs = function(**arguments)
        probe.resized |= {name for name, place in empty.items() if place.get() is not None}
        for captured, before in snapshots.items():
            now = captured.find_successor(values[captured])
            with torch._C._DisableTorchDispatch():
                captured.is_written |= before.has_other_values()
            if now is not values[captured] or before.has_moved():
                captured.is_written = captured.is_reassigned = True
            if getattr(now, "shape", None) != shapes[captured]:
                captured.is_written = False
                probe.resized |= {captured.name} if captured.is_saved else set()
    reached = find_grad_leaves(outputs, values.values())
    reached |= {y for y in outputs if isinstance(y, Tensor)}
    for captured, x in values.items():
        captured.is_read |= x in reached
    probe.hidden_leaves = {x for x in reached if x.requires_grad and x.is_leaf}
    probe.hidden_leaves -= {*values.values(), *arguments.values()}
    return outputs
