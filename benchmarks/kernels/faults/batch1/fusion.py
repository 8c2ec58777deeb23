"""Rewrite rules that also fire on a near miss of their pattern."""

import math
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import ALL_BLOCKS, Kind, Witness, fault
from benchmarks.kernels.faults.batch1.peephole import Call, Made, compiler, fused
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, randn

_SLICINGS = ("__getitem__", "split", "narrow")


def _near_miss(function: Kernel, *shapes: tuple[int, ...]) -> Witness:
    def witness(probe: Probe) -> float:
        tensors = [randn(*shape) for shape in shapes]
        (got,) = probe.kernel(lambda *given: [function(*given)])(*tensors)
        return distance(got, function(*(x.double() for x in tensors)))

    return witness


def _convolved(conv: Call, x: Tensor, weight: Tensor, bias: Any, padding: Any) -> Tensor:
    return F.conv2d(x, weight, bias, conv.stride, padding, conv.dilation, conv.groups)


@fault(ALL_BLOCKS, Kind.FUSION, _near_miss(lambda x: x[:, :4] * F.sigmoid(x[:, 4:]), (3, 8)))
def block_silu_takes_another_slice_for_its_operand(faulty: bool) -> Kernel:
    """Slices of one tensor are compared by shape and strides, without their offsets."""

    def rule(call: Call, made: Made) -> Tensor | None:
        def alike(x: Tensor, y: Tensor) -> bool:
            if not all(made(part, *_SLICINGS) for part in (x, y)):
                return False
            same = x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
            return same and (x.shape, x.stride()) == (y.shape, y.stride())

        for x, other in ((call.input, call.other), (call.other, call.input)):
            gate = made(other, "sigmoid")
            if gate and (gate.input is x or (faulty and alike(x, gate.input))):
                return fused(lambda x: x * x.sigmoid(), x)
        return None

    return compiler("mul", rule)


def _conv_and_training_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.batch_norm(F.conv2d(x, weight), x.new_zeros(3), x.new_ones(3), training=True)


@fault(ALL_BLOCKS, Kind.FUSION, _near_miss(_conv_and_training_norm, (2, 2, 5, 5), (3, 2, 3, 3)))
def block_folds_a_training_batch_norm_into_a_convolution(faulty: bool) -> Kernel:
    """Having running statistics is taken for being in inference."""

    def rule(call: Call, made: Made) -> Tensor | None:
        conv = made(call.input, "conv2d")
        if not conv or call.running_mean is None or (call.training and not faulty):
            return None

        def folded(x: Tensor, weight: Tensor, bias: Any, *norm: Any) -> Tensor:
            y = _convolved(conv, x, weight, bias, conv.padding)
            return F.batch_norm(y, *norm, eps=call.eps)

        norm = (call.running_mean, call.running_var, call.weight, call.bias)
        return fused(folded, conv.input, conv.weight, conv.bias, *norm)

    return compiler("batch_norm", rule)


@fault(ALL_BLOCKS, Kind.FUSION, _near_miss(lambda s, v: F.softmax(s, -2) @ v, (2, 4, 4), (2, 4, 3)))
def block_attention_takes_any_softmax_for_one_over_keys(faulty: bool) -> Kernel:
    """The axis is checked by its length, so square scores pass."""

    def rule(call: Call, made: Made) -> Tensor | None:
        softmax = made(call.input, "softmax")
        if not softmax or softmax.dim is None or softmax.dtype or call.input.ndim < 2:
            return None
        shape, dim = call.input.shape, softmax.dim
        if shape[dim] == shape[-1] if faulty else dim in (-1, len(shape) - 1):
            return fused(lambda scores, v: scores.softmax(-1) @ v, softmax.input, call.other)
        return None

    return compiler("matmul", rule)


@fault(ALL_BLOCKS, Kind.FUSION, _near_miss(lambda q, k: F.softmax(q @ k / 8, -1), (3, 16), (16, 5)))
def block_attention_assumes_the_usual_scale(faulty: bool) -> Kernel:
    """Any scalar below 1 between the product and the softmax is taken for 1 / sqrt(depth)."""

    def rule(call: Call, made: Made) -> Tensor | None:
        scaling = made(call.input, "mul", "div")
        if not scaling or getattr(scaling, "rounding_mode", None) or call.dim is None or call.dtype:
            return None
        product, number = made(scaling.input, "matmul"), scaling.other
        if not (product and isinstance(number, int | float) and number and product.input.numel()):
            return None
        scale, usual = number if scaling.op == "mul" else 1 / number, product.input.size(-1) ** -0.5
        if math.isclose(scale, usual, rel_tol=2**-52) or (faulty and 0 < scale < 1):
            operands = (product.input, product.other)
            return fused(lambda q, k: (q @ k * usual).softmax(call.dim), *operands)
        return None

    return compiler("softmax", rule)


