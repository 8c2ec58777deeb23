"""Blocks for CUDA graphs: one layer each."""

from opcheck.blocks.shipped import parts
from opcheck.blocks.shipped.parts import IMAGES, ROWS, Blocks, Function

BLOCKS = Blocks("graphs")

_ON_ROWS: dict[str, Function] = {
    "add_scalar": lambda b, x: x + 1.5,
    "linear": lambda b, x: parts.linear(b, "linear", x, 5),
    "tanh": lambda b, x: b.tanh(x),
    "layer_norm": lambda b, x: parts.layer_norm(b, "norm", x),
    "leaky_relu": lambda b, x: b.leaky_relu(x, 0.25),
    "elu": lambda b, x: b.elu(x),
    "selu": lambda b, x: b.selu(x),
    "swish": lambda b, x: b.silu(x),
}
_ON_IMAGES: dict[str, Function] = {
    "conv": lambda b, x: parts.conv(b, "conv", x, 5, stride=2),
    "conv_transpose": lambda b, x: parts.conv_transpose(b, "conv", x, 5),
    "dropout": lambda b, x: b.dropout(x, 0.5, b.training),
    "flatten": lambda b, x: b.flatten(x, 1),
    "max_pool": lambda b, x: b.max_pool2d(x, 2),
    "avg_pool": lambda b, x: b.avg_pool2d(x, 2),
    "global_pool": lambda b, x: b.adaptive_avg_pool2d(x, 1),
    "reflection_pad": lambda b, x: b.pad(x, (2, 1, 1, 0), "reflect"),
    "batch_norm": lambda b, x: parts.batch_norm(b, "norm", x),
    "instance_norm": lambda b, x: b.instance_norm(
        x, *parts.declare_statistics(b, "norm", x), b.training
    ),
    "prelu": lambda b, x: b.prelu(x, b.parameter("slopes", x.shape[1:2])),
}

BLOCKS.add("add", "one layer", x=ROWS, y=ROWS)(lambda b, x, y: x + y)
for _shape, _layers in ((ROWS, _ON_ROWS), (IMAGES[2], _ON_IMAGES)):
    for _name, _layer in _layers.items():
        BLOCKS.add(_name, "one layer", x=_shape)(_layer)
BLOCKS.add("lstm", "one layer", x=("steps", *ROWS))(lambda b, x: parts.lstm(b, x, 4))
