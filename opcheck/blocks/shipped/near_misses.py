"""Blocks that look like a pattern which compilers rewrite, but for an axis, scale, slice or order.

Their axes are equally long, so that a wrong rewrite raises no error.
"""

from opcheck.blocks.shipped.parts import B, Blocks, T, batch_norm, conv, declare_affine, linear
from opcheck.cases.space import Size

BLOCKS = Blocks("near")
_SQUARES = ("batch", 4, 4)


@BLOCKS.add(x=("batch", 8))
def activations(b: B, x: T) -> T:
    """SiLU and GELU with another slice, operand or constant"""
    left, right = x[:, :4], x[:, 4:]
    return (
        left * b.sigmoid(right),
        x * b.sigmoid(x * 1.702),
        0.5 * x * (1 + b.erf(x * 0.75)),
        0.5 * left * (1 + b.erf(right * 0.5**0.5)),
    )


@BLOCKS.add(q=_SQUARES, k=_SQUARES, v=_SQUARES)
def attention(b: B, q: T, k: T, v: T) -> T:
    """attention with another axis, scale, transposition or order"""
    keys = b.permute(k, (0, 2, 1))
    return (
        b.matmul(b.softmax(b.matmul(q, keys) * 0.5, -2), v),
        b.matmul(b.softmax(b.matmul(q, keys) / 3, -1), v),
        b.matmul(b.softmax(b.matmul(q, k) * 0.5, -1), v),
        b.matmul(v, b.softmax(b.matmul(q, keys) * 0.5, -1)),
    )


@BLOCKS.add(x=_SQUARES)
def norms(b: B, x: T) -> T:
    """softmax and layer norm written out, with two axes or the epsilon in another place"""
    powers, centred = b.exp(x), x - b.mean(x, -1, True)
    weight, bias = declare_affine(b, "norm", 4)
    return (
        powers / b.sum(powers, -2, True),
        b.log(b.softmax(x, -2)),
        centred * b.rsqrt(b.mean(b.square(centred), -2, True) + 0.25) * weight + bias,
        (centred / (b.sqrt(b.mean(b.square(centred), -1, True)) + 0.25) + bias) * weight,
    )


def _add_axes(rank: int, axes: tuple[int, ...]) -> None:
    """At each rank, other numbers mean the first and the last axis."""
    summary = f"softmax, norms, attention and a bias along the axes {axes} of {rank}"
    shape, sizes = ("side",) * rank, {"side": Size(3, least=2, most=5)}

    @BLOCKS.add(f"rank{rank}", summary, sizes=sizes, x=shape, y=shape)
    def along_axes(b: B, x: T, y: T) -> T:
        side, outputs = x.shape[0], []
        weight, bias = declare_affine(b, "norm", side)
        keys = b.permute(y, (*range(rank - 2), rank - 1, rank - 2))
        for axis in axes:
            powers, centred = b.exp(x), x - b.mean(x, axis, True)
            shift = b.reshape(bias, (side, *[1] * (rank - 1 - axis % rank)))
            outputs += [
                powers / b.sum(powers, axis, True),
                b.log(b.softmax(x, axis)),
                centred * b.rsqrt(b.mean(b.square(centred), axis, True) + 0.25) * weight + bias,
                x * b.rsqrt(b.mean(b.square(x), axis, True) + 0.25) * weight,
                b.matmul(b.softmax(b.matmul(x, keys) * side**-0.5, axis), y),
                b.matmul(x, y) + shift,
            ]
        return outputs


_add_axes(2, (0,))
_add_axes(3, (0, 1))
_add_axes(4, (1, 2))


@BLOCKS.add(x=("batch", 4))
def epilogues(b: B, x: T) -> T:
    """a product with a scaled, subtracted or late addend"""
    return (
        b.add(x, linear(b, "first", x, 4), alpha=0.5),
        b.add(linear(b, "second", x, 4), x, alpha=0.5),
        x - linear(b, "third", x, 4),
        b.relu(linear(b, "fourth", x, 4)) + b.parameter("shift", (4,)),
    )


@BLOCKS.add(x=("batch", 4, 4, 4))
def moves(b: B, x: T) -> T:
    """permutations, slices and reshapes that restore the shape, and not the order"""
    turned = (0, 2, 3, 1)
    return (
        b.permute(b.permute(x, turned), turned),
        b.cat([x[:, 2:], x[:, :2]], 1),
        b.reshape(b.cat([x[:, :2], x[:, 2:]], 2), x.shape),
        b.reshape(b.permute(x, (0, 1, 3, 2)), (x.shape[0], 4, 16)),
    )


@BLOCKS.add(x=("batch", 3, 4, 4))
def folding(b: B, x: T) -> T:
    """padding and batch norm that cannot be folded into their convolution"""
    margins = (1, 1, 1, 1)
    return (
        conv(b, "reflected", b.pad(x, margins, "reflect"), 2),
        conv(b, "filled", b.pad(x, margins, "constant", 0.5), 2),
        conv(b, "uneven", b.pad(x, (0, 2, 1, 1)), 2),
        conv(b, "after", batch_norm(b, "norm", x), 2),
    )
