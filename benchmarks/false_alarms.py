"""Expected false alarms of the worst z: python -m benchmarks.false_alarms [--chunks N] [--device D]

Sound kernels are judged chunk by chunk against the real noise samples. The tail of z is too rare to
count, so it is extrapolated as c times Student's t, with the least c that covers the observed tail.
A tensor that is over its limit at 8 samples is only redrawn, unless it is a far miss. It is a false
alarm if it is a far miss, or still over at 32.

The last part counts the elements that a ReLU flips in the kernel and in none of the samples.
"""

import argparse
from unittest.mock import patch

import numpy as np
import torch
from scipy import stats

from opcheck.api.torch import dry_runs
from opcheck.api.torch.arguments import CallTemplate
from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.tensors import make_given
from opcheck.core.arrays import to_host
from opcheck.core.precision import Precision
from opcheck.core.torch.array import wrap
from opcheck.judge.limits import FAR_MISS, GROWS_PAST, WORST_LIMIT, find_worst_limit
from opcheck.judge.sampling import BATCH, NEAR_MISS_SAMPLES, DeviceBudgets
from opcheck.reference.evaluation import Evaluation

SIDE = 512
PRODUCTION = 500_000_000
# The fit covers the k-th greatest z for each of these k.
RANKS = np.array([10, 30, 100, 300, 1000])


def chain(x, y):
    return x * torch.sigmoid(x * 1.7) * y - y * y


def add_in_order(x, y):
    """Multiply with one running float32 sum for each element, as a plain kernel does."""
    total = torch.zeros_like(x)
    for column, row in zip(x.T, y, strict=True):
        total.addcmul_(column[:, None], row)
    return total


def gate(x, y):
    return torch.where(x * 1.1 - y > 0, y, 0)


# The reference, the kernel and the dtype.
KERNELS = {
    "one rounding": (torch.mul, torch.mul, torch.bfloat16),
    "unfused chain": (chain, chain, torch.bfloat16),
    "product": (torch.matmul, add_in_order, torch.float32),
}


def make_chunk(reference, kernel, dtype, device, seed):
    """Return the budgets of one chunk, its output's name, and the kernel's answer."""
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(SIDE, SIDE, generator=generator).to(device, dtype) for _ in range(2)]
    template, place = CallTemplate(lambda x, y: reference(x, y), inputs, {}), inputs[0].device
    given = {name: make_given(name, x, place) for name, x in template.tensors.items()}
    with patch.object(dry_runs, "LARGE_ELEMENTS", 0):
        compared = TorchReference(template.wrap(lambda x, y: reference(x, y)), given, place)
        op = compared.make_op("chunk", (compared.dtype,))
        oracle = Evaluation(op, op.space.make_case("chunk", compared.dtype, {}), seed)
    budgets = DeviceBudgets(oracle, oracle, compared.dtype, Precision(), 1)
    return budgets, oracle.outputs[0], wrap(kernel(*inputs))


def find_greatest_z(row, options):
    """Return the greatest values of z in descending order, by the number of samples."""
    greatest = {BATCH: np.empty(0), NEAR_MISS_SAMPLES: np.empty(0)}
    for seed in range(options.chunks):
        budgets, name, got = make_chunk(*row, options.device, seed)
        for samples, before in greatest.items():
            z = to_host(budgets.get(name, samples).compute_shares(got)).ravel() * WORST_LIMIT
            greatest[samples] = np.sort(np.concatenate([before, z]))[::-1][: RANKS.max()]
    return greatest


def report_tail(label, greatest, elements):
    """`greatest` is None for the worst case, in which a kernel is as noisy as the samples."""
    scales = dict.fromkeys((BATCH, NEAR_MISS_SAMPLES), 1)
    for samples, z in (greatest or {}).items():
        scales[samples] = max(z[RANKS - 1] / stats.t.isf(RANKS / elements / 2, samples))
        print(f"{label}, {samples} samples: worst z {z[0]:.1f}, c = {scales[samples]:.2f}")

    def expect(size, limited_as, samples, factor=1):
        limit = find_worst_limit(limited_as, samples) * factor
        return size * 2 * stats.t.sf(limit / scales[samples], samples)

    for words, *sizes in [
        ("2**22", GROWS_PAST, GROWS_PAST),
        ("500M, fixed limits", PRODUCTION, GROWS_PAST),
        ("500M, grown limits", PRODUCTION, PRODUCTION),
    ]:
        alarms = expect(*sizes, BATCH, FAR_MISS) + expect(*sizes, NEAR_MISS_SAMPLES)
        print(f"  {words:20} redraws {expect(*sizes, BATCH):8.2g}   false alarms {alarms:8.2g}")


def report_branches(options):
    misses = dict.fromkeys((1, 4, BATCH, 16, NEAR_MISS_SAMPLES), 0)
    for seed in range(options.chunks):
        budgets, name, got = make_chunk(gate, gate, torch.bfloat16, options.device, seed)
        budget = budgets.get(name, 1)
        for samples in misses:
            budget = budgets.extend(name, budget, samples)
            misses[samples] += np.count_nonzero(budget.compute_shares(got) > 1)
    print("branches, elements over the limit by the number of samples:", misses)
    rate = (misses[BATCH] / misses[4]) ** (1 / (BATCH - 4))
    start = misses[4] * PRODUCTION / (options.chunks * SIDE**2)
    left = (f"{start * rate ** (samples - 4):.2g} at {samples}" for samples in (8, 32, 64, 128))
    print(f"  each sample leaves {rate:.2f} of them, so 500M elements keep", ", ".join(left))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=16, help=f"each has {SIDE**2} elements")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    elements = options.chunks * SIDE**2
    for label, row in KERNELS.items():
        report_tail(label, find_greatest_z(row, options), elements)
    print("a kernel as noisy as the samples: c = 1")
    report_tail("", None, elements)
    report_branches(options)


if __name__ == "__main__":
    main()
