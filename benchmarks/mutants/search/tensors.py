"""Calls of pointwise ops, reductions, moves, indexing and products."""

import math
from typing import Any

import numpy as np

from benchmarks.mutants.search.calls import Arguments, generates
from benchmarks.mutants.search.fuzz import Fuzz

_STEPS = "sign floor ceil trunc round round_half_away logical_not clone"
_PREDICATES = "eq ne lt le gt ge logical_and logical_or logical_xor"
_DOMAINS: dict[str, Any] = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10"), abs),
    **dict.fromkeys(("asin", "acos", "atanh", "erfinv"), np.tanh),
    "acosh": lambda x: 1 + abs(x),
}


@generates(f"""{_STEPS} {" ".join(_DOMAINS)} abs neg square exp reciprocal expm1 log1p sin cos tan
    atan sinh cosh tanh asinh deg2rad rad2deg erf lgamma cbrt rcbrt gamma relu selu sigmoid silu
    softsign leaky_relu elu gelu softplus smooth_l1 cast""")
def unary(f: Fuzz, op: str) -> Arguments:
    f.is_elementwise, f.is_exact = True, op in _STEPS.split()
    domain = _DOMAINS[op] if op in _DOMAINS and f.chance(0.8) else np.asarray
    options = {
        "leaky_relu": {"negative_slope": f.pick(0.25, -0.5, 2.0, 0.0)},
        "elu": {"alpha": f.pick(0.5, 2.0, -1.0)},
        "gelu": {"approximate": "tanh"},
        "softplus": {"beta": f.pick(0.5, 2.0, 8.0, -1.0), "threshold": f.pick(1.0, 5.0, 40.0)},
        "smooth_l1": {"beta": f.pick(0.25, 3.0)},
    }
    arguments = {"input": f.tensor(f.shape(), domain), **f.options(**options.get(op, {}))}
    if op == "cast":
        f.upstream_dtype = arguments["dtype"] = f.pick("float16", "bfloat16", "float32", "float64")
    return arguments


@generates(f"{_PREDICATES} add sub mul div pow remainder maximum minimum hypot where")
def binary(f: Fuzz, op: str) -> Arguments:
    shape, f.is_exact = f.shape(), op in _PREDICATES.split()
    shapes = f.pick((shape, f.broadcast(shape)), (f.broadcast(shape), shape))
    f.is_elementwise = shapes[0] == shapes[1]
    x, y = (
        f.tensor(shapes[0], abs if op == "pow" and f.chance() else np.asarray),
        f.tensor(shapes[1]),
    )
    if op == "pow":
        return {"input": x, "exponent": f.pick(y, y, 2, 3, 0.5, -1, 0, 1, -2.5)}
    arguments = {"input": x, "other": y}
    if op == "where":
        return {"condition": f.tensor(f.broadcast(shape), dtype="bool"), **arguments}
    if op == "div":
        arguments |= f.options(rounding_mode=f.pick("floor", "trunc"))
    is_sum = op in ("add", "sub") and f.dtype != "bool"
    return arguments | (f.options(alpha=f.pick(2, -3, 0)) if is_sum else {})


@generates("clamp")
def clamp(f: Fuzz, op: str) -> Arguments:
    shape, by_tensors = f.shape(), f.chance()
    ends = f.pick(["min"], ["max"], ["min", "max"])
    bounds = {e: f.tensor(f.broadcast(shape)) if by_tensors else f.between(-2, 2) for e in ends}
    return {"input": f.tensor(shape), **bounds}


@generates("prelu")
def prelu(f: Fuzz, op: str) -> Arguments:
    shape = f.shape(2)
    return {"input": f.tensor(shape), "weight": f.tensor((f.pick(1, shape[1]),))}


@generates("sum mean amax var logsumexp vector_norm")
def reduction(f: Fuzz, op: str) -> Arguments:
    shape = f.shape(high=5)
    axes = f.random.sample(range(len(shape)), f.between(min(len(shape), 1), len(shape)))
    dim = f.axis(len(shape)) if f.chance() or not axes else tuple(axes)
    arguments: Arguments = {"x" if op == "vector_norm" else "input": f.tensor(shape)}
    arguments |= {"dim": dim} if op == "logsumexp" or f.chance(0.8) else {}
    if op == "var":
        arguments |= f.options(correction=f.pick(0, 2, 0.5))
    if op == "vector_norm":
        arguments |= f.options(ord=f.pick(0, 1, 3, 1.5, 0.5, -1, math.inf, -math.inf))
    return arguments | f.options(keepdim=True)


@generates("softmax log_softmax cumsum cumprod logcumsumexp topk sort")
def along_an_axis(f: Fuzz, op: str) -> Arguments:
    shape = f.shape()
    near_one = op == "cumprod" and f.chance()
    x = f.tensor(shape, (lambda x: 1 + x / 64) if near_one else np.asarray)
    arguments = {"input": x, "dim": (dim := f.pick(-1, f.axis(len(shape))))}
    if op == "topk":
        arguments |= {"k": f.up_to(shape[dim] if shape else 1), **f.options(largest=False)}
    if op == "sort":
        arguments |= f.options(descending=True, stable=True)
        f.is_exact = "stable" in arguments
    if op in ("topk", "sort") and dim == -1:
        del arguments["dim"]
    return arguments


