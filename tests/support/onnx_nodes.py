"""ONNX nodes as calls of the reference. Translations only rearrange arguments."""

from contextvars import copy_context

import numpy as np
import onnx

from opcheck.core.dtypes import DEFAULT_DTYPES, to_float64
from opcheck.reference.definition import CallContext, call_context
from opcheck.reference.engine import as_var
from opcheck.reference.ops import OPS
from tests.support import onnx_selection


class Beyond(Exception):
    """The case uses something that the op in common does not have."""


def beyond(condition, what):
    if condition:
        raise Beyond(what)


class Reference:
    """The catalogue's ops on arrays. An op that returns nothing gives its weights and state."""

    def __init__(self):
        self.used = set()

    def __getattr__(self, name):
        def call(*args, **kwargs):
            given = OPS[name].spec.signature.bind(*args, **kwargs).arguments
            dtypes = {key: x.dtype.name for key, x in given.items() if isinstance(x, np.ndarray)}
            arguments = {key: _each(_lifted, value) for key, value in given.items()}
            with np.errstate(all="ignore"):
                context = copy_context()
                context.run(call_context.set, CallContext(dtypes))
                returned = context.run(OPS[name].maths, **arguments)
            self.used.add(name)
            if returned is None:
                returned = [
                    x
                    for key, xs in arguments.items()
                    if isinstance(xs, list) and key != "grads"
                    for x in xs
                ]
            return _each(
                lambda x: np.array(x.exact),
                list(returned) if isinstance(returned, tuple) else returned,
            )

        return call


def _each(function, value):
    return [function(item) for item in value] if isinstance(value, list) else function(value)


def _lifted(value):
    return as_var(to_float64(value)) if isinstance(value, np.ndarray) else value


ours = Reference()


def ints(array):
    return tuple(int(n) for n in np.ravel(array))


def cast(x, to, **_):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to).name
    beyond(dtype not in DEFAULT_DTYPES, "a type that is not checked")
    return ours.cast(x, dtype)


def divide(a, b):
    return ours.div(a, b, rounding_mode="trunc" if a.dtype.kind in "iu" else None)


def power(a, b):
    return ours.trunc(ours.pow(a, b)) if a.dtype.kind == "i" else ours.pow(a, b)


def modulo(a, b, fmod=0):
    beyond(fmod, "the sign of the dividend")
    return ours.remainder(a, b)


def selu(x, alpha=None, gamma=None):
    return ours.selu(x) if alpha is None else ours.mul(ours.elu(x, alpha), gamma)


def prelu(x, slope):
    slopes = np.broadcast_to(slope, x.shape).ravel()
    return ours.prelu(x.reshape(1, -1), slopes).reshape(x.shape)


def folded(name):
    def node(first, *rest):
        for x in rest or [first]:
            first = getattr(ours, name)(first, x)
        return first

    return node


def reduction(name):
    def node(x, axes=None, keepdims=1, noop_with_empty_axes=0):
        dim = (axes is not None and ints(axes)) or (() if noop_with_empty_axes else None)
        beyond(name == "amax" and not x.size, "the maximum of nothing")
        return getattr(ours, name)(x, dim, bool(keepdims))

    return node


def norm(order):
    def node(x, axes=None, keepdims=1):
        return ours.vector_norm(x, order, (axes is not None and ints(axes)) or None, bool(keepdims))

    return node


def normalize(x, axis=-1, p=2):
    """ONNX leaves a vector of zeros as it is."""
    norms = ours.vector_norm(x, p, axis, True)
    return ours.div(x, np.where(norms, norms, 1))


def scan(name):
    def node(x, axis=-1, exclusive=0, reverse=0):
        beyond(exclusive, "an exclusive scan")
        dims = ints(axis) if reverse else ()
        return ours.flip(getattr(ours, name)(ours.flip(x, dims), *ints(axis)), dims)

    return node


def reshape(x, shape, allowzero=0):
    return ours.reshape(
        x, tuple(n or (0 if allowzero else x.shape[i]) for i, n in enumerate(ints(shape)))
    )


def flatten(x, axis=1):
    axis += x.ndim * (axis < 0)
    return ours.flatten(ours.flatten(x[None, ..., None], axis + 1), 0, axis)


