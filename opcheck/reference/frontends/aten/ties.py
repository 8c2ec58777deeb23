"""Sites for the ATen calls that pick among values."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcheck.core.dtypes import Array
from opcheck.reference.frontends.aten.operation import Operation, Samples
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage
from opcheck.reference.primitives.windows import adaptive_windows, sliding_windows, tap_places
from opcheck.reference.ties.candidates import Candidates, find_ties, finite_keys, list_candidates
from opcheck.reference.ties.sites import Recorder, Site


class Sites:
    """Records the sites of a forward pass, and imposes the recorder's choices on them."""

    def __init__(self, recorder: Recorder, shadows: ShadowStorage) -> None:
        self._recorder, self._shadows = recorder, shadows
        self._unhooked: list[tuple[Site, Tensor, list[Any]]] = []

    def record(self, call: Operation) -> Site | None:
        """Return the call's site, unless it has nothing to choose among."""
        current, has_gradient = self._recorder, any(x.requires_grad for x in call.tensors)
        name = call.function.overloadpacket.__name__
        has_index = name.startswith("arg") or len(call.results) == 2
        describe = _DESCRIBERS.get(name)
        if not (describe and (has_index or has_gradient) and call.tensors[0].numel()):
            return None
        if not call.results[0].numel() or (describe is _elementwise and not call.tensors[1:]):
            return None
        current.advance()
        candidates = describe(
            call, [self._shadows.samples(x).numpy() for x in call.tensors], current
        )
        return current.add(candidates, has_index, has_gradient and call.name[:3] != "arg")

    def impose(self, site: Site | None, call: Operation, samples: Samples) -> Samples:
        """Return the lanes of the call's results under the imposed choices."""
        if not (site and site.has_index):
            return samples
        if not self._recorder.choices:
            site.wanted = samples[-1][0].numpy().ravel()[site.candidates.output].astype(int)
            self._recorder.has_flipped |= not bool((samples[-1] == samples[-1][:1]).all())
            return samples
        indices = torch.from_numpy(self._recorder.indices(site)).reshape(-1, *samples[-1].shape[1:])
        if site.candidates.required is None:
            return [*samples[:-1], indices]
        # Values in any order are in that of their indices.
        source = self._shadows.samples(call.tensors[0])
        axis = _arguments(call)["dim"] % call.tensors[0].ndim + 1
        return [torch.take_along_dim(source, indices.long(), axis), indices]

    def await_node(self, site: Site | None, call: Operation, result: Tensor) -> None:
        """Autograd gives the result its node only once the call has returned."""
        if site and self._recorder.choices and len(site.edges.member):
            self._unhooked.append((site, result, call.tensors))

    def hook_nodes(self) -> None:
        """Make the backward passes of the calls so far use the imposed shares."""
        for site, result, operands in self._unhooked:
            if result.grad_fn is not None:
                _Redirection(site, operands, self._recorder, self._shadows).attach(result.grad_fn)
        self._unhooked.clear()


class _Redirection:
    """Takes the gradients of tied results from a node, and sends them along their edges."""

    def __init__(
        self, site: Site, operands: list[Tensor], recorder: Recorder, shadows: ShadowStorage
    ) -> None:
        assert recorder.choices
        self._site, self._shadows = site, shadows
        self._operands = [(x.numel(), x.requires_grad) for x in operands]
        self._shares = recorder.choices.shares(site)
        self._pushes = recorder.choices.pushes.get(site.number)
        self._outputs = site.candidates.output[site.edges.position]
        self._upstream: Tensor | None = None

    def attach(self, node: Any) -> None:
        node.register_prehook(self._withhold)
        node.register_hook(self._hand_on)

    def _withhold(self, upstream: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        self._upstream = g = upstream[0]
        if g is None:
            return upstream
        is_tied = np.zeros(g.numel(), bool)
        is_tied[self._outputs] = True
        return g.masked_fill(torch.from_numpy(is_tied.reshape(g.shape)), 0), *upstream[1:]

    def _hand_on(self, found: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        site, g, self._upstream = self._site, self._upstream, None
        if g is None:
            return found
        flows = g.reshape(-1)[torch.from_numpy(self._outputs)] * self._constant(
            self._shares[None], g
        )
        if site.upstream is None:
            site.upstream = self._shadows.samples(g)[0].numpy().flatten()
            flows = flows if self._pushes is None else flows + self._constant(self._pushes, g)
        places, gradients, start = site.candidates.place[site.edges.member], list(found), 0
        slots = (slot for slot, gradient in enumerate(found) if gradient is not None)
        for size, requires_grad in self._operands:
            if requires_grad and (slot := next(slots, None)) is not None:
                own, gradient = (
                    np.flatnonzero((start <= places) & (places < start + size)),
                    found[slot],
                )
                assert gradient is not None
                index, terms = torch.from_numpy(places[own] - start), flows[torch.from_numpy(own)]
                total = gradient.reshape(-1).index_add(0, index, terms.to(gradient.dtype))
                gradients[slot] = total.reshape(gradient.shape)
            start += size
        return tuple(gradients)

    def _constant(self, values: Array, like: Tensor) -> Tensor:
        """A tensor of the gradient's type that keeps these float64 lanes."""
        with torch._C._DisableTorchDispatch():
            samples = torch.from_numpy(values)
            return self._shadows.made(samples[0], like.dtype, samples, is_tested=False)


def _arguments(call: Operation) -> dict[str, Any]:
    schema = call.function._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, call.args, strict=False)}
    return {argument.name: argument.default_value for argument in schema} | given | call.kwargs


