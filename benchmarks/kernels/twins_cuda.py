"""Like `twins`, as CUDA kernels in float32. They need CuPy."""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.twins import Twins, as_rows, custom, place, remembered

# As in twins_cuda.cu.
NONE, WHOLE_VECTORS, SKIP_ZEROS, INPUT_AS_SCRATCH, ONE_TOO_MANY, NO_BARRIER = range(6)
_BLOCK = 256


@cache
def _module() -> Any:
    import cupy

    return cupy.RawModule(code=Path(__file__).with_suffix(".cu").read_text())


def launch(name: str, threads: int, *arguments: Tensor | int, stream: Any = None) -> None:
    import cupy

    values = tuple(np.int64(a.data_ptr() if isinstance(a, Tensor) else a) for a in arguments)
    if threads:
        with cupy.cuda.Stream.from_external(stream or torch.cuda.current_stream()):
            _module().get_function(name)((-(-threads // _BLOCK),), (_BLOCK,), values)


def dense(x: Tensor) -> Tensor:
    if x.dtype is not torch.float32:
        raise NotImplementedError("float32 only")
    return x.contiguous()


def negated(x: Tensor, y: Tensor | None = None, stream: Any = None) -> Tensor:
    x = dense(x)
    y = torch.empty_like(x) if y is None else y
    launch("scale", x.numel(), x, y, x.numel(), -1, stream=stream)
    return y


def relu(fault: int, faulty: bool) -> Kernel:
    def kernel(x: Tensor) -> Tensor:
        y = torch.empty_like(x := dense(x))
        launch("relu", x.numel(), x, y, x.numel(), fault * faulty)
        return y

    return kernel


def amax(faulty: bool) -> Kernel:
    def row_max(rows: Tensor) -> Tensor:
        y = rows.new_empty(len(rows))
        launch("row_max", len(rows), dense(rows), y, *rows.shape, ONE_TOO_MANY * faulty)
        return y

    return lambda x, dim=None, keepdim=False: as_rows(x, dim, keepdim, row_max)


def summed(
    atomic: bool = False, fault: int = NONE, start: Callable[[Tensor], Tensor] | None = None
) -> Kernel:
    def row_sum(rows: Tensor) -> Tensor:
        y = (start or torch.zeros_like)(rows.new_empty(len(rows)))
        if atomic:
            launch("atomic_row_sum", rows.numel(), dense(rows), y, *rows.shape)
        else:
            launch("tree_row_sum", len(rows) * _BLOCK, dense(rows), y, rows.shape[1], fault)
        return y

    return lambda x, dim=None, keepdim=False: as_rows(x, dim, keepdim, row_sum)


def recycled_block(like: Tensor) -> Tensor:
    """Straight from the caching allocator, as a native kernel gets it."""
    storage = torch.UntypedStorage(like.nbytes, device=like.device)
    return like.new_empty(0).set_(storage, 0, like.shape)


def changes_the_upstream_gradient(faulty: bool) -> Kernel:
    return custom(
        lambda _, x: negated(x), lambda _, g: negated(g := dense(g), g if faulty else None)
    )


def shares_what_it_saves(faulty: bool) -> Kernel:
    workspace = cache(lambda shape: torch.empty(shape, device="cuda"))

    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = torch.empty_like(x := dense(x))
        ctx.saved = workspace(x.shape) if faulty else torch.empty_like(x)
        launch("exponential", x.numel(), x, y, ctx.saved, x.numel())
        return y

    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        gradient = torch.empty_like(upstream := dense(upstream))
        launch("multiply", gradient.numel(), upstream, ctx.saved, gradient, gradient.numel())
        return gradient

    return custom(forward, backward)


@cache
def _captured(shape: torch.Size, purpose: object) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(shape, device="cuda")
    y = negated(x)
    with torch.cuda.graph(graph):
        negated(x, y)
    return graph, x, y


def replayed(x: Tensor, purpose: object, escapes: bool = False, is_new: bool = True) -> Tensor:
    if not x.numel():
        return negated(x)
    graph, static_input, static_output = _captured(x.shape, purpose)
    if is_new:
        static_input.copy_(dense(x))
    graph.replay()
    return static_output.detach() if escapes else static_output.clone()


def graph_output_escapes(faulty: bool) -> Kernel:
    return lambda x: replayed(x, "output", escapes=faulty)


def graph_gradient_escapes(faulty: bool) -> Kernel:
    return custom(lambda _, x: negated(x), lambda _, g: replayed(g, "gradient", escapes=faulty))


def graph_keeps_its_input(faulty: bool) -> Kernel:
    fresh = remembered(lambda x: (place(x), x.stride(), faulty or x._version), lambda x: [True])
    return lambda x: replayed(x, "input", is_new=bool((new := fresh(x)) and new.pop()))


def on_default_stream(in_backward: bool, faulty: bool) -> Kernel:
    def step(is_wrong: bool, ctx: Any, x: Tensor) -> Tensor:
        return negated(x, stream=torch.cuda.default_stream() if is_wrong else None)

    return custom(partial(step, faulty and not in_backward), partial(step, faulty and in_backward))


def on_its_own_stream(faulty: bool) -> Kernel:
    own = cache(torch.cuda.Stream)

    def neg(x: Tensor) -> Tensor:
        y, current = torch.empty_like(x := dense(x)), torch.cuda.current_stream()
        own().wait_stream(torch.cuda.default_stream() if faulty else current)
        negated(x, y, own())
        current.wait_stream(own())
        return y

    return neg


def waits_and_then_strays(faulty: bool) -> Kernel:
    def neg(x: Tensor) -> Tensor:
        x = dense(x)
        torch.cuda.current_stream().synchronize()
        return negated(x, stream=torch.cuda.default_stream() if faulty else None)

    return neg


def shares_work_if_busy(faulty: bool) -> Kernel:
    """It takes the atomic path only while some other stream has work to do."""
    from opcheck.backends.torch.streams import side_stream

    def kernel(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return summed(atomic=faulty and not side_stream(x.device).query())(x, dim, keepdim)

    return kernel


def dropout(seed: Callable[[], int], faulty: bool) -> Kernel:
    def kernel(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
        if not training or p in (0, 1):
            return F.dropout(x, p, training)
        y, drawn = torch.empty_like(x := dense(x)), int(torch.randint(2**62, ()))
        launch("dropout", x.numel(), x, y, x.numel(), int(p * 8), seed() if faulty else drawn)
        return y

    return kernel


def _memory(op: str, make: Any, ordeal: str, words: str, gradients: bool = False) -> Twins:
    return Twins(op, make, "memory", ordeal, words, gradients)


def _repeats(op: str, make: Any, ordeal: str, words: str) -> Twins:
    return Twins(op, make, "determinism", ordeal, words)


_LATE = "behind a slow producer"
ON_CUDA = {
    "read past the input": _memory("amax", amax, "guards", "outside its inputs"),
    "write past the output": _memory("relu", partial(relu, WHOLE_VECTORS), "guards", "after its"),
    "output left unwritten": _memory("relu", partial(relu, SKIP_ZEROS), "guards", "never wrote"),
    "recycled block not cleared": _memory(
        "sum", lambda faulty: summed(start=recycled_block if faulty else None), "guards", "never w"
    ),
    "input as scratch": _memory("relu", partial(relu, INPUT_AS_SCRATCH), "guards", "changed it"),
    "upstream changed": _memory("neg", changes_the_upstream_gradient, "guards", "upstream.0", True),
    "shared saved tensor": _memory("exp", shares_what_it_saves, "held", "comes between", True),
    "graph's output escapes": _memory("neg", graph_output_escapes, "held", "a later call changed"),
    "graph's gradient escapes": _memory("neg", graph_gradient_escapes, "held", "grad.input", True),
    "graph's gradient overwritten": Twins(
        "neg", graph_gradient_escapes, "modes", "", "gradients=repeat", True
    ),
    "stale graph": _memory("neg", graph_keeps_its_input, "after_data", "other data"),
    "forward on the default stream": _memory(
        "neg", partial(on_default_stream, False), "side_stream", "output: got", True
    ),
    "backward on the default stream": _memory(
        "neg", partial(on_default_stream, True), "side_stream", "grad.input: got", True
    ),
    "own stream does not wait": _memory("neg", on_its_own_stream, "side_stream", _LATE),
    "result left on another stream": _memory("neg", waits_and_then_strays, "side_stream", "stream"),
    "atomic sum": _repeats("sum", lambda faulty: summed(atomic=faulty), "repeats", "run to run"),
    "missing barrier": _repeats(
        "sum", lambda faulty: summed(fault=NO_BARRIER * faulty), "repeats", "run to run"
    ),
    "order depends on load": _repeats("sum", shares_work_if_busy, "busy", "device busy"),
    "seed ignored": _repeats(
        "dropout", partial(dropout, lambda: int.from_bytes(os.urandom(4))), "seeded", "same seed"
    ),
    "one mask for ever": _repeats(
        "dropout", partial(dropout, torch.initial_seed), "seeded", "no new seed"
    ),
}
