"""What fusion and CUDA graphs gain, on a GPU: python -m benchmarks.blocks"""

import os
from statistics import median
from time import perf_counter
from unittest.mock import patch

import torch
import torch.nn.functional as F

import opcheck
from opcheck.backends.cupy.autograd import backpropagate, make_leaf
from opcheck.backends.cupy.backend import Cupy
from opcheck.backends.cupy.staging import staging
from opcheck.backends.cupy.tensor import Tensor
from opcheck.backends.torch.devices import measure_seconds
from opcheck.backends.torch.shipped import TorchCuda
from opcheck.core.call import Call
from opcheck.core.case import GRAPH
from opcheck.core.precision import Precision
from opcheck.reference.frontends.blocks import trace_block

CHAIN_BYTES, LAYERS, WIDTH, STEPS = 2**29, 10, 64, 200
GPU = torch.device("cuda")


def chain(ops, x):
    return ops.relu(ops.sigmoid(ops.square(ops.tanh(x * 1.5 + 0.25))) * 2 - 1.25)


def layers(ops, x, weights):
    for weight, bias in weights:
        x = x + ops.tanh(ops.linear(x, weight, bias))
    return x


@opcheck.block({"x": (8, WIDTH)})
def small(b, x):
    shapes = {"weight": (WIDTH, WIDTH), "bias": (WIDTH,)}
    weights = [[b.parameter(f"{k}{n}", s) for k, s in shapes.items()] for n in range(LAYERS)]
    return layers(b, x, weights)


def for_cupy(x):
    dtype = str(x.dtype).removeprefix("torch.")
    view = Tensor(x.data_ptr(), x, dtype, tuple(x.shape), x.stride())
    return make_leaf(view) if x.requires_grad else view


def runner(backend, graph, tensors, **setting):
    """The block on these tensors, as the checks run it."""
    with patch.dict(os.environ, setting):
        function = type(backend)().block_runner.begin_call(Call(None, "", {}), Precision())
    arguments = {value.name: x for value, x in zip(graph.inputs, tensors, strict=True)}
    return lambda: function({GRAPH: graph, **arguments})[0]


def require_close(got, wanted):
    got = torch.from_numpy(staging.read(got)) if isinstance(got, Tensor) else got.detach().cpu()
    torch.testing.assert_close(got, wanted.detach().cpu(), rtol=0.01, atol=0.01)


def fusion(dtype):
    x = torch.randn(CHAIN_BYTES // dtype.itemsize, dtype=dtype, device=GPU)
    block = opcheck.block({"x": tuple(x.shape)})(chain)
    graph = trace_block(block, str(dtype).removeprefix("torch."), "inference", {})
    assert len(graph.nodes) == 8
    compiled, target = torch.compile(lambda x: chain(torch, x), fullgraph=True), torch.empty_like(x)
    runs = {
        "copy": lambda: target.copy_(x),
        "cupy, fused": runner(Cupy(), graph, [for_cupy(x)], OPCHECK_FUSION="1"),
        "torch.compile": lambda: compiled(x),
        "cupy, eager": runner(Cupy(), graph, [for_cupy(x)]),
        "torch, eager": lambda: chain(torch, x),
    }
    for run in list(runs.values())[1:]:
        require_close(run()[-4096:], chain(torch, x[-4096:]))
    seconds = {name: measure_seconds(GPU, run) for name, run in runs.items()}
    print(f"8 pointwise ops on {CHAIN_BYTES >> 20} MiB of {dtype}")
    for name, time in seconds.items():
        rate, share = 2 * CHAIN_BYTES / time / 1e9, seconds["copy"] / time
        print(f"  {name:14} {time * 1e3:6.3f} ms {rate:6.0f} GB/s {share:5.0%} of the copy's")


def wall_seconds(step):
    """Of one step among many, until the device has finished."""

    def many():
        torch.cuda.synchronize()
        began = perf_counter()
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
        return (perf_counter() - began) / STEPS

    return median([many() for _ in range(8)][1:])


def replay(training):
    graph = trace_block(small, "float32", "inference", {})
    assert len(graph.nodes) == 30
    tensors = [torch.randn(value.shape, device=GPU) / 8 for value in graph.inputs]
    tensors = [x.requires_grad_(training) for x in tensors]
    ours, upstream = list(map(for_cupy, tensors)), torch.randn_like(tensors[0])
    weights = list(zip(tensors[1::2], tensors[2::2], strict=True))

    def step_of(run):
        if not training:
            return run
        if isinstance(run(), Tensor):
            return lambda: backpropagate([(run(), for_cupy(upstream))], ours)[1]
        return lambda: torch.autograd.grad(run(), tensors, upstream)[1]

    by_hand = step_of(lambda: layers(F, tensors[0], weights))
    print(f"30 small nodes, {'forward and backward' if training else 'forward'}")
    for backend, given in ((Cupy(), ours), (TorchCuda(), tensors)):
        eager, replayed = (
            step_of(runner(backend, graph, given, OPCHECK_CUDA_GRAPHS=value)) for value in "01"
        )
        require_close(replayed(), by_hand())
        peers = {"eager": eager} | ({"plain PyTorch": by_hand} if given is tensors else {})
        time, others = wall_seconds(replayed), {k: wall_seconds(run) for k, run in peers.items()}
        texts = [f"{name} {t * 1e6:.0f} us ({t / time:.1f} times)" for name, t in others.items()]
        print(f"  {backend.name:10} replay {time * 1e6:.0f} us, {', '.join(texts)}")


if __name__ == "__main__":
    if reason := Cupy().missing() or TorchCuda().missing():
        raise SystemExit(f"this benchmark needs a GPU: {reason}")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for training in (False, True):
        replay(training)
    for dtype in (torch.float32, torch.float16):
        fusion(dtype)