def _in_rows(x: Array, axes: list[int], leading: int = 0) -> Array:
    """Make a row of the elements along these axes. Leading axes, as that of the lanes, stay."""
    moved = np.moveaxis(x, [axis + leading for axis in axes], range(-len(axes), 0))
    return moved.reshape(*x.shape[:leading], -1, math.prod(x.shape[a + leading] for a in axes))


def _rows_of(call: Operation, samples: Array) -> tuple[Array, Array, list[int]]:
    """Return the operand's lanes and flat places in rows along the call's axes, and those axes."""
    dim, ndim = _arguments(call).get("dim"), samples.ndim - 1
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    axes = sorted(axis % ndim for axis in dims) if ndim else []
    return _in_rows(samples, axes, 1), _in_rows(_places(samples.shape[1:]), axes), axes


def _places(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)


def _along_axes(call: Operation, operands: list[Array], recorder: Recorder) -> Candidates:
    samples, places, _ = _rows_of(call, operands[0])
    values, margin, _ = recorder.measure(samples)
    result = call.results[0].numpy().ravel()
    if call.name.startswith("arg"):
        result = np.take_along_axis(values, result[:, None], 1)[:, 0]
    hits, span = find_ties(values, margin, result, np.array(True)), values.shape[1]
    return list_candidates(hits, places, np.arange(span), span, result == result, values)


def _pooled(call: Operation, operands: list[Array], recorder: Recorder) -> Candidates:
    given, samples = _arguments(call), operands[0]
    extents = samples.shape[-3 if "3d" in call.name else -2 :]
    if "adaptive" in call.name:
        windows = adaptive_windows(extents, tuple(given["output_size"]))
    else:
        options = (given[name] for name in ("kernel_size", "stride", "padding", "dilation"))
        per_axis = [tuple(x) * (len(extents) if len(x) == 1 else 1) for x in options]
        windows = sliding_windows(extents, given["ceil_mode"], *per_axis)
    labels, real = tap_places(extents, windows)
    span = math.prod(extents)
    labels, planes = np.where(real, labels, 0), samples.reshape(len(samples), -1, span)
    values, margin, _ = recorder.measure(planes)
    result = call.results[0].numpy().reshape(-1, *labels.shape[:-1])
    hits = find_ties(values[:, labels], margin[:, labels] if margin.ndim else margin, result, real)
    places = _places(values.shape)[:, labels]
    return list_candidates(hits, places, labels, span, result == result, values[:, labels])


def _elementwise(call: Operation, operands: list[Array], recorder: Recorder) -> Candidates:
    result = call.results[0].numpy()
    count, start, columns, places = max(map(len, operands)), 0, [], []
    for x, samples in zip(call.tensors, operands, strict=True):
        ranked = samples.reshape(len(samples), *[1] * (result.ndim - x.ndim), *x.shape)
        columns.append(np.broadcast_to(ranked, (count, *result.shape)))
        own = start + _places(x.shape) if x.requires_grad else -1
        places.append(np.broadcast_to(own, result.shape))
        start += x.numel()
    values, margin, _ = recorder.measure(np.stack(columns, -1))
    hits, splits = find_ties(values, margin, result, np.array(True)), result == result
    if len(operands) == 3:  # where the bounds meet or cross, PyTorch's convention stands
        splits &= values[..., 1] < values[..., 2]
    labels = np.arange(len(operands))
    return list_candidates(hits, np.stack(places, -1), labels, len(labels), splits, values)


