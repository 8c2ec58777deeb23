"""Connectionist temporal classification."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from scipy import special

from opcheck.cases.ragged import make_ragged_lengths, poison_padding
from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.arrays import Array
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, arithmetic, as_var, using
from opcheck.reference.primitives.allowances import or_nan, store
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.shapes import gather, pad, stack
from opcheck.reference.primitives.softmax import log_add, log_softmax_vjp

Lengths = Var | Sequence[int]
LOG_ZERO = np.array(-np.inf)


def _choose_lengths(p: Params, longest: int) -> tuple[int, ...]:
    is_ragged = p.lengths == "ragged"
    return make_ragged_lengths(p.batch, longest, 1) if is_ragged else (longest,) * p.batch


def _choose_target_lengths(p: Params, frames: tuple[int, ...]) -> tuple[int, ...]:
    """Give each sample labels for at most half its frames, so that even repeats have a path."""
    wanted = _choose_lengths(p, p.labels)[::-1]
    counts = [min(n, (t + 1) // 2) for n, t in zip(wanted, frames, strict=True)]
    counts[0] = {"empty": 0, "impossible": frames[0] + 1}.get(p.target, counts[0])
    return tuple(counts)


@space(
    steps=Size(7, least=1, most=129),
    batch=Size(3, least=1, most=257),
    classes=Size(5, least=2, most=1025),
    labels=Size(3, most=33),
    blank=Option("first", "last", rare=("middle",)),
    lengths=Option("full", "ragged"),
    target=Option("random", "repeats", "empty", "impossible"),
    reduction=Option("mean", "sum", "none"),
    zero_infinity=Option(False, True),
    # The last form is the one that PyTorch hands to cuDNN.
    form=Option("padded", "concatenated", "tuples", "host_int32"),
    values=("broad", "constant", "nan"),
    invalid={
        "blank": lambda p: {"blank": p.classes},
        "input_too_short": lambda p: {"log_probs": Operand((p.steps - 1, p.batch, p.classes))},
        "batch_size": lambda p: {"log_probs": Operand((p.steps, p.batch + 1, p.classes))},
    },
    bulk=2**14,
    # More states than a block of 256 threads has.
    typical=({"batch": (1,), "labels": (130,), "lengths": ("full",)},),
)
def ctc_cases(p: Params) -> Arguments:
    steps = max(p.steps, 2 * p.labels - 1)  # so that the ladder of labels is climbed in full
    frames = _choose_lengths(p, steps)
    counts = _choose_target_lengths(p, frames)
    blank = {"first": 0, "last": p.classes - 1, "middle": p.classes // 2}[p.blank]
    host = p.form == "host_int32"

    def normalise(values: Array, rng: Generator) -> Array:
        return poison_padding(frames, 0)(special.log_softmax(values, axis=-1), rng)

    def draw_labels(values: Array, rng: Generator) -> Array:
        labels = rng.integers(0, p.classes - 1, values.shape)
        labels += labels >= blank
        if p.target == "repeats":
            labels = labels[..., np.arange(values.shape[-1]) // 3]
        return poison_padding(counts, 1, blank)(labels, rng) if values.ndim == 2 else labels

    def pass_lengths(values: tuple[int, ...]) -> Operand | tuple[int, ...]:
        tensor = Operand((p.batch,), "constant", "int64", prepare=lambda *_: np.array(values))
        return values if host or p.form == "tuples" else tensor

    shape = (sum(counts),) if host or p.form == "concatenated" else (p.batch, max(counts) + 1)
    dtype = "int32" if host else "int64"
    options = {"blank": blank, "reduction": p.reduction, "zero_infinity": p.zero_infinity}
    return {
        "log_probs": Operand((steps, p.batch, p.classes), prepare=normalise),
        "targets": Operand(shape, "constant", dtype, prepare=draw_labels, on_host=host),
        "input_lengths": pass_lengths(frames),
        "target_lengths": pass_lengths(counts),
    } | {name: value for name, value in options.items() if value not in (0, "mean")}


def _project_to_logits(g: Var, log_probs: Var) -> Var:
    """Map the true gradient, and the logits' that PyTorch returns, to the same values."""
    y = np.where(np.isnan(log_probs.exact), 0, log_probs.exact)
    return log_softmax_vjp(g, as_var(special.log_softmax(y, axis=-1)), -1)


