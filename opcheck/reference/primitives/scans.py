"""Linear recurrences, whose noise covers both a loop over the steps and a chunked algorithm."""

from collections.abc import Callable
from typing import Any
from weakref import ref

import numpy as np

from opcheck.core.arrays import Array, Shape
from opcheck.core.dtypes import zero_nonfinite
from opcheck.reference.engine import Var, arithmetic, as_var, detach, with_output_vjps
from opcheck.reference.primitives.allowances import add_error
from opcheck.reference.primitives.functions import exp
from opcheck.reference.primitives.shapes import concat

# Chunked kernels commonly take this many steps at once.
CHUNK = 64


def scan(log_decay: Var, drive: Var) -> Var:
    """Return all of h[t] = exp(log_decay[t]) * h[t - 1] + drive[t], from h[0] = drive[0].

    A chunked kernel subtracts running sums of `log_decay`, and adds up its gradient from terms
    that cancel. Both cost it accuracy, and so does the rounding of each step's decay.
    """
    biased = bias_decay(log_decay)
    decay = exp(add_error(biased, lambda: _sum_over_chunk(np.abs(log_decay.samples[:1]))))
    # With time leading, each step works on contiguous memory.
    factors, terms = (x.swapaxes(0, 1) for x in np.broadcast_arrays(decay.samples, drive.samples))
    steps = terms.copy()
    for factor, before, current in zip(factors[1:], steps[:-1], steps[1:], strict=True):
        current += factor * before
    samples = arithmetic().store(steps.swapaxes(0, 1))

    def decay_vjp(total: Var) -> Var:
        h = itself()
        return total * concat([as_var(np.zeros((1, *h.shape[1:]))), h[:-1]], 0)

    def cancellation_vjp(total: Var) -> Var:
        def measure_terms() -> Array:
            return np.sqrt(_sum_over_chunk((total.samples[:1] * samples[:1]) ** 2))

        return draw_error(total.shape, measure_terms)

    def scan_backwards(g: Var) -> Var:
        return scan(concat([log_decay[:1], log_decay[:0:-1]], 0), g[::-1])[::-1]

    # The inner node receives each state's whole gradient, which all three operands need.
    inner = Var(samples, (drive, lambda g: g), (decay, decay_vjp), (log_decay, cancellation_vjp))
    states = Var(samples, (inner, scan_backwards))
    itself: Any = ref(states)  # a cycle would keep large arrays alive until a collection
    return states


def bias_decay(log_decay: Var) -> Var:
    """Give all steps one error. A GPU's exp errs to one side near 0, and a scan builds that up."""
    bias = draw_error((1,) * log_decay.ndim, lambda: np.array(1.0))
    return log_decay.with_samples(log_decay.samples + bias.samples)


def invert_unit_lower(strict: Var) -> Var:
    """Return the inverse of the identity plus `strict`, which is zero from its diagonal up."""
    identity = np.eye(strict.shape[-1])
    inverse = Var(np.tril(np.linalg.inv(identity + zero_nonfinite(strict.samples))))
    # Forward substitution computes each element by this sum, and so has its rounding.
    samples = (identity - detach(strict) @ inverse).samples
    return with_output_vjps(samples, (strict, lambda g, y: -(y.mT @ g @ y.mT)))


def _sum_over_chunk(samples: Array) -> Array:
    """Give each step the sum over its chunk and both neighbours. Kernels cut elsewhere."""
    steps = samples.shape[1]
    sums = np.add.reduceat(zero_nonfinite(samples), np.arange(0, steps, CHUNK), axis=1)
    own = sums.copy()
    sums[:, 1:] += own[:, :-1]
    sums[:, :-1] += own[:, 1:]
    return sums.repeat(min(CHUNK, steps), axis=1)[:, :steps]


def draw_error(shape: Shape, scale: Callable[[], Array]) -> Var:
    """Return zeros with the rounding error of terms that are as large as `scale`, and cancel."""
    return add_error(as_var(np.zeros(shape)), scale)