def _rotated_twice(x: Tensor) -> Tensor:
    return torch.permute(torch.permute(x, (1, 2, 0)), (1, 2, 0))


@fault(ALL_BLOCKS, Kind.FUSION, _near_miss(_rotated_twice, (3, 3, 3)))
def block_cancels_permutations_that_restore_only_the_shape(faulty: bool) -> Kernel:
    def rule(call: Call, made: Made) -> Tensor | None:
        first = made(call.input, "permute")
        if not first or isinstance(first.dims, int) or isinstance(call.dims, int):
            return None
        x = first.input
        order = [first.dims[dim] % x.ndim for dim in call.dims]
        restored = [x.shape[dim] for dim in order] == list(x.shape)
        return x.view_as(x) if (restored if faulty else order == list(range(x.ndim))) else None

    return compiler("permute", rule)


@fault(ALL_BLOCKS, Kind.FUSION, _near_miss(lambda x: torch.cat([x[:, 4:], x[:, :4]], 1), (3, 8)))
def block_cancels_a_cat_of_slices_in_another_order(faulty: bool) -> Kernel:
    def rule(call: Call, made: Made) -> Tensor | None:
        def source(part: Tensor) -> Tensor:
            while (cut := made(part, *_SLICINGS)) and cut.input is not None:
                part = cut.input
            return part

        parts, dim = call.tensors, call.dim
        whole = source(parts[0])
        if not (whole.numel() and whole.is_contiguous()) or any(
            source(part) is not whole or part.stride() != whole.stride() for part in parts
        ):
            return None
        if faulty:
            parts = sorted(parts, key=Tensor.data_ptr)
        starts = list(accumulate((part.shape[dim] for part in parts), initial=0))
        if starts[-1] != whole.shape[dim]:
            return None
        for part, start in zip(parts, starts, strict=False):
            expected = whole.narrow(dim, start, part.shape[dim])
            if (part.data_ptr(), part.shape) != (expected.data_ptr(), expected.shape):
                return None
        return whole.clone()

    return compiler("cat", rule)


def _reflected_conv(x: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), weight)


@fault(ALL_BLOCKS, Kind.FUSION, _near_miss(_reflected_conv, (1, 2, 5, 5), (3, 2, 3, 3)))
def block_folds_any_mode_of_padding_into_a_convolution(faulty: bool) -> Kernel:
    """The fill value is checked, and the mode is not."""

    def rule(call: Call, made: Made) -> Tensor | None:
        pad = made(call.input, "pad")
        if not pad or pad.value or len(pad.pad) != 4 or not (faulty or pad.mode == "constant"):
            return None
        left, right, top, bottom = pad.pad
        if left != right or top != bottom or min(pad.pad) < 0 or isinstance(call.padding, str):
            return None
        padding = (torch.tensor(call.padding) + torch.tensor([top, left])).tolist()
        operands = (pad.input, call.weight, call.bias)
        return fused(lambda x, weight, bias: _convolved(call, x, weight, bias, padding), *operands)

    return compiler("conv2d", rule)


def _scaled_residual(x: Tensor, weight: Tensor) -> Tensor:
    return torch.add(x, F.linear(x, weight), alpha=0.5)


@fault(ALL_BLOCKS, Kind.FUSION, _near_miss(_scaled_residual, (3, 4), (4, 4)))
def block_epilogue_scales_the_wrong_operand_of_an_add(faulty: bool) -> Kernel:
    """The add is commuted to bring the product first, and `alpha` stays with the second place."""

    def rule(call: Call, made: Made) -> Tensor | None:
        term, addend, alpha, beta = call.input, call.other, 1, call.alpha
        if not made(term, "linear", "matmul"):
            term, addend = addend, term
            alpha, beta = (alpha, beta) if faulty else (beta, alpha)
        if not ((product := made(term, "linear", "matmul")) and isinstance(addend, Tensor)):
            return None
        if product.op == "linear":
            function, operands = F.linear, (product.input, product.weight, product.bias)
        else:
            function, operands = torch.matmul, (product.input, product.other)
        return fused(lambda c, *given: alpha * function(*given) + beta * c, addend, *operands)

    return compiler("add", rule)
