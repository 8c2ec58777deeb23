"""The registry of rules for operations. Others are decomposed into these, or get a general rule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from opcheck.reference.engine import Dims, Value, Var, arithmetic, as_var
from opcheck.reference.frontends.aten import factorisations, general, kinks, noise, quantisers, ties
from opcheck.reference.frontends.aten.kinks import Kinks
from opcheck.reference.frontends.aten.operation import Operation
from opcheck.reference.frontends.aten.sites import TieFinder
from opcheck.reference.ops import OPS, reductions
from opcheck.reference.primitives import choices, functions
from opcheck.reference.primitives.exponentials import exponentiate, weigh
from opcheck.reference.primitives.softmax import log_softmax, logsumexp, safe_softmax, softmax


class Rule(NamedTuple):
    """How one ATen operation is modelled.

    compute: runs it with rounding noise, as the functions of `noise` do.
    compute_integers: does so where no result is a float, unless it `ranks`.
    find_ties: lists what it may pick at ties, or the slopes that it may take at kinks.
    ranks: it picks by comparing values, so even a call on exact integers has ties.
    is_product: it sums products of one element from each floating-point operand.
    takes_complex: `compute` handles complex tensors. If not, such a call gets a general rule.
    formula: a user's PyTorch function of the operation's arguments, which runs in its place.
    """

    compute: Callable[[Operation], Any] | None = None
    compute_integers: Callable[[Operation], Any] = noise.step
    find_ties: TieFinder | None = None
    ranks: bool = False
    is_product: bool = False
    takes_complex: bool = False
    formula: Callable[..., Any] | None = None

    @property
    def only_moves(self) -> bool:
        """True if each result is one of its operands' values, at most in another dtype."""
        compute = getattr(self.compute, "func", self.compute)
        return compute in (noise.move, noise.clone, noise.cast, noise.pick)


RULES: dict[str, Rule] = {}
# Its exponential is zero in float64, and it fits float16.
_LOG_OF_ZERO = -1000.0
# A constant of this size is a mask, which only has to be far from the data.
_MASK = 2.0**12


def register(names: str, compute: Callable[[Operation], Any] | None = None, **more: Any) -> None:
    """Give a rule to each of these operations. `more` are its other fields."""
    RULES.update(dict.fromkeys(names.split(), Rule(compute, **more)))


def register_maths(name: str, maths: Callable[..., Var]) -> None:
    """Model an operation by the reference's own maths, which takes ATen's arguments."""
    register(name, partial(noise.apply_maths, maths))


def register_ranking(names: str, find_ties: TieFinder | None) -> None:
    register(names, partial(noise.pick, breaks_ties=True), find_ties=find_ties, ranks=True)


def register_kinks(
    name: str, locate: Callable[..., Kinks], compute: Callable[[Operation], Any] | None = None
) -> None:
    """Register an activation. `locate` gives its kinks, from the arguments after its input."""
    register(name, compute, find_ties=partial(kinks.find_kinks, locate))


def get_rule(call: Operation) -> Rule:
    """Return a call's rule. A scatter that reduces goes by a name such as `scatter_amax`."""
    if call.name in ("scatter", "scatter_reduce") and (reduction := call.arguments.get("reduce")):
        return RULES.get(f"scatter_{reduction}", Rule())
    if call.name in _MAY_ACCUMULATE and not call.arguments["accumulate"]:
        return RULES["scatter"]
    if call.name == "index_reduce" and call.arguments["reduce"] in ("amax", "amin"):
        return Rule(noise.pick)
    if "segment_reduce" in call.name and call.arguments.get("reduce") in ("max", "min"):
        return Rule(noise.round_once if call.name.endswith("backward") else noise.move)
    return RULES.get(call.name, Rule())


def find_formula(function: object) -> Callable[..., Any] | None:
    """Return the user's formula for a custom op, if the function is one and has one."""
    packet = function.overloadpacket if isinstance(function, torch._ops.OpOverload) else function
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    return RULES.get(packet._qualified_op_name, Rule()).formula


def _read_dims(dim: Dims) -> Dims:
    """To ATen, an empty list of axes means all of them."""
    return dim if isinstance(dim, int) else tuple(dim or ()) or None


def _div(a: Value, b: Value, rounding_mode: str | None = None) -> Var:
    quotient = as_var(a) / b
    if rounding_mode is None:
        return quotient
    return choices.apply_step(np.floor if rounding_mode == "floor" else np.trunc, quotient)