def unsqueeze(x, axes):
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in ints(axes)):
        x = ours.unsqueeze(x, axis)
    return x


def sliced(x, starts, ends, axes=None, steps=None):
    places = list(range(len(starts)) if axes is None else ints(axes))
    bounds = np.full((3, x.ndim), None)
    bounds[:, places] = (
        ints(starts),
        ints(ends),
        ints(np.ones_like(ends) if steps is None else steps),
    )
    return ours.slice(x, *map(tuple, bounds))


def split(x, sizes=None, axis=0, num_outputs=None, outputs=None):
    size = -(-x.shape[axis] // (num_outputs or outputs)) if sizes is None else ints(sizes)
    return ours.split(x, size, axis)


def scatter_nd(x, indices, updates, reduction="none"):
    selected = onnx_selection.list_nodes(ours)["ScatterND"](x, indices, updates, reduction)
    if reduction != "add":
        return selected
    leading = x.shape[: indices.shape[-1]]
    index = np.ravel_multi_index(indices.reshape(-1, len(leading)).T, leading, "wrap")
    rows = x.reshape(np.prod(leading), -1)
    added = ours.index_add(rows, 0, index, updates.reshape(len(index), -1)).reshape(x.shape)
    np.testing.assert_allclose(added, selected)
    return added


def gather(x, index, axis=0):
    if axis == 0 and index.ndim == 1:
        table = x.reshape(len(x), -1)
        return ours.embedding(index % len(x), table).reshape(len(index), *x.shape[1:])
    picked = ours.index_select(x, axis, index.ravel() % x.shape[axis])
    return picked.reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def pad(x, pads, value=None, axes=None, mode="constant"):
    beyond(mode != "constant" and (pads < 0).any(), "negative widths beside a mode")
    widths = np.zeros((x.ndim, 2), int)
    widths[list(range(x.ndim) if axes is None else ints(axes))] = pads.reshape(2, -1).T
    mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    return ours.pad(x, ints(widths[::-1]), mode, None if value is None else value.item())


def gemm(a, b, c=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    a, b = a.mT if transA else a, b.T if transB else b
    if c is not None and a.ndim == 2 and (alpha, beta) != (1, 1):
        return ours.addmm(c, a, b, beta=beta, alpha=alpha)
    return ours.linear(ours.mul(a, alpha), b.T, None if c is None else ours.mul(c, beta))


def einsum(*operands, equation):
    equation = equation.replace(" ", "")
    beyond(equation not in ("i,i", "bij,bjk->bik"), "no product of two tensors")
    return ours.dot(*operands) if equation == "i,i" else ours.matmul(*operands)


def margins(x, kernel, auto_pad="NOTSET", pads=None, strides=None, dilations=None):
    """The stride, the padding before and after, and the dilation."""
    ones = np.ones(x.ndim - 2, int)
    strides, dilations = ones * (strides or 1), ones * (dilations or 1)
    before, after = np.reshape(pads or [*0 * ones] * 2, (2, -1))
    if auto_pad.startswith("SAME"):
        extents = np.array(x.shape[2:])
        total = (
            (-(-extents // strides) - 1) * strides
            + (np.array(kernel) - 1) * dilations
            + 1
            - extents
        )
        before, after = (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]
    return ints(strides), ints(before), ints(after), ints(dilations)


def conv(x, weight, bias=None, group=1, kernel_shape=None, **geometry):
    strides, before, after, gaps = margins(x, weight.shape[2:], **geometry)
    beyond(before != after, "padding that differs between the ends")
    return getattr(ours, f"conv{x.ndim - 2}d")(x, weight, bias, strides, before, gaps, group)


def conv_transpose(
    x,
    weight,
    bias=None,
    group=1,
    kernel_shape=None,
    output_padding=0,
    output_shape=None,
    **geometry,
):
    beyond(
        "auto_pad" in geometry or (output_shape and not output_padding), "padding found from a size"
    )
    strides, before, _, gaps = margins(x, weight.shape[2:], **geometry)
    extra = ints(np.ones(x.ndim - 2) * output_padding)
    return getattr(ours, f"conv_transpose{x.ndim - 2}d")(
        x, weight, bias, strides, before, extra, group, gaps
    )


def pool(kind):
    def node(
        x, kernel_shape, ceil_mode=0, count_include_pad=0, storage_order=0, outputs=1, **geometry
    ):
        strides, before, after, gaps = margins(x, kernel_shape, **geometry)
        beyond(before != after, "padding that differs between the ends")
        beyond(storage_order, "column-major indices")
        beyond(kind == "avg" and max(gaps) > 1, "dilated averages")
        own = (
            {"dilation": gaps, "return_indices": outputs > 1}
            if kind == "max"
            else {"count_include_pad": bool(count_include_pad)}
        )
        function = getattr(ours, f"{kind}_pool{x.ndim - 2}d")
        return function(x, tuple(kernel_shape), strides, before, ceil_mode=bool(ceil_mode), **own)

    return node


def resize(
    x,
    roi=None,
    scales=None,
    sizes=None,
    *,
    mode="nearest",
    coordinate_transformation_mode="half_pixel",
    axes=None,
    cubic_coeff_a=-0.75,
    exclude_outside=0,
    antialias=0,
    **more,
):
    corners = coordinate_transformation_mode == "align_corners"
    beyond(not corners and coordinate_transformation_mode != "half_pixel", "other coordinates")
    beyond(more, "another rounding, or a size found from the aspect ratio")
    beyond(antialias and not exclude_outside, "antialiasing that repeats the edge")
    given = sizes if scales is None else scales
    target = given[2:] if axes is None else given[np.argsort(axes)]
    if scales is not None:
        # PyTorch's antialiasing, which is Pillow's, differs from this only in widening its filter.
        beyond(exclude_outside and min(target) < 1, "a narrow filter that drops the edge")
        beyond(corners and (target * x.shape[2:] % 1).any(), "corners of a fractional size")
    steps = np.divide(x.shape[2:], target) if scales is None else 1 / target
    if mode == "nearest":
        for n, step in zip(x.shape[2:], steps, strict=True):
            beyond((np.arange(step / 2, n, step) % 1 == 0).any(), "the first of two nearest pixels")
    assert cubic_coeff_a == (-0.5 if exclude_outside else -0.75)
    return ours.interpolate(
        x,
        **{"size" if scales is None else "scale_factor": tuple(target.tolist())},
        mode="nearest-exact" if mode == "nearest" else f"bi{mode}",
        align_corners=corners,
        antialias=bool(exclude_outside),
    )


def grid_sample(x, grid, mode="linear", padding_mode="zeros", align_corners=0):
    mode = mode if mode == "nearest" else f"bi{mode}"
    return ours.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def batch_norm(x, weight, bias, mean, variance, epsilon=1e-5, training_mode=0):
    """ONNX keeps a biased running variance, so in training only the output is compared."""
    return ours.batch_norm(x, mean, variance, weight, bias, bool(training_mode), eps=epsilon)


def recurrent(name, gate_order):
    def node(
        x,
        w,
        r,
        b=None,
        lengths=None,
        h0=None,
        c0=None,
        peepholes=None,
        *,
        hidden_size,
        direction="forward",
        layout=0,
    ):
        beyond(peepholes is not None, "peepholes")

        def reordered(parameter):
            return np.concatenate([np.split(parameter, len(gate_order))[i] for i in gate_order])

        # With equal weights throughout, it makes no difference where the reset gate acts.
        beyond(name == "gru" and np.ptp(r[0]), "a reset gate before the recurrent product")
        time = (layout,) if direction == "reverse" else ()
        y, *states = getattr(ours, name)(
            ours.flip(x, time),
            [reordered(matrix) for pair in zip(w, r, strict=True) for matrix in pair],
            None if b is None else [reordered(half) for both in b for half in np.split(both, 2)],
            bidirectional=direction == "bidirectional",
            batch_first=bool(layout),
        )
        y = ours.flip(y, time).reshape(*y.shape[:2], len(w), hidden_size)
        return [y, *(s.swapaxes(0, 1) for s in states)] if layout else [y.swapaxes(1, 2), *states]

    return node


def cross_entropy(x, target, weight=None, ignore_index=-100, reduction="mean"):
    loss = ours.cross_entropy(x, target, weight, ignore_index=ignore_index, reduction=reduction)
    return [loss, ours.log_softmax(x, 1)]


def attention(
    q, k, v, mask=None, *rest, is_causal=0, scale=None, q_num_heads=0, kv_num_heads=0, **more
):
    more.pop("qk_matmul_output_mode", None)
    beyond(any(x is not None for x in rest), "a cache, or lengths")
    beyond(more.keys() - {"softmax_precision"}, "windows, or a cap on scores")
    if q.ndim == 3:
        heads = (q_num_heads, kv_num_heads, kv_num_heads)
        q, k, v = (
            x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2)
            for x, n in zip((q, k, v), heads, strict=True)
        )
    y = ours.scaled_dot_product_attention(
        q, k, v, mask, 0.0, bool(is_causal), scale=scale, enable_gqa=True
    )
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if q_num_heads else y


def dropout(x, ratio=0.5, training=False, seed=None):
    beyond(training and ratio, "a mask from its own generator")
    return ours.dropout(x, float(ratio), bool(training))


def momentum(rate, count, *tensors, alpha, beta, mode, norm_coefficient):
    params, grads, buffers = map(list, np.split(np.array([*tensors, None], object)[:-1], 3))
    # In its first step ONNX adds the whole gradient to the buffer.
    options = {
        "momentum": alpha,
        "dampening": 1 - beta if count else 0,
        "nesterov": mode == "nesterov",
    }
    return ours.sgd(
        params, grads, buffers, lr=rate.item(), weight_decay=norm_coefficient, step=1, **options
    )


def adam(rate, count, *tensors, alpha, beta, norm_coefficient, epsilon=1e-6):
    lists = map(list, np.split(np.array([*tensors, None], object)[:-1], 4))
    assert count == 0  # ONNX then corrects no bias, as after very many steps
    options = {"betas": (alpha, beta), "eps": epsilon, "weight_decay": norm_coefficient}
    return ours.adam(*lists, lr=rate.item(), step=10**6, **options)


def affine_range(scale, zero, **more):
    beyond(more or scale.size > 1, "a scale for each slice")
    beyond(zero is None or zero.dtype != np.uint8, "another type than uint8")
    return (np.array((level - zero.item()) * scale.item()) for level in (0, 255))


def quantize(x, scale, zero=None, **more):
    low, high = affine_range(scale, zero, **more)
    return ours.quantize(x, low, high, "uint8")[0]


def same(name):
    return lambda *inputs, **attributes: getattr(ours, name)(*inputs, **attributes)


ALIKE = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Expm1 Floor Gelu
Log Log1p MatMul Mul Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Tan
Tanh Where"""
RENAMED = {
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "Not": "logical_not",
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "Less": "lt",
    "LessOrEqual": "le",
    "Clip": "clamp",
    "Identity": "clone",
}


def causal_conv(x, weight, bias=None, state=None, activation="none", dilation=1):
    beyond(dilation != 1, "a dilated causal convolution")
    silu = None if activation == "none" else "silu"
    return ours.causal_conv1d(x, weight[:, 0], bias, None, state, True, activation=silu)


def linear_attention(q, k, v, state=None, decay=None, beta=None, *, q_num_heads, **more):
    """The delta rule is the gated one without decay."""
    beyond(beta is None, "linear attention without the delta rule")
    beyond(not q.shape[1], "linear attention over no steps")
    beyond(q_num_heads != more["kv_num_heads"], "more heads in the query than in the key")
    gates = (*v.shape[:2], more.get("v_num_heads") or q_num_heads)
    beyond(decay is not None and decay.shape != gates, "a decay for each feature")
    q, k = (x.reshape(*x.shape[:2], q_num_heads, -1) for x in (q, k))
    g, beta = (np.broadcast_to(0.0 if x is None else x, gates) for x in (decay, beta))
    options = {"scale": more.get("scale") or None, "output_final_state": True}
    y, last = ours.gated_delta_rule(
        q, k, v.reshape(*gates, -1), g, beta, initial_state=state, **options
    )
    return [y.reshape(v.shape), last]


NODES = {
    **{node: same(node.lower()) for node in ALIKE.split()},
    **{node: same(name) for node, name in RENAMED.items()},
    "Cast": cast,
    "CastLike": lambda x, like, **_: cast(x, onnx.helper.np_dtype_to_tensor_dtype(like.dtype)),
    "LeakyRelu": lambda x, alpha=0.01: ours.leaky_relu(x, alpha),
    "PRelu": prelu,
    "Selu": selu,
    "Swish": lambda x, alpha: ours.div(ours.silu(ours.mul(x, alpha)), alpha),
    "Div": divide,
    "Pow": power,
    "Mod": modulo,
    "Max": folded("maximum"),
    "Min": folded("minimum"),
    "Sum": lambda *inputs: ours.add_n(list(inputs)),
    "ReduceSum": reduction("sum"),
    "ReduceMean": reduction("mean"),
    "ReduceMax": reduction("amax"),
    "ReduceLogSumExp": reduction("logsumexp"),
    "ReduceL1": norm(1),
    "ReduceL2": norm(2),
    "LpNormalization": normalize,
    "GlobalLpPool": lambda x, p=2: ours.vector_norm(x, p, tuple(range(2, x.ndim)), True),
    "CumSum": scan("cumsum"),
    "CumProd": scan("cumprod"),
    "LogCumSumExp": scan("logcumsumexp"),
    "Softmax": lambda x, axis=-1: ours.softmax(x, axis),
    "LogSoftmax": lambda x, axis=-1: ours.log_softmax(x, axis),
    "Reshape": reshape,
    "Flatten": flatten,
    "Squeeze": lambda x, axes: ours.squeeze(x, ints(axes)),
    "Unsqueeze": unsqueeze,
    "Transpose": lambda x, perm=None: ours.permute(x, tuple(perm or range(x.ndim)[::-1])),
    "Slice": sliced,
    "Expand": lambda x, shape: ours.broadcast_like(
        x, np.zeros(np.broadcast_shapes(x.shape, ints(shape)))
    ),
    "Concat": lambda *inputs, axis: ours.cat(list(inputs), axis),
    "Split": split,
    "Gather": gather,
    **onnx_selection.list_nodes(ours),
    "ScatterND": scatter_nd,
    "Pad": pad,
    "DepthToSpace": lambda x, blocksize, mode="DCR": ours.depth_to_space(
        x, blocksize, mode.lower()
    ),
    "SpaceToDepth": lambda x, blocksize, mode="DCR": ours.space_to_depth(
        x, blocksize, mode.lower()
    ),
    "Gemm": gemm,
    "Einsum": einsum,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": pool("max"),
    "AveragePool": pool("avg"),
    "GlobalMaxPool": lambda x: getattr(ours, f"adaptive_max_pool{x.ndim - 2}d")(x, 1),
    "GlobalAveragePool": lambda x: getattr(ours, f"adaptive_avg_pool{x.ndim - 2}d")(x, 1),
    "Resize": resize,
    "Upsample": lambda x, scales, mode: ours.interpolate(x, None, scales[2:].tolist(), mode),
    "GridSample": grid_sample,
    "BatchNormalization": batch_norm,
    "LayerNormalization": lambda x, w, b, axis=-1, epsilon=1e-5: ours.layer_norm(
        x, x.shape[axis:], w, b, epsilon
    ),
    "RMSNormalization": lambda x, w, axis=-1, epsilon=1e-5: ours.rms_norm(
        x, x.shape[axis:], w, epsilon
    ),
    "InstanceNormalization": lambda x, w, b, epsilon=1e-5: ours.instance_norm(
        x, weight=w, bias=b, eps=epsilon
    ),
    "GroupNormalization": lambda x, w, b, num_groups, epsilon=1e-5: ours.group_norm(
        x, num_groups, w, b, epsilon
    ),
    "RNN": recurrent("rnn_tanh", [0]),
    "GRU": recurrent("gru", [1, 0, 2]),
    "LSTM": recurrent("lstm", [0, 2, 3, 1]),
    "SoftmaxCrossEntropyLoss": cross_entropy,
    "Attention": attention,
    "LinearAttention": linear_attention,
    "CausalConvWithState": causal_conv,
    "Dropout": dropout,
    "Momentum": momentum,
    "Adam": adam,
    "QuantizeLinear": quantize,
    "DequantizeLinear": lambda x, scale, zero=None, **more: ours.dequantize(
        x, *affine_range(scale, zero, **more)
    ),
}
