"""The schemes of scaled quantisation: their formats, and which elements share a scale."""

from typing import NamedTuple

from opcheck.core.arrays import Shape
from opcheck.core.low_bit import E2M1, E8M0, LOW_BIT_FORMATS, PACKED_FORMATS

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
# The rows and columns that share a scale, where -1 is a whole axis. None is the whole tensor.
Block = tuple[int, int] | None
# A dynamic scale never stands for less, so that a block of zeros can be divided by it.
LEAST_AMAX = 1e-10
# The length of a product's blocks with float32 scales, as in DeepSeek-V3.
PRODUCT_BLOCK = 128


# The least and the greatest code, as plain data that a script can hold.
RANGES = {name: (form.least, form.largest) for name, form in LOW_BIT_FORMATS.items()}


class Scheme(NamedTuple):
    """The formats of the codes and of the scales, and the block if the scheme fixes it."""

    codes: str
    scales: str = "float32"
    block: Block = None

    @property
    def is_packed(self) -> bool:
        return self.codes in PACKED_FORMATS

    @property
    def dtype(self) -> str:
        return "uint8" if self.is_packed else self.codes

    @property
    def largest(self) -> float:
        return RANGES[self.codes][1]


SCHEMES = {
    **{name: Scheme(name) for name in (E4M3, E5M2, "int8", "int4")},
    "mxfp8": Scheme(E4M3, E8M0, (1, 32)),
    "mxfp4": Scheme(E2M1, E8M0, (1, 32)),
    "nvfp4": Scheme(E2M1, E4M3, (1, 16)),
}


def get_scheme(format: str, block: Block = None) -> Scheme:
    """Return a format's scheme with this block. Raises ValueError if they do not go together."""
    if format not in SCHEMES:
        raise ValueError(f"format must be one of {', '.join(SCHEMES)}, not {format!r}")
    scheme = SCHEMES[format]
    if block is None:
        return scheme
    if scheme.block not in (None, tuple(block)):
        raise ValueError(f"{format} has blocks of {scheme.block}, so leave block out")
    if len(block) != 2 or any(n < 1 and n != -1 for n in block):
        raise ValueError(f"block must be two lengths, with -1 for a whole axis, not {block}")
    return scheme._replace(block=block)


def count_blocks(shape: Shape, block: Block) -> Shape:
    """Return the shape of a matrix's scales. The last block of an axis may be short."""
    if block is None:
        return ()
    return tuple(1 if step == -1 else -(-n // step) for n, step in zip(shape, block, strict=True))


def resolve_block(shape: Shape, block: Block) -> Shape:
    """Return the lengths of a matrix's blocks. None is less than 1, or more than its axis."""
    pairs = zip(shape, block or (-1, -1), strict=True)
    return tuple(max(n if step == -1 else min(step, n), 1) for n, step in pairs)


def infer_product_block(shape: Shape, scale_shape: Shape, scale_dtype: str) -> Block:
    """Return the block of a product's left operand, or of the right one transposed.

    Raises ValueError if the scales fit no block.
    """
    if not scale_shape and scale_dtype == "float32":
        return None
    depths = {E8M0: (32,), E4M3: (16,), "float32": (-1, PRODUCT_BLOCK)}.get(scale_dtype, ())
    blocks = [(1, depth) for depth in depths]
    blocks += [(PRODUCT_BLOCK, PRODUCT_BLOCK)] if scale_dtype == "float32" else []
    for block in blocks:
        if count_blocks(shape, block) == scale_shape:
            return block
    raise ValueError(
        f"{scale_dtype} scales of the shape {list(scale_shape)} fit no block of an operand with "
        f"{shape[0]} rows or columns and a depth of {shape[1]}"
    )