def _scattered(call: Operation, operands: list[Array], recorder: Recorder) -> Candidates:
    """Each result picks among the terms that are sent to it. Its own first value may be one."""
    given, result, (own, index, terms) = _arguments(call), call.results[0].numpy(), operands
    at: list[Any] = list(np.indices(index.shape[1:]))
    sources = own[0].size + index[0].size + _places(terms.shape[1:])[tuple(at)].ravel()
    samples = terms[(slice(None), *at)].reshape(len(terms), -1)
    if at:
        at[given["dim"]] = index[0].astype(int)
    targets = np.ravel(_places(result.shape)[tuple(at)])
    if given["include_self"]:
        sources, targets = (np.append(np.arange(result.size), x) for x in (sources, targets))
        parts, most = (own.reshape(len(own), -1), samples), max(len(own), len(samples))
        samples = np.hstack([np.broadcast_to(x, (most, x.shape[1])) for x in parts])
    values, margin, _ = recorder.measure(samples)
    best = result.ravel()[targets]
    hits = np.flatnonzero((values == best) | (np.abs(values - best) <= 2 * margin))
    hits = hits[np.argsort(targets[hits], kind="stable")]
    count = np.bincount(targets[hits], minlength=result.size)
    is_live = np.repeat([x.requires_grad for x in call.tensors], [x.numel() for x in call.tensors])
    return Candidates(
        row=targets[hits],
        label=hits,
        place=np.where(is_live[sources[hits]], sources[hits], -1),
        start=count.cumsum() - count,
        count=count,
        output=np.arange(result.size),
        splits=count > 1,
        span=len(values),
        value=values[hits],
    )


def _running(call: Operation, operands: list[Array], recorder: Recorder) -> Candidates:
    """The members are the elements that tie with the running extreme when they come."""
    samples, places, _ = _rows_of(call, operands[0])
    values, margin, _ = recorder.measure(samples)
    keys = finite_keys(values if call.name == "cummax" else -values)
    least = np.maximum.accumulate(keys - margin, 1)
    is_member = keys + margin >= least
    first = _search_rows(np.maximum.accumulate(keys + margin, 1), least, "left")
    ends = is_member.cumsum().reshape(keys.shape)
    start = np.take_along_axis(ends, first, 1) - 1
    row, label = np.nonzero(is_member)
    return Candidates(
        row=row,
        label=label,
        place=places[is_member],
        start=start.ravel(),
        count=(ends - start).ravel(),
        output=places.ravel(),
        splits=~np.logical_or.accumulate(np.isnan(values), 1).ravel(),
        span=keys.shape[1],
        value=values[is_member],
    )


def _sorted(call: Operation, operands: list[Array], recorder: Recorder) -> Candidates:
    """The members are all elements, in their exact order."""
    given, (samples, places, axes) = _arguments(call), _rows_of(call, operands[0])
    values, margin, rounded = recorder.measure(samples)
    keys = finite_keys(values) * (-1 if given.get("descending") or given.get("largest") else 1)
    (rows, span), order = keys.shape, np.argsort(keys, axis=1, kind="stable")
    keys, margin, rounded, values, places = (
        np.take_along_axis(np.broadcast_to(x, keys.shape), order, 1)
        for x in (keys, margin, finite_keys(rounded), values, places)
    )
    # Whatever the rounding, the p-th value lies between the p-th least low and high ends.
    low, high = keys - margin, keys + margin
    start = _search_rows(np.maximum.accumulate(high, 1), np.sort(low), "left")
    end = _search_rows(np.minimum.accumulate(low[:, ::-1], 1)[:, ::-1], np.sort(high), "right")
    twin = None
    if given.get("stable"):
        # Equal values that a replay rounds alike were computed alike, so they tie in a kernel too.
        is_new = np.ones(keys.shape, bool)
        is_new[:, 1:] = (np.diff(keys) != 0) | (np.diff(rounded) != 0)
        twin = is_new.cumsum().reshape(keys.shape)
        alone = np.take_along_axis(twin, start, 1) == np.take_along_axis(twin, end - 1, 1)
        start, end = (
            np.where(alone, np.arange(span), start),
            np.where(alone, np.arange(span) + 1, end),
        )
    k = int(given.get("k") or span)
    found = Candidates(
        row=np.arange(rows).repeat(span),
        label=order.ravel(),
        place=places.ravel(),
        start=(start[:, :k] + np.arange(rows)[:, None] * span).ravel(),
        count=(end - start)[:, :k].ravel(),
        output=_in_rows(_places(call.results[0].shape), axes).ravel(),
        splits=~np.isnan(values[:, :k]).ravel(),
        span=span,
        value=values.ravel(),
        width=k,
        twin=None if twin is None else twin.ravel(),
    )
    if given.get("sorted", True) or k == 1:
        return found
    return replace(found, required=start[:, k] if k < span else np.full(rows, k))


def _search_rows(ascending: Array, wanted: Array, side: str) -> Array:
    tensors = (torch.from_numpy(x.copy()) for x in (ascending, wanted))
    return torch.searchsorted(*tensors, side=side).numpy()


_DESCRIBERS = {
    **dict.fromkeys(("amax", "amin", "max", "min", "argmax", "argmin"), _along_axes),
    **dict.fromkeys(("kthvalue", "median", "nanmedian"), _along_axes),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), _elementwise),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _elementwise),
    "scatter_reduce": _scattered,
    **dict.fromkeys(("topk", "sort"), _sorted),
    **dict.fromkeys(("cummax", "cummin"), _running),
    **dict.fromkeys(("max_pool2d_with_indices", "max_pool3d_with_indices"), _pooled),
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_max_pool3d"), _pooled),
}
