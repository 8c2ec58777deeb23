"""Products of quantised matrices: PyTorch's own kernels, and composed ones that take every call.

Its own kernels want whole tiles and one layout, so other operands are padded with zeros and copied.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel
from opcheck.backends.torch.kernels.low_bit import decode, expand_scales, read_scales
from opcheck.backends.torch.kernels.state_spaces import require_shape
from opcheck.core.low_bit import E2M1
from opcheck.core.scaling import (
    PRODUCT_BLOCK,
    Block,
    count_blocks,
    infer_product_block,
    resolve_block,
)

_ALIGNED, _INT8_ROWS, _INT4_DEPTH = 16, 32, 256
# cuBLAS reads the scales of four blocks along K at once.
_BLOCKWISE_DEPTH = 4 * PRODUCT_BLOCK


def _get_dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


class _Factor:
    """An operand and its scales, both with the depth along the last axis."""

    def __init__(self, stored: Tensor, scale: Tensor) -> None:
        self.stored, self.scale = stored, scale
        self.codes = E2M1 if stored.dtype is torch.uint8 else _get_dtype_name(stored)
        self.rows, self.depth = len(stored), stored.shape[1] * (2 if self.codes == E2M1 else 1)
        shape = (self.rows, self.depth)
        self.block: Block = infer_product_block(shape, tuple(scale.shape), _get_dtype_name(scale))
        self.run = resolve_block(shape, self.block)[1]

    def list_scales(self, run: int, dtype: torch.dtype) -> Tensor:
        """Return the scale of each run of terms in each row, as (runs, rows, 1)."""
        shape = torch.Size((self.rows, self.depth))
        scales = expand_scales(read_scales(self.scale).to(dtype), shape, self.block)
        return scales.expand(shape)[:, ::run].T[..., None]


Multiply = Callable[[_Factor, _Factor, Tensor | None, torch.dtype, bool], Tensor]


def _run_scaled_mm(
    multiply: Multiply,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: str = "float32",
    use_fast_accum: bool = False,
) -> Tensor:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b):
        raise ValueError(f"the shapes {list(a.shape)} and {list(b.shape)} do not fit")
    require_shape("bias", bias, b.shape[1])
    left, right = _Factor(a, scale_a), _Factor(b.t(), scale_b.t())
    return multiply(left, right, bias, getattr(torch, out_dtype), use_fast_accum)


def _pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Return the matrix dense and aligned, with lengths that are multiples of these."""
    is_dense = matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % _ALIGNED == 0
    if is_dense and len(matrix) % rows == matrix.shape[1] % columns == 0:
        return matrix
    bits = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix
    padded = F.pad(bits, (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows))
    return padded.clone(memory_format=torch.contiguous_format).view(matrix.dtype)


