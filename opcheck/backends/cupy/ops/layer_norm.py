"""Layer norm and RMS norm, which have kernels of their own."""

import math

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import convert, copy, view_or_copy
from opcheck.backends.cupy.autograd import record_joint_vjp, requires_grad
from opcheck.backends.cupy.formulas import reduce_terms
from opcheck.backends.cupy.layout import VECTOR_BYTES
from opcheck.backends.cupy.ops.arguments import need, need_shape
from opcheck.backends.cupy.ops.shape import reshape
from opcheck.backends.cupy.rows import launch_over_rows
from opcheck.backends.cupy.tensor import Tensor, empty, get_compute_dtype
from opcheck.core.arrays import Shape
from opcheck.core.dtypes import FORMATS, promote_dtypes


def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _normalise_rows(input, tuple(normalized_shape), weight, bias, eps, centred=True)


def rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    eps = 2 * FORMATS[get_compute_dtype(input.dtype)].unit if eps is None else eps
    return _normalise_rows(input, tuple(normalized_shape), weight, None, eps, centred=False)


def _normalise_rows(
    input: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
) -> Tensor:
    outer = input.ndim - len(shape)
    need(shape and input.shape[outer:] == shape, f"the input's shape must end in {shape}")
    need_shape(weight, shape, "weight")
    need_shape(bias, shape, "bias")
    x = reshape(input, (math.prod(input.shape[:outer]), math.prod(shape)))
    parameter_dtype = promote_dtypes(t.dtype for t in (x, weight, bias) if t)
    options = f"{parameter_dtype}, {int(centred)}"
    gain, shift = (t and _align_for_vectors(convert(t, parameter_dtype)) for t in (weight, bias))
    means, scales = (empty((x.shape[0], 1), get_compute_dtype(x.dtype)) for _ in range(2))

    def run(kernel: str, *tensors: Tensor) -> Tensor:
        result, given = empty(x.shape, x.dtype), (means, scales, gain, shift, float(eps))
        launch_over_rows("layer_norm.cu", kernel, options, [result, *tensors], 1, given)
        return result

    def vjp(g: Tensor) -> list[Tensor | None]:
        to_input = run("layer_norm_backward", x, g) if requires_grad(x) else None
        if not (requires_grad(weight) or requires_grad(bias)):
            return [to_input, None, None]
        terms = ["g * ((x - mean) * scale)", "g"]
        sums = reduce_terms(terms, [0], x=x, g=g, mean=means, scale=scales)
        return [to_input, *(view_or_copy(total, shape) for total in sums)]

    [y] = record_joint_vjp([run("layer_norm_forward", x)], [x, weight, bias], vjp)
    return reshape(y, input.shape)


def _align_for_vectors(x: Tensor) -> Tensor:
    fits = x.is_dense() and x.address % VECTOR_BYTES == 0
    return x if fits else copy(empty(x.shape, x.dtype), x)


KERNELS: dict[str, Kernel] = {"layer_norm": layer_norm, "rms_norm": rms_norm}
