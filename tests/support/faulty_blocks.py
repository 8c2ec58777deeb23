"""Planted faults in the running of blocks. Each spoils its process for good."""

from dataclasses import replace

from opcheck.backends.blocks import Capture
from opcheck.core.graph import Graph

STEPS = "ordeal=steps,+OPCHECK_CUDA_GRAPHS=1"
# By fault: the case that must show it, and words of the failure.
IN_CAPTURES = {
    "stale_input": (f"replay:block_graphs_tanh:float32:{STEPS}", "step 2 of 10 differs"),
    "frozen_mask": (f"replay:block_model_mlp:float32:{STEPS}", "goes wrong: dropout_1"),
    "lost_state": (f"replay:block_graphs_batch_norm:float32:{STEPS}", "norm_mean"),
    "no_lease": ("replay:block_graphs_tanh:float32:ordeal=twice,+OPCHECK_CUDA_GRAPHS=1", "grad.x"),
    "stale_graph": (
        "replay:block_graphs_add_scalar:float32:ordeal=changes,+OPCHECK_CUDA_GRAPHS=1",
        "after the block was edited",
    ),
    "stale_mode": (
        "replay:block_graphs_batch_norm:float32:ordeal=changes,+OPCHECK_CUDA_GRAPHS=1",
        "graph change between steps",
    ),
    "always_captures": (f"replay:block_graphs_tanh:float32:{STEPS}", "10 captures where 1"),
    "never_captures": (f"replay:block_graphs_tanh:float32:{STEPS}", "no replays counted"),
}
IN_CUPY = {
    "escaping_outputs": (
        "replay:block_graphs_tanh:float32:ordeal=held_steps,+OPCHECK_CUDA_GRAPHS=1",
        "read after the later steps",
    ),
    "escaping_gradients": (
        "replay:block_graphs_linear:float32:ordeal=micro_batches,+OPCHECK_CUDA_GRAPHS=1",
        "grad.linear_weight",
    ),
    "confused_slices": ("toggles:block_fusion_slices:float32:+OPCHECK_FUSION=1", "are wrong"),
    "overwriting": (
        "toggles:block_fusion_order:float32:gradients=accumulate,+OPCHECK_FUSION=1",
        "grad.x",
    ),
}
IN_PASSES = {
    "wrong_axis": (
        "toggles:block_layout_chain:float32:batch=8,channels=8,height=8,width=8,+OPCHECK_LAYOUT=1",
        "goes wrong: batch_norm_1",
    ),
}


def wrapped(owner, name):
    """The decorated function takes the real one first."""
    real = getattr(owner, name)
    return lambda faulty: setattr(owner, name, lambda *a, **k: faulty(real, *a, **k))


def stale_input(runner):
    @wrapped(runner, "capture")
    def _(real, *arguments):
        capture = real(*arguments)
        capture.copied = []
        return capture


def lost_state(runner):
    @wrapped(runner, "capture")
    def _(real, *arguments):
        capture = real(*arguments)
        capture.states = []
        return capture


def frozen_mask(runner):
    """As if the generator's position were a constant of the graph."""

    @wrapped(runner, "run_group")
    def _(real, *arguments):
        if runner.__name__ == "TorchBlocks":
            from torch.random import fork_rng as fork_state
        else:
            from opcheck.backends.cupy.generator import fork_state
        with fork_state():
            return real(*arguments)


def no_lease(runner):
    Capture.is_free, Capture.redeem = True, lambda *_: None


def stale_graph(runner):
    """Its cache looks at the inputs alone."""
    Graph.__hash__ = lambda graph: hash(graph.inputs)
    Graph.__eq__ = lambda graph, other: graph.inputs == other.inputs


def stale_mode(runner):
    """It takes any capture that has the same inputs."""
    first = {}

    @wrapped(runner, "_find_or_make_capture")
    def _(real, self, graph, inputs):
        return real(self, first.setdefault(graph.inputs, graph), inputs)


def always_captures(runner):
    Capture.is_free = False


def never_captures(runner):
    runner.optimise = lambda self, graph: graph


def wrong_axis(runner):
    """Batch norm gets channels-last data, and still takes axis 1 for the channels."""

    @wrapped(runner, "optimise")
    def _(real, *arguments):
        graph = real(*arguments)
        nodes = [replace(n, layout=None) if n.op.name == "batch_norm" else n for n in graph.nodes]
        return replace(graph, steps=tuple(nodes))


def escaping_outputs(runner):
    from opcheck.backends.cupy import blocks

    @wrapped(blocks.CupyCapture, "__call__")
    def _(real, *arguments):
        blocks._clone = lambda x: x.alias()
        return real(*arguments)


escaping_gradients = escaping_outputs


def confused_slices(runner):
    """Slices of one tensor share their start."""
    from opcheck.backends.cupy.fusion.writer import Writer

    @wrapped(Writer, "_name_start_and_step")
    def _(real, writer, step, axis):
        return real(writer, step._replace(result=step.source), axis)


def overwriting(runner):
    """The backward kernel drops what the gradient held."""
    from opcheck.backends.cupy.fusion import kernels

    @wrapped(kernels, "record_joint_vjp")
    def _(real, outputs, inputs, vjp, accumulates):
        return real(outputs, inputs, lambda *g, onto: vjp(*g, onto=[None] * len(onto)), True)


def planted(fault, backend):
    globals()[fault](type(backend().block_runner))
    return type("Faulty", (backend,), {"name": "faulty"})


def backend_text(fault, module, name):
    return (
        f"from {module} import {name}\nfrom tests.support.faulty_blocks import planted\n"
        f"Faulty = planted({fault!r}, {name})\n"
    )
