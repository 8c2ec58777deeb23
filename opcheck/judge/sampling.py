"""Draws a case's noise samples under one precision, and makes its tensors' budgets from them."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import FORMATS, HALF_DTYPES, NARROW_DTYPES
from opcheck.core.precision import Precision
from opcheck.core.result import GRADIENT
from opcheck.judge.budget import Budget
from opcheck.judge.samples import Summary, add_samples, start_summary

# Every budget has this many noise samples, of which the first half have a shared dither.
BATCH = 8
# A few noise samples underestimate some element's sigma, so a near miss gets this many.
NEAR_MISS_SAMPLES = 32
_SMALL = 4096
# Stands for exact values that take no memory until the last pass of the first batch.
_DROPPED = np.empty(0)

Tensors = Mapping[str, Array]


class Sampler(Protocol):
    def exact(self, tensor: str) -> Array:
        """Return a tensor in float64. In a large case that costs a pass."""

    def draw_samples(self, precision: Precision, slack: float, batch: int, size: int) -> Tensors:
        """Return each tensor's exact value, then `size` noise samples. Repeatable."""


class DeviceSampler(Protocol):
    def draw_sample(self, precision: Precision, slack: float, number: int) -> Tensors:
        """Return each tensor's exact value, then one noise sample. Repeatable."""


class Described(Protocol):
    def dtype(self, tensor: str) -> str: ...

    def packing(self, tensor: str) -> str | None: ...


class Budgets:
    """The budgets of a case's tensors under one precision, by their number of noise samples.

    More samples never change a budget of fewer, so no verdict depends on an earlier one.
    """

    def __init__(self, tensors: Described, dtype: str, precision: Precision, slack: float) -> None:
        self._tensors, self.precision, self._slack = tensors, precision, slack
        self._unit = FORMATS[precision.compute_type(dtype)].unit * slack
        self._is_16_bit = precision.storage_type(dtype) in HALF_DTYPES
        self._budgets: dict[tuple[str, int], Budget] = {}

    def exact(self, name: str) -> Array:
        raise NotImplementedError

    def get(self, name: str, samples: int) -> Budget:
        """Return a tensor's budget from the first so many samples, and keep it."""
        if (name, samples) not in self._budgets:
            self._budgets[name, samples] = self._make_budget(name, self._summarise(name, samples))
        return self._budgets[name, samples]

    def _make_budget(self, name: str, summary: Summary) -> Budget:
        dtype, is_gradient = self._tensors.dtype(name), name.startswith(GRADIENT)
        return Budget(summary, dtype, is_gradient, self._unit, self._is_16_bit)

    def _start(self, name: str, rows: Array, shared: int, exact: Array | None = None) -> Summary:
        dtype = self._tensors.dtype(name)
        codes = dtype if dtype in NARROW_DTYPES else self._tensors.packing(name)
        return start_summary(rows, dtype in FORMATS, shared, exact, codes)

    def _summarise(self, name: str, samples: int) -> Summary:
        raise NotImplementedError


class HostBudgets(Budgets):
    """Draws a batch of samples in each pass, and summarises a tensor once it is asked for."""

    def __init__(
        self, sampler: Sampler, tensors: Described, dtype: str, precision: Precision, slack: float
    ) -> None:
        super().__init__(tensors, dtype, precision, slack)
        self._sampler = sampler
        self._batches = [sampler.draw_samples(precision, slack, 0, BATCH)]

    def exact(self, name: str) -> Array:
        return self._batches[0][name][0, ...]

    def _summarise(self, name: str, samples: int) -> Summary:
        first = self._batches[0]
        if samples == BATCH:
            return self._start(name, first[name], BATCH // 2)
        if len(self._batches) == 1:
            # On small tensors a pass costs the same whatever its number of samples.
            is_small = sum(rows[0].size for rows in first.values()) < _SMALL
            sizes = [samples - BATCH] if is_small else [BATCH] * (samples // BATCH - 1)
            self._batches += [
                self._sampler.draw_samples(self.precision, self._slack, batch, size)
                for batch, size in enumerate(sizes, 1)
            ]
        summary = self.get(name, BATCH).summary
        for batch in self._batches[1:]:
            summary = add_samples(summary, batch[name], len(batch[name]) // 2)
        return summary


class DeviceBudgets(Budgets):
    """Draws one sample in each pass, and folds it into each tensor's summary at once.

    known: the only tensors to summarise, with their exact values. By default all are.
    """

    def __init__(
        self,
        sampler: DeviceSampler,
        tensors: Described,
        dtype: str,
        precision: Precision,
        slack: float,
        known: Tensors | None = None,
    ) -> None:
        super().__init__(tensors, dtype, precision, slack)
        self._sampler = sampler
        first = {
            name: self._start(name, rows, 1, (known or {}).get(name))
            for name, rows in sampler.draw_sample(precision, slack, 0).items()
            if known is None or name in known
        }
        # The summaries by their number of passes: the latest, and those that budgets are made of.
        self._stages = {1: first}
        self._is_shared = bool(known)

    def exact(self, name: str) -> Array:
        summary = self._stages[max(self._stages)][name]
        return self._summarise(name, BATCH).exact if summary.exact is _DROPPED else summary.exact

    def extend(self, name: str, budget: Budget, samples: int) -> Budget:
        """Return a budget from yet more samples. Those are rarely needed, so it is not kept."""
        summaries = {name: budget.summary}
        for number in range(budget.samples, samples):
            summaries = self._add_pass(summaries, number)
        return self._make_budget(name, summaries[name])

    def _summarise(self, name: str, samples: int) -> Summary:
        for drawn in range(max(self._stages), samples):
            if drawn == 1 and not self._is_shared:  # each pass computes the exact values anew
                self._stages[1] = {
                    n: s._replace(exact=_DROPPED) for n, s in self._stages[1].items()
                }
            self._stages[drawn + 1] = self._add_pass(self._stages[drawn], drawn)
            if drawn != BATCH:
                del self._stages[drawn]
        return self._stages[samples][name]

    def _add_pass(self, summaries: Mapping[str, Summary], number: int) -> dict[str, Summary]:
        tensors = self._sampler.draw_sample(self.precision, self._slack, number)
        shared = int(number % BATCH < BATCH // 2)
        if number == BATCH - 1 and not self._is_shared:
            summaries = {
                n: s._replace(exact=tensors[n][0, ...].copy()) for n, s in summaries.items()
            }
        return {name: add_samples(own, tensors[name], shared) for name, own in summaries.items()}