def _var(x: Var, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Var:
    correction = 1 if correction is None else correction
    return reductions.var(x, _read_dims(dim), correction=correction, keepdim=keepdim)


def _prod(x: Var, dim: int | None = None, keepdim: bool = False, dtype: object = None) -> Var:
    """Multiply along an axis. The relative errors add up as the errors of a sum do."""
    samples = x.samples.prod(x.sample_axes(dim), keepdims=True)
    rounded = arithmetic().round_sum(samples, lambda: samples[:1] ** 2, x.count(dim))
    return Var(rounded).as_reduced(dim, keepdim)


def _multiply_in_steps(call: Operation) -> Any:
    """Model a chain of products, whose partial results a 16-bit kernel may store."""
    call.operands = [general.store_if_narrow(call, x) for x in call.operands]
    return noise.add_up(call, is_product=True)


def _fill(call: Operation) -> Any:
    """Fill a tensor with a number, which a kernel may or may not round to the tensor's dtype."""
    value = call.arguments.get("fill_value", call.arguments.get("value"))
    [samples] = call.run()
    if isinstance(value, float) and samples.is_floating_point() and abs(value) < _MASK:
        rounded = torch.tensor(value, dtype=call.float_dtype, device="cpu").item()
        if rounded != value and call.results[0].is_floating_point():
            both = call.rounding.either(np.array([value]), lambda: np.array([rounded]))
            rows = samples.new_tensor(both).view(-1, *[1] * (samples.ndim - 1))
            samples = rows.expand(-1, *samples.shape[1:])
    return call.wrap([samples])


def _make_zeros(call: Operation) -> Any:
    """Make real zeros in place of those that PyTorch gives no memory."""
    return noise.move(Operation(torch.ops.aten.zeros.default, call.args, call.kwargs, call.context))


def _make_scalar(call: Operation) -> Any:
    """Make a scalar. In `logcumsumexp`'s gradient, the least float as log(0) is no overflow."""
    node = torch._C._current_autograd_node()
    if node and node.name().startswith("Logcumsumexp") and call.args[0].real < _LOG_OF_ZERO:
        call = Operation(call.function, [_LOG_OF_ZERO], call.kwargs, call.context)
    return noise.move(call)


def _call_op(name: str, parameters: Sequence[str], *args: Any, **kwargs: Any) -> Var:
    return OPS[name].maths(**dict(zip(parameters, args, strict=False)), **kwargs)


_MOVES = """
    neg cat stack flip roll repeat repeat_interleave index index_select gather take
    embedding masked_fill masked_select masked_scatter index_fill index_copy tril triu
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d scatter slice_scatter select_scatter diagonal_scatter
    as_strided_scatter slice_backward select_backward diagonal_backward diag_embed im2col
    pixel_shuffle pixel_unshuffle channel_shuffle upsample_nearest1d upsample_nearest2d
    upsample_nearest3d nan_to_num copysign zero eye zeros ones zeros_like ones_like new_zeros
    new_ones empty empty_like empty_strided empty_permuted new_empty new_empty_strided
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    masked_scatter_backward lift_fresh_copy
    complex _conj_physical unique_consecutive unique_dim unique_dim_consecutive
    _unique2 mode lu_unpack
"""
# Without `accumulate` these only move values.
_MAY_ACCUMULATE = ("put", "index_put", "_index_put_impl", "_unsafe_index_put")
_SUMS = """
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward scatter_add scatter_sum
    sum cumsum trace put index_add index_put _index_put_impl _unsafe_index_put
    embedding_dense_backward unfold_backward col2im max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
"""
_AVERAGES = """
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
"""
_PRODUCTS = "mm bmm mv dot vdot convolution convolution_backward"
_POOLS = "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
_FUNCTIONS = """
    sqrt rsqrt reciprocal expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erf erfinv lgamma digamma sigmoid hypot
"""
_ON_MATRICES = """
    linalg_cholesky_ex cholesky cholesky_inverse cholesky_solve _cholesky_solve_helper geqrf ormqr
    linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq
    linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_pinv _linalg_det
    _linalg_slogdet _linalg_solve_ex linalg_solve_triangular triangular_solve
"""
_INTERPOLATIONS = """
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
_OSCILLATING = "airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0"
# PyTorch's own library of vision ops, whose formulas are as trusted as ATen's.
_TORCHVISION = "roi_align roi_pool ps_roi_align ps_roi_pool deform_conv2d"

register(_MOVES, noise.move, takes_complex=True)
register("clone", noise.clone, takes_complex=True)
register(_ON_MATRICES, general.round_matrices, takes_complex=True)
register(factorisations.WITH_FREE_SIGNS, factorisations.factorise, takes_complex=True)
register("_linalg_eigvals", factorisations.factorise, takes_complex=True)
register("_fft_r2c _fft_c2r _fft_c2c", general.round_transform, takes_complex=True)
register("addbmm _trilinear", _multiply_in_steps, is_product=True)
register("fill full full_like new_full", _fill, takes_complex=True)
register("_efficientzerotensor", _make_zeros, takes_complex=True)
register("logcumsumexp", general.round_running_logsumexp)
register("scalar_tensor", _make_scalar, takes_complex=True)
register("polar", general.round_elementwise, takes_complex=True)
register("torchvision::nms")
for _name in _INTERPOLATIONS.split():
    register(f"{_name} {_name}_backward", general.round_interpolation)
for _name in ("grid_sampler_2d", "grid_sampler_3d"):
    register(f"{_name} {_name}_backward", general.round_sampling)
for _name in _OSCILLATING.split():
    register(f"special_{_name}", general.round_elementwise)
for _name in "tuvw":
    _names = f"special_chebyshev_polynomial_{_name} special_shifted_chebyshev_polynomial_{_name}"
    register(_names, general.round_polynomial)
for _name in _TORCHVISION.split():
    register(f"torchvision::{_name} torchvision::_{_name}_backward", general.round_generally)
register("_to_copy copy", noise.cast, compute_integers=quantisers.cast_to_integers)
register("arange linspace logspace", noise.round_once)
register("floor ceil round trunc", quantisers.round_to_whole)
register("bucketize searchsorted", compute_integers=quantisers.find_buckets)
register("sign sgn heaviside floor_divide", noise.step)
register("softshrink_backward", noise.mask_gradient)
register(_SUMS, noise.add_up)
register(_AVERAGES, partial(noise.add_up, is_average=True))
register(_PRODUCTS, partial(noise.add_up, is_product=True), is_product=True)

register_ranking("amax amin max min argmax argmin kthvalue median nanmedian", ties.find_along_axes)
register_ranking("topk sort", ties.find_in_sort)
register_ranking("cummax cummin", ties.find_running)
register_ranking(_POOLS, ties.find_in_windows)
register_ranking("scatter_amax scatter_amin", ties.find_in_scatter)
register_ranking("aminmax", None)

register("fmax fmin", noise.pick, find_ties=ties.find_elementwise)
register("maximum", partial(noise.pick, maths=choices.maximum), find_ties=ties.find_elementwise)
register("minimum", partial(noise.pick, maths=choices.minimum), find_ties=ties.find_elementwise)
register("clamp", partial(noise.pick, maths=choices.clamp), find_ties=kinks.find_at_bounds)
register("clamp_min", partial(noise.pick, maths=choices.maximum), find_ties=kinks.find_at_bounds)
register("clamp_max", partial(noise.pick, maths=choices.minimum), find_ties=kinks.find_at_bounds)
register("hardtanh", find_ties=kinks.find_at_bounds)
register("where", noise.move, find_ties=kinks.find_in_where)
register("lt le gt ge", compute_integers=noise.compare)
register_kinks("relu", lambda: {0: (1, 0)}, partial(noise.pick, maths=choices.relu))
register_kinks("abs", lambda: {0: (1, -1)}, noise.move)
register_kinks("leaky_relu", lambda slope: {0: (1, slope)})
register_kinks("threshold", lambda at, value: {at: (1, 0)} if value == at else {})
register_kinks("elu", lambda alpha, scale, input_scale: {0: (scale, alpha * scale * input_scale)})
register_kinks("softshrink", lambda at: {-at: (1, 0), at: (1, 0)} if at else {})
register_kinks("hardsigmoid", lambda: {-3: (1 / 6, 0), 3: (1 / 6, 0)})
register_kinks("hardswish", lambda: {-3: (-0.5, 0), 3: (1.5, 1)})

register_maths("add", lambda a, b, alpha=1: as_var(a) + as_var(b) * alpha)
register_maths("sub", lambda a, b, alpha=1: as_var(a) - as_var(b) * alpha)
register_maths("rsub", lambda a, b, alpha=1: as_var(b) - as_var(a) * alpha)
register_maths("mul", lambda a, b: as_var(a) * b)
register_maths("div", _div)
register_maths("remainder", lambda a, b: as_var(a) - _div(a, b, "floor") * b)
register_maths("fmod", lambda a, b: as_var(a) - _div(a, b, "trunc") * b)
register_maths("pow", lambda a, b: functions.power(as_var(a), as_var(b)))
register_maths("mean", lambda x, dim=None, keepdim=False, **_: x.mean(_read_dims(dim), keepdim))
register_maths("var", _var)
register_maths("prod", _prod)
register_maths("exp", exponentiate)
register_maths("_softmax", partial(weigh, softmax))
register_maths("_safe_softmax", partial(weigh, safe_softmax))
register_maths("_log_softmax", partial(weigh, log_softmax, is_log=True))
register_maths("logsumexp", lambda x, dim, keepdim=False: logsumexp(x, _read_dims(dim), keepdim))
register_maths("gelu", partial(_call_op, "gelu", ["input"]))
register_maths("softplus", partial(_call_op, "softplus", ["input", "beta", "threshold"]))
for _name in _FUNCTIONS.split():
    register_maths(_name, getattr(functions, _name))
