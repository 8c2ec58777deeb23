"""Blocks for the layout pass."""

from opcheck.blocks.shipped.parts import IMAGES, B, Blocks, T, batch_norm, conv, conv_transpose

BLOCKS = Blocks("layout")


def _add_blocks_of_rank(rank: int) -> None:
    shape, words = IMAGES[rank], f"in {rank}-D"

    @BLOCKS.add(f"conv{rank}d", f"a convolution {words}, itself the output", x=shape)
    def alone(b: B, x: T) -> T:
        return conv(b, "conv", x, 5)

    @BLOCKS.add(f"norm{rank}d", f"convolution and batch norm {words}", x=shape)
    def normalised(b: B, x: T) -> T:
        return batch_norm(b, "norm", conv(b, "conv", x, x.shape[1], bias=False))

    @BLOCKS.add(f"pool{rank}d", f"pooling before and after a convolution {words}", x=shape)
    def pooled(b: B, x: T) -> T:
        y = conv(b, "conv", getattr(b, f"max_pool{rank}d")(x, 2, 1), 5)
        return getattr(b, f"avg_pool{rank}d")(y, (1, 1, 2)[-rank:])

    @BLOCKS.add(f"transposed{rank}d", f"a transposed convolution {words}", x=shape)
    def transposed(b: B, x: T) -> T:
        return b.tanh(conv_transpose(b, "conv", x, 5))


for _rank in IMAGES:
    _add_blocks_of_rank(_rank)


@BLOCKS.add(x=IMAGES[2])
def chain(b: B, x: T) -> T:
    """convolution, batch norm, ReLU, pooling and convolution"""
    y = b.relu(batch_norm(b, "norm", conv(b, "first", x, x.shape[1], bias=False)))
    return conv(b, "second", b.max_pool2d(y, 2), 5)


@BLOCKS.add(x=IMAGES[2])
def residual(b: B, x: T) -> T:
    """residual adds, a gain that broadcasts, and prelu"""
    channels = x.shape[1]
    y = b.prelu(conv(b, "first", x, channels), b.parameter("slopes", (channels,))) + x
    return conv(b, "second", y, channels) * b.parameter("gain", (channels, 1, 1)) + y


@BLOCKS.add(x=("batch", "height", "width", "channels"))
def transposes(b: B, x: T) -> T:
    """explicit transposes that cancel the pass's own, and one that does not"""
    y = b.tanh(conv(b, "conv", b.permute(x, (0, 3, 1, 2)), 5))
    return b.permute(y, (0, 2, 3, 1)), b.sin(b.permute(y, (1, 2, 3, 0)))


@BLOCKS.add(x=IMAGES[2])
def middle(b: B, x: T) -> T:
    """an op with no layout rule between two convolutions, and the first as an output too"""
    y = conv(b, "first", x, 5)
    return conv(b, "second", b.softmax(y, 1), 3), y
