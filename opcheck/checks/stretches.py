"""Finds the stretches under which a short case's answer is that of a long one.

Nothing is declared. The exact reference is run on a stretch of a few hundred entries, so this
works for users' ops too, and for just those options that allow it.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from opcheck.cases.stretching import Stretch, find_axis, find_period, resize_case
from opcheck.cases.views import CONTIGUOUS
from opcheck.checks.trial import list_due_tensors
from opcheck.core.call import Buffer
from opcheck.core.case import UPSTREAM, Case, substitute
from opcheck.core.dtypes import INTEGER_DTYPES, ignore_float_errors
from opcheck.core.result import GRADIENT
from opcheck.reference.arithmetic import EXACT
from opcheck.reference.evaluation import Evaluation
from opcheck.reference.ties.sites import Recorder

# These drop out of sums, out of maxima and softmaxes, and out of minima. They are finite in every
# 16-bit type, so that no contract is against them.
_FILLERS = (0.0, -1024.0, 1024.0)
_TOLERANCE = 1e-11
# Past the blocks of 128 or 256 entries that share a scale.
_TRIAL_LENGTH = 280


def find_stretches(short: Evaluation, case: Case, near: int = _TRIAL_LENGTH) -> list[Stretch]:
    """Return the stretches that together judge the most of a long case, or none if none fits.

    Repeats come first, since they judge every element. They cannot judge the gradient of a weight,
    which is a sum over them, so a spread follows where there is one.

    near: about the length at which the reference is to confirm them.
    """
    size, length = short.op.space.sizes[str(case.long)], case.params[str(case.long)]
    period = find_period(size)
    # Uneven repeats change a mean, which a long sum gets right only within a wider budget.
    trial_length = max(min(near, length) // period - 1, 3) * period + 2 * math.lcm(
        size.multiple, size.step
    )
    medium = resize_case(short.op.space, case, trial_length)
    if length < trial_length or medium is None or _has_sparse_tensors(short):
        return []
    if not case.operands.keys() == medium.operands.keys() == short.inputs.keys():
        return []
    axes = _find_operand_axes(short, medium, period, trial_length)
    if not axes or axes != _find_operand_axes(short, case, period, length):
        return []
    # An operand that grows in some other way, as a pool of pages does, keeps its short form.
    kept = {n: x for n, x in short.case.operands.items() if n not in axes}
    medium = replace(medium, arguments=substitute(medium.arguments, kept))
    plain = Stretch(period, trial_length, axes)
    if repeated := _verify(short, medium, plain):
        has_weights = any(not is_judged(repeated, name) for name in list_due_tensors(short))
        spread = has_weights and _verify(short, medium, replace(plain, is_spread=True))
        found = [repeated, spread or None]
    else:
        spreads = (_verify(short, medium, each) for each in _list_spreads(short, plain))
        fitting = (s for s in spreads if s and _fits_anywhere(short, medium, s))
        found = [next((s for s in fitting if not _is_mean_of_fillers(short, s)), None)]
    return [replace(stretch, length=length) for stretch in found if stretch]


def count_elements(short: Evaluation, stretch: Stretch) -> int:
    """Count the elements of the long call's largest input or output."""
    names = (*short.inputs, *short.outputs)
    return max(math.prod(stretch.grow_shape(name, short.shape(name))) for name in names)


def is_judged(stretch: Stretch, tensor: str) -> bool:
    """False for the gradient of an operand that all repeats share."""
    return stretch.is_spread or tensor in stretch.axes or not tensor.startswith(GRADIENT)


def stretch_inputs(short: Evaluation, stretch: Stretch) -> dict[str, Buffer]:
    case = short.case
    return {
        name: stretch.grow_buffer(
            name,
            buffer,
            case.layouts.get(name.partition(".")[0], CONTIGUOUS),
            stretch.fillers.get(name),
        )
        for name, buffer in short.inputs.items()
    }


def stretch_upstream(short: Evaluation, stretch: Stretch) -> tuple[Buffer | None, ...]:
    layout, filler = short.case.layouts.get(UPSTREAM, CONTIGUOUS), 0 if stretch.is_spread else None
    return tuple(
        buffer and stretch.grow_buffer(name, buffer, layout, filler)
        for name, buffer in zip(short.outputs, short.call.upstream, strict=False)
    )


def _has_sparse_tensors(short: Evaluation) -> bool:
    has_entries = any(buffer.entries for buffer in short.inputs.values())
    return has_entries or bool(short.op.sparse_results(short.case))


def _find_operand_axes(short: Evaluation, long: Case, period: int, length: int) -> dict[str, int]:
    """Return the axis of each operand that grows in step with the size, and of its gradient."""
    axes = {}
    for name, operand in long.operands.items():
        with suppress(ValueError):
            if (axis := find_axis(short.shape(name), operand.shape, period, length)) is not None:
                axes[name] = axes[GRADIENT + name] = axis
    return axes


