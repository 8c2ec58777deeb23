"""Blocks for mixed precision, and for the ways in which blocks are used."""

from opcheck.blocks.definition import Input
from opcheck.blocks.shipped.parts import ROWS, B, Blocks, T, batch_norm, layer_norm, linear
from opcheck.core.dtypes import HALF_DTYPES

_MIXED, _USAGE = Blocks("mixed"), Blocks("usage")


@_MIXED.add(dtypes=HALF_DTYPES, x=ROWS, y=Input(ROWS, dtype="float32"))
def promotion(b: B, x: T, y: T) -> T:
    """cat and binary ops on 16-bit and float32 tensors give float32"""
    return b.cat([x, y], 1), x + y, y * b.tanh(x), b.maximum(x, y)


@_MIXED.add(x=ROWS)
def classes(b: B, x: T) -> T:
    """products beside sensitive ops, and a residual of either type"""
    y = linear(b, "first", x, x.shape[-1]) + x
    return b.log_softmax(linear(b, "second", b.cat([layer_norm(b, "norm", y), x], 1), 5), -1)


@_USAGE.add(x=ROWS)
def shared(b: B, x: T) -> T:
    """one weight in two layers, whose gradients add up"""
    return linear(b, "both", b.tanh(linear(b, "both", x, x.shape[-1])), x.shape[-1])


@_USAGE.add(x=("batch", 3, "width"), y=("batch", 3, "width"))
def twice(b: B, x: T, y: T) -> T:
    """a layer with state, called twice before one backward pass"""
    first, second = (batch_norm(b, "norm", linear(b, "layer", each, 4)) for each in (x, y))
    return first * second


@_USAGE.add(x=("batch", 2, "width"), idle=ROWS)
def outputs(b: B, x: T, idle: T) -> T:
    """an integer output, a constant one, a result that is dropped, and an unused input"""
    b.exp(x)
    values, places = b.max_pool1d(x, 2, return_indices=True)
    first, _ = b.split(values * 2 + 1, 1, 1)
    return places, first, b.zeros_like(x)


@_USAGE.add(x=ROWS, y=ROWS)
def aliases(b: B, x: T, y: T) -> T:
    """an input as an output, and a sum twice, whose gradients may alias each other"""
    total = x + y
    return x, total, total


@_USAGE.add(x=Input(ROWS, sparse="csr"), words=Input(("batch",), dtype="int64", between=(0, 10)))
def sparse(b: B, x: T, words: T) -> T:
    """a CSR input, and an embedding with a row-sparse gradient"""
    y = b.sparse_linear(x, b.parameter("weight", (4, x.shape[1])))
    return b.tanh(y + b.embedding(words, b.parameter("table", (11, 4)), sparse=True))


BLOCKS = [*_MIXED, *_USAGE]