@generates("flip permute pad cat index_select index_add")
def move(f: Fuzz, op: str) -> Arguments:
    shape, f.is_exact = f.shape(1, cost=2, least=1), op != "index_add"
    rank, dim, x = len(shape), f.between(0, len(shape) - 1), f.tensor(shape)
    count = f.up_to(f.elements * shape[dim] / math.prod(shape))
    other = (*shape[:dim], count, *shape[dim + 1 :])
    if op in ("flip", "permute"):
        taken = rank if op == "permute" else f.between(1, rank)
        return {"input": x, "dims": tuple(f.random.sample(range(rank), taken))}
    if op == "cat":
        return {"tensors": [x, f.tensor(other)], "dim": dim}
    if op == "pad":
        mode = f.pick("constant", "reflect", "replicate", "circular")
        shape = f.sizes(f.between(3, 5), 8, least=2)
        widths = tuple(f.between(0, n - 1) for n in shape[:1:-1] for _ in range(2))
        return {"input": f.tensor(shape), "pad": widths, "mode": mode}
    arguments = {"input": x, "dim": dim, "index": f.indices((count,), shape[dim])}
    if op == "index_add":
        arguments |= {"source": f.tensor(other), **f.options(alpha=f.pick(2, -3))}
    return arguments


@generates("scatter scatter_reduce")
def scatter(f: Fuzz, op: str) -> Arguments:
    shape = f.shape(1, least=1)
    dim, places = f.axis(len(shape)), [f.pick(n, f.between(1, n)) for n in shape]
    if op == "scatter":  # of writers that meet, any may win
        index = np.argsort(f.numbers.random(shape), dim)[tuple(map(slice, places))]
    else:
        places[dim] = f.up_to(3 * shape[dim])
        index = f.integers(tuple(places), shape[dim])
    source = f.tensor(tuple(n + f.pick(0, 0, 0, 2) * (not f.has_gradients) for n in places))
    arguments = {"input": f.tensor(shape), "dim": dim, "index": f.place(index, "int64")}
    if op == "scatter":
        return arguments | {"src": f.pick(source, source, 1.5)}
    how = f.pick("sum", "prod", "mean", "amax", "amin")
    return arguments | {"src": source, "reduce": how, **f.options(include_self=False)}


@generates("index_put")
def index_put(f: Fuzz, op: str) -> Arguments:
    shape, options = f.shape(1, least=1), f.options(accumulate=True)
    taken = f.between(1, len(shape))
    count = f.up_to(places := math.prod(shape[:taken]))
    flat = f.integers((count,), places) if options else f.numbers.permutation(places)[:count]
    axes = zip(np.unravel_index(flat, shape[:taken]), shape, strict=False)
    indices = [f.place(index - n * f.chance(0.2), "int64") for index, n in axes]
    values = f.tensor(f.broadcast((count, *shape[taken:])))
    return {"input": f.tensor(shape), "indices": indices, "values": values, **options}


@generates("embedding embedding_bag")
def lookup(f: Fuzz, op: str) -> Arguments:
    count, width = f.sizes(2)
    rows, kind = f.up_to(f.elements / width), f.pick("int64", "int32")
    shape = f.pick((count,), (-(-count // 3), 3))
    options = f.options(padding_idx=f.between(-rows, rows - 1))
    if f.chance(0.15):
        options |= {"max_norm": f.pick(0.5, 4.0), **f.options(norm_type=f.pick(1.0, 3.0))}
    weight = f.tensor((rows, width), is_state="max_norm" in options)
    arguments = {"input": f.indices(shape, rows, kind), "weight": weight, **options}
    if op == "embedding":
        return arguments | f.options(scale_grad_by_freq=True)
    arguments |= f.options(mode=f.pick("sum", "max"))
    if arguments.get("mode") == "sum" and f.chance():
        arguments["per_sample_weights"] = f.tensor(shape)
    if len(shape) == 1:
        bounds, has_last = f.bounds(count, f.up_to(min(count, 64))), f.chance()
        offsets = f.place(bounds if has_last else bounds[:-1], kind)
        arguments |= {"offsets": offsets, "include_last_offset": has_last}
    return arguments


def size_product(f: Fuzz) -> tuple[int, ...]:
    """Rows, columns and depth. A product is cheap for its elements, so each may be longer."""
    while True:
        m, n, k = f.sizes(3, cost=1 / 16, least=0)
        if max(m * n, m * k, n * k) <= 2 * f.elements:
            return m, n, k


@generates("matmul linear")
def product(f: Fuzz, op: str) -> Arguments:
    batch = tuple(f.between(1, 3) for _ in range(f.pick(0, 0, 0, 1, 2)))
    m, n, k = size_product(f)
    left = f.tensor((k,) if f.chance(0.1) else (*f.broadcast(batch), m, k))
    if op == "linear":
        return {"input": left, "weight": f.tensor((n, k)), **f.options(bias=f.tensor((n,)))}
    right = (k,) if f.chance(0.1) else (*f.broadcast(batch), k, n)
    return {"input": left, "other": f.tensor(right)}
