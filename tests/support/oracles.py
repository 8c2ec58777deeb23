"""An oracle whose samples are the same in batches on the host and one by one on a device."""

import weakref

import numpy as np

from opcheck.core.dtypes import FORMATS
from opcheck.judge.verdict import Judge


def round_with_dither(exact, dtype, number, coarser=1):
    rng = np.random.default_rng(number)
    dither = rng.uniform(-0.5, 0.5, () if number % 8 < 4 else exact.shape)
    step = FORMATS[dtype].ulp(exact) * coarser
    with np.errstate(all="ignore"):
        noisy = (np.rint(exact / step + dither) - dither) * step
    return np.where(np.isfinite(exact) & (exact != 0), noisy, exact)


class FakeOracle:
    """Has one tensor. `sample(number, slack)` gives a noise sample, or None if nothing rounds."""

    def __init__(self, name, exact, dtype, sample, device=None, rows=np.float64, before=None):
        self.name, self.values, self.own_dtype, self.sample = name, exact, dtype, sample
        self.device, self.rows, self.before = device, rows, before
        self.has_branches = self.has_float8_products = False
        self.has_float_operands = self.has_quantised = False
        self.passes, self._last = 0, lambda: None

    def make_judge(self):
        return Judge(self, self.own_dtype)

    def dtype(self, tensor):
        return self.own_dtype

    def packing(self, tensor):
        return None

    def exact(self, tensor):
        if self.device is None:
            return self.values
        self.passes += 1
        return self.device.put(self.values)

    def initial_value(self, tensor):
        return self.before

    def match_ties(self, *arguments):
        return None

    def draw_samples(self, precision, slack, batch, size):
        numbers = sorted(range(8 * batch, 8 * batch + size), key=lambda number: number % 8 >= 4)
        return {self.name: self._stack(numbers, slack).astype(np.float64)}

    def draw_sample(self, precision, slack, number):
        assert self._last() is None, "the rows of the pass before are still alive"
        rows = self._stack([number], slack)
        self.passes, self._last = self.passes + 1, weakref.ref(rows)
        return {self.name: self.device.put(rows)}

    def _stack(self, numbers, slack):
        samples = [self.sample(number, slack) for number in numbers]
        return np.array([self.values, *(x for x in samples if x is not None)], self.rows)
