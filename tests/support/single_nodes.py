"""Each of PyTorch's ops that can be a node, as a block of its own, for `opcheck run --block`."""

import opcheck
from opcheck.backends.torch.kernels import KERNELS
from opcheck.cases.data import make_inputs
from opcheck.core.case import substitute
from opcheck.reference.ops import OPS

BARRED = "sgd adam adamw clip_grad_norm aggregate sparse_add sparse_retain kv_cache_write".split()  # noqa: SIM905


def alone(name):
    """On the data of its usual case."""
    case = OPS[name].space.make_case(name, "float32", {})
    names = {key: f"t{n}" for n, key in enumerate(case.operands)}
    inputs = {
        names[key]: opcheck.Input(o.shape, dtype=o.dtype, sparse=o.sparse and o.sparse.storage)
        for key, o in case.operands.items()
        if not o.is_state
    }

    def function(b, *given):
        given = iter(given)
        tensors = {
            key: b.state(names[key], o.shape) if o.is_state else next(given)
            for key, o in case.operands.items()
        }
        if name == "ctc_loss":
            tensors["log_probs"] = b.log_softmax(tensors["log_probs"], -1)
        return getattr(b, name)(**substitute(case.arguments, tensors))

    function.__name__ = f"only_{name}"
    block = opcheck.block(inputs, dtypes="float32")(function)
    buffers = make_inputs(case, 0).items()
    block.parameters.update({names[key]: b.view() for key, b in buffers if not b.entries})
    return block


@opcheck.block({"x": (5, 19)}, dtypes="float32")
def only_dequantize(b, x):
    return b.dequantize(*b.quantize(x))


@opcheck.block({"x": (5, 64)}, dtypes="float32")
def only_dequantize_scaled(b, x):
    return b.dequantize_scaled(*b.quantize_scaled(x))


@opcheck.block({"x": (5, 64), "w": (64, 7)}, dtypes="float32")
def only_scaled_mm(b, x, w):
    (x, scale_x), (w, scale_w) = b.quantize_scaled(x), b.quantize_scaled(w)
    return b.scaled_mm(x, w, scale_x, scale_w)


@opcheck.block({"x": (5, 64), "w": (7, 64)}, dtypes="float32")
def only_int4_mm(b, x, w):
    return b.int4_mm(x, *b.quantize_scaled(w, "int4", (1, 32)))


# Their operands are codes, which only another node can make.
PAIRED = {
    "dequantize": only_dequantize,
    "dequantize_scaled": only_dequantize_scaled,
    "scaled_mm": only_scaled_mm,
    "int4_mm": only_int4_mm,
}
BLOCKS = {name: PAIRED.get(name) or alone(name) for name in KERNELS if name not in BARRED}
globals().update({f"only_{name}": block for name, block in BLOCKS.items()})