def _to_integers(values: Lengths) -> Array:
    return np.array(values.exact if isinstance(values, Var) else values, dtype=int)


def _insert_blanks(targets: Array, counts: Array, blank: int) -> Array:
    """Return each sample's path: its labels, with a blank before, between and after them."""
    if targets.ndim == 1 and len(targets) != counts.sum():
        raise ValueError("the target lengths must add up to the targets")
    rows = targets if targets.ndim == 2 else np.split(targets, np.cumsum(counts)[:-1])
    path = np.full((len(counts), 2 * counts.max() + 1), blank)
    for sample, (row, n) in enumerate(zip(rows, counts, strict=True)):
        path[sample, 1 : 2 * n : 2] = row[:n]
    return path


def _iterate_frames(emitted: Array, live: Array) -> Iterator[int]:
    """Yield the frames. One that repeats the last repeats its rounding errors, which build up."""
    changes = ((emitted[1:] != emitted[:-1]) & live[1:]).any(axis=(1, 2))
    for start, stop in pairwise([0, *np.flatnonzero(changes) + 1, len(emitted)]):
        yield from arithmetic().repeat_dither(range(start, stop))


@op(
    "losses",
    ctc_cases,
    gradient_projections={"log_probs": _project_to_logits},
    not_covered=("unbatched input",),
    rules={"host_bound": ("input_lengths",)},
)
def ctc_loss(
    log_probs: Var,
    targets: Var,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Var:
    """The gradient may be that of the input or, as in PyTorch, that of the logits.

    Both are compared through `log_softmax`. None is judged for a sample whose loss is not finite.
    """
    frames, counts = _to_integers(input_lengths), _to_integers(target_lengths)
    path = _insert_blanks(_to_integers(targets), counts, blank)
    may_skip = path != np.roll(path, 2, axis=1)
    live = np.arange(log_probs.shape[0])[:, None, None] < frames[:, None]
    # Log-probabilities of whole paths are running sums, which 16 bits could not hold.
    with using(arithmetic().in_accumulator):
        emitted = gather(where(live, log_probs, 0.0), path)
        alpha = as_var(np.where(np.arange(path.shape[1]) == 0, np.zeros(path.shape), LOG_ZERO))
        for t in _iterate_frames(emitted.exact[: frames.max()], live[: frames.max()]):
            before = pad(alpha, [(2, 0)], -np.inf)
            ways_in = stack([alpha, before[:, 1:-1], where(may_skip, before[:, :-2], LOG_ZERO)])
            alpha = where(live[t], log_add(ways_in) + emitted[t], alpha)
        ends = gather(pad(alpha, [(1, 0)], -np.inf), 2 * counts[:, None] + np.arange(2))
        losses = -log_add(ends.mT)
    in_path = np.arange(path.shape[1]) <= 2 * counts[:, None]
    repeats = (~may_skip & in_path)[:, 3::2].sum(1)
    impossible, is_nan = counts + repeats > frames, np.isnan(losses.exact)
    losses = store(where(impossible, 0.0 if zero_infinity else np.inf, losses))
    losses = or_nan(losses, is_nan)  # with no path at all, a NaN in the input may or may not show
    # A sample whose loss is not finite has no gradient, in any frame.
    undefined = np.where(is_nan | ~np.isfinite(losses.exact), np.nan, 0)[:, None]
    nans = as_var(undefined + np.zeros(log_probs.shape))
    losses = Var(losses.samples, *losses.vjps, (log_probs, lambda g: nans))
    if reduction == "mean":
        return (losses / np.maximum(counts, 1)).sum() / len(counts)
    return losses.sum() if reduction == "sum" else losses