def _add_output_axes(short: Evaluation, long: Evaluation, stretch: Stretch) -> Stretch:
    found = {
        name: find_axis(short.shape(name), long.shape(name), stretch.period, stretch.length)
        for name in short.outputs
    }
    return replace(
        stretch, axes={**stretch.axes, **{n: a for n, a in found.items() if a is not None}}
    )


def _list_spreads(short: Evaluation, plain: Stretch) -> Iterator[Stretch]:
    """Yield each filler in the data and in the masks, alone and with each operand of indices."""
    roles = {name: operand.role for name, operand in short.case.operands.items()}
    integers = [n for n in roles if roles[n] == "constant" and short.dtype(n) in INTEGER_DTYPES]
    data = [name for name in roles if name in plain.axes and roles[name] == "data"]
    masks = [n for n in roles if n in plain.axes and roles[n] == "constant" and n not in integers]
    # Zeros rank among the data, and tie with each other at a cut that a kernel may put elsewhere.
    order = sorted(_FILLERS, key=lambda x: x == 0) if _picks_among_values(short) else _FILLERS
    choices = [dict.fromkeys(names, x) for names in (data, masks) if names for x in order]
    for fillers in choices if data else [{}, *choices]:
        for indices in ([], *([name] for name in integers)):
            # With neither, only a mean of equal terms would fit, and that is a long sum.
            if fillers or indices:
                yield replace(plain, is_spread=True, fillers=fillers, indices=frozenset(indices))


def _picks_among_values(reference: Evaluation) -> bool:
    reference.run(EXACT, recorder := Recorder(None, None, False), with_gradients=False)
    return recorder.has_picked


@ignore_float_errors
def _verify(short: Evaluation, medium: Case, stretch: Stretch) -> Stretch | None:
    """Return the stretch with the outputs' axes, if the reference gives the short answer on it."""
    try:
        long = Evaluation(short.op, medium, short.seed, given=stretch_inputs(short, stretch))
        if any(_may_be_offsets(short, n) and not _may_be_offsets(long, n) for n in short.inputs):
            return None
        stretch = _add_output_axes(short, long, stretch)
        long.set_upstream(stretch_upstream(short, stretch))
        due = list_due_tensors(short)
        results = [name for name in due if not name.startswith(GRADIENT)]
        if not (stretch.is_spread or stretch.axes.keys() & results):
            return None
        for name in due:
            if not is_judged(stretch, name) or _agree(short, long, stretch, name):
                continue
            stretch = replace(stretch, indices=stretch.indices | {name})
            may_be_index = stretch.is_spread and short.dtype(name) in INTEGER_DTYPES
            if not (may_be_index and name in short.outputs and _agree(short, long, stretch, name)):
                return None
    except Exception:  # repeated offsets or lengths may be no valid call, in any way
        return None
    return stretch


def _fits_anywhere(short: Evaluation, medium: Case, spread: Stretch) -> bool:
    """True if the places do not matter. Where windows share out an axis, some fit by chance."""
    period, last = spread.period, spread.length - 1
    placements = [(0, *range(2, period), last), (0, *range(last - period + 2, last + 1))]
    # Where indices repeat, a filler may be as valid a writer as the entry that comes last.
    if any(short.dtype(name) in INTEGER_DTYPES for name in spread.axes.keys() & short.inputs):
        placements.append(tuple(range(period)))
    others = (replace(spread, given_places=places) for places in placements)
    return all(_verify(short, medium, other) == other for other in others)


@ignore_float_errors
def _is_mean_of_fillers(short: Evaluation, spread: Stretch) -> bool:
    """True if fillers alone give the answer too. They then do not drop out, but make a long sum."""
    filled = {
        name: replace(short.inputs[name], base=np.full_like(short.inputs[name].base, filler))
        for name, filler in spread.fillers.items()
    }
    alone = Evaluation(short.op, short.case, short.seed, given=short.inputs | filled)
    try:
        pairs = [(alone.exact(name), short.exact(name)) for name in short.outputs]
        return bool(filled) and all(np.allclose(*pair, _TOLERANCE, 0) for pair in pairs)
    except Exception:  # fillers alone may be no valid call, as a mask that picks nothing is
        return False


def _may_be_offsets(reference: Evaluation, name: str) -> bool:
    """True for integers in ascending order. A reference may not notice if they lose that."""
    values = reference.inputs[name].view()
    is_list = values.ndim == 1 and reference.case.operands[name].role == "constant"
    return is_list and values.dtype.kind == "i" and bool((np.diff(values) >= 0).all())


def _agree(short: Evaluation, long: Evaluation, stretch: Stretch, name: str) -> bool:
    exact, got = short.exact(name), long.exact(name)
    if stretch.is_spread:
        got = stretch.cut(name, got, stretch.places)
    else:
        exact = stretch.grow(name, exact)
    return np.allclose(got, exact, _TOLERANCE, _TOLERANCE, equal_nan=True)