def _add_runs(
    sums: Tensor, a: _Factor, b: _Factor, run: int, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    y = (sums.to(wide) * a.list_scales(run, wide) * b.list_scales(run, wide).mT).sum(0)
    return (y if bias is None else y + bias).to(dtype)


def _multiply_composed(
    a: _Factor, b: _Factor, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    """Multiply the codes of each run of terms, which TF32 holds exactly, and then scale."""
    run, wide = min(a.run, b.run), torch.promote_types(dtype, torch.float32)
    runs = -(-a.depth // run)
    left, right = (
        F.pad(decode(x.stored, x.codes).to(wide), (0, -x.depth % run)).reshape(x.rows, runs, run)
        for x in (a, b)
    )
    return _add_runs(left.transpose(0, 1) @ right.permute(1, 2, 0), a, b, run, bias, dtype)


def _multiply_natively(
    a: _Factor, b: _Factor, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    if a.scale.dtype is not torch.float32 or b.scale.dtype is not torch.float32:
        raise NotImplementedError("MX and NVFP4 products need Blackwell, and swizzled scales")
    if dtype is torch.float64 or not (a.rows and b.rows and a.depth):
        raise NotImplementedError("it takes no float64, and no empty matrix")
    is_blockwise = min(a.run, b.run) < a.depth or (PRODUCT_BLOCK,) * 2 in (a.block, b.block)
    if a.codes == "int8":
        if is_blockwise:
            raise NotImplementedError("the int8 product has no scales along K")
        left, right = _pad(a.stored, _INT8_ROWS, _ALIGNED), _pad(b.stored, _ALIGNED, _ALIGNED)
        sums = torch._int_mm(left, right.t())[None, : a.rows, : b.rows]
        return _add_runs(sums, a, b, a.depth, bias, dtype)
    if is_blockwise and not a.stored.is_cuda:
        raise NotImplementedError("on a CPU it has no scales along K")
    rows, depth = (PRODUCT_BLOCK, _BLOCKWISE_DEPTH) if is_blockwise else (_ALIGNED, _ALIGNED)
    left, right = _pad(a.stored, _ALIGNED, depth), _pad(b.stored, rows, depth)
    if is_blockwise:
        scale_a, scale_b = _lay_out_blocks(a, _ALIGNED), _lay_out_blocks(b, rows)
    elif a.block or b.block:
        scale_a, scale_b = (_pad(x.scale.expand(x.rows, 1), rows, 1) for x in (a, b))
    else:
        scale_a, scale_b = a.scale.clone(), b.scale.clone()
    # cuBLAS adds a bias only to a 16-bit result.
    is_fused = bias is not None and dtype is not torch.float32 and not is_blockwise
    fused = _pad(bias[None], 1, rows)[0] if is_fused and bias is not None else None
    y = torch._scaled_mm(
        left,
        right.t(),
        scale_a,
        scale_b.t(),
        fused,
        out_dtype=dtype,
        use_fast_accum=fast and not is_blockwise,
    )[: a.rows, : b.rows]
    return y.contiguous() if is_fused or bias is None else y + bias


def _lay_out_blocks(x: _Factor, rows: int) -> Tensor:
    if x.block == (PRODUCT_BLOCK, PRODUCT_BLOCK):
        return _pad(x.scale, 1, _BLOCKWISE_DEPTH // PRODUCT_BLOCK)
    scales = x.list_scales(PRODUCT_BLOCK, torch.float32)[..., 0]
    return _pad(scales, _BLOCKWISE_DEPTH // PRODUCT_BLOCK, rows).t()


def _require_int4_operands(
    input: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None, group_size: int
) -> None:
    if input.ndim != 2 or weight.ndim != 2 or input.shape[1] != 2 * weight.shape[1]:
        raise ValueError(f"the shapes {list(input.shape)} and {list(weight.shape)} do not fit")
    groups = count_blocks((len(weight), input.shape[1]), (1, group_size))
    require_shape("scale", scale, *groups)
    require_shape("zero", zero, *groups)


def int4_mm(
    input: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None = None, group_size: int = 32
) -> Tensor:
    _require_int4_operands(input, weight, scale, zero, group_size)
    codes, block = decode(weight, "int4").to(input.dtype), (1, group_size)
    values = codes * expand_scales(scale, codes.shape, block)
    return input @ (values if zero is None else values + expand_scales(zero, codes.shape, block)).T


def _run_int4_kernel(
    input: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None = None, group_size: int = 32
) -> Tensor:
    _require_int4_operands(input, weight, scale, zero, group_size)
    if input.dtype is torch.float64 or (input.is_cuda and input.dtype is not torch.bfloat16):
        raise NotImplementedError("it takes no float64, and on a GPU only bfloat16")
    if not (input.numel() and weight.numel()):
        raise NotImplementedError("it takes no empty matrix")
    x, groups = _pad(input, 1, _INT4_DEPTH), _INT4_DEPTH // group_size
    # PyTorch's codes are unsigned, and stand for 8 less.
    codes = (_pad(decode(weight, "int4"), _ALIGNED, _INT4_DEPTH) + 8).int()
    pair = scale, torch.zeros_like(scale) if zero is None else zero
    both = torch.stack([_pad(each, _ALIGNED, groups).t() for each in pair], -1)
    if input.is_cuda:
        paired = (codes[:, 0::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        y = torch._weight_int4pack_mm(
            x, torch._convert_weight_to_int4pack(paired, 8), group_size, both
        )
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        y = torch._weight_int4pack_mm_for_cpu(x, packed, group_size, both)
    return y[:, : len(weight)].contiguous()


scaled_mm = partial(_run_scaled_mm, _multiply_composed)
LOW_BIT_PRODUCTS: dict[str, Kernel] = {"scaled_mm": scaled_mm, "int4_mm": int4_mm}
LOW_BIT_KERNELS: dict[str, dict[str, Kernel]] = {
    "scaled_mm": {"native": partial(_run_scaled_mm, _multiply_natively), "composed": scaled_mm},
    "int4_mm": {"native": _run_int4_kernel, "composed": int4_mm},
}
