"""PyTorch's tensors, and its backward pass in each mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opcheck.backends.heap import poison_heap
from opcheck.tools.repro.parts.common import Kernel, Tensors, named

DATA: Any
DEVICE: str
OUTPUTS: list[str]


def tensor(name: str, dtype: Any, shape: Any, strides: Any, offset: int = 0, on: str = "") -> Any:
    memory = torch.tensor(DATA[name], dtype=dtype, device=on or DEVICE)
    return memory.as_strided(shape, strides, offset).detach()


def sparse(name: str, dtype: Any, shape: Any, is_csr: bool) -> Any:
    stored = torch.tensor(DATA[name], dtype=dtype, device=DEVICE)
    rows = torch.tensor(DATA[f"rows.{name}"], device=DEVICE)
    if not is_csr:
        return torch.sparse_coo_tensor(rows[None], stored, shape, is_coalesced=True)
    starts = torch.searchsorted(rows, torch.arange(shape[0] + 1, device=DEVICE))
    columns = torch.tensor(DATA[f"columns.{name}"], device=DEVICE)
    return torch.sparse_csr_tensor(starts, columns, stored, shape)


def values(x: Any) -> Any:
    return x.detach().to_dense().double().numpy(force=True).copy()


def memory(x: Any) -> Any:
    return values(x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0))


def wrong_storage(name: str, found: Tensors, layout: Any) -> str | None:
    got = found[name].layout
    return None if got == layout else f"{name}: got {got}, wanted {layout}"


def refilled(old: Any, new: Any) -> Any:
    """The new tensor's data in the old one's memory, and in the very same tensor if it fits."""
    if old is None or old.layout != torch.strided or old.device != new.device:
        return new
    storage, form = old.untyped_storage(), (new.storage_offset(), new.shape, new.stride())
    storage[: new.untyped_storage().nbytes()].copy_(new.untyped_storage())
    if (old.dtype, old.storage_offset(), old.shape, old.stride()) != (new.dtype, *form):
        return new.new_empty(0).set_(storage, *form).requires_grad_(new.requires_grad)
    torch.autograd.graph.increment_version(old)
    old.grad = None
    return old


@contextmanager
def poisoned(byte: int) -> Iterator[None]:
    """Memory that is allocated meanwhile starts out full of this byte."""
    if DEVICE != "cpu":  # PyTorch hands out freed blocks again
        sizes = [2**20] * 32 + [2**28]
        blocks = [torch.full([size], byte, dtype=torch.uint8, device=DEVICE) for size in sizes]
        blocks.clear()
    with poison_heap(byte):
        yield


def seeds(outputs: Tensors, t: Tensors) -> Any:
    """The outputs that have a history, and their upstream gradients."""
    live = [name for name, y in outputs.items() if y.requires_grad and f"upstream.{name}" in t]
    return [outputs[n].to_dense() for n in live], [t[f"upstream.{n}"] for n in live]


def gradients(outputs: Any, upstream: Any, t: Tensors, **options: Any) -> Tensors:
    inputs = {f"grad.{name}": x for name, x in t.items() if x.requires_grad and outputs}
    if not inputs:
        return {}
    found = torch.autograd.grad(outputs, [*inputs.values()], upstream, allow_unused=True, **options)
    return dict(zip(inputs, found, strict=True))


def forward_and_backward(kernel: Kernel, t: Tensors) -> Tensors:
    outputs = named(kernel(t))
    live, upstream = seeds(outputs, t)
    return t | outputs | gradients(live, upstream, t)


def second_of_two_backward_passes(kernel: Kernel, t: Tensors) -> Tensors:
    outputs = named(kernel(t))
    live, upstream = seeds(outputs, t)
    gradients(live, [-3 * g for g in upstream], t, retain_graph=True)
    return t | outputs | gradients(live, upstream, t)


def twice_into_filled_gradients(kernel: Kernel, t: Tensors) -> Tensors:
    outputs = named(kernel(t))
    for name, x in t.items():
        x.grad = t.get(f"companion.{name}")
    for _ in range(2):
        live, upstream = seeds(outputs, t)
        torch.autograd.backward(live, upstream, retain_graph=True)
    return t | outputs | {f"grad.{name}": x.grad for name, x in t.items()}


def three_calls_that_add_up(kernel: Kernel, t: Tensors) -> Tensors:
    for _ in range(3):
        outputs = named(kernel(t))
        live, upstream = seeds(outputs, t)
        torch.autograd.backward(live, [g.clone() for g in upstream])
    return t | outputs | {f"grad.{name}": x.grad for name, x in t.items()}


def second_derivatives(kernel: Kernel, t: Tensors) -> Tensors:
    outputs = named(kernel(t))
    live, upstream = seeds(outputs, t)
    first = gradients(live, [g.requires_grad_() for g in upstream], t, create_graph=True)
    given = {name: first.get(f"grad.{name}") for name in t if f"companion.{name}" in t}
    again = {name: g for name, g in given.items() if g is not None and g.requires_grad}
    torch.autograd.backward([*again.values()], [t[f"companion.{name}"] for name in again])
    return t | outputs | first | {f"grad.grad.{name}": x.grad for name, x in t.items()}
