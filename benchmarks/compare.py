"""Faults caught and false alarms of `opcheck.compare`, beside assert_close on the same inputs.

python -m benchmarks.compare [--device cuda] [--seeds N] [--layer NAME]
"""

import argparse
from collections import Counter
from itertools import product
from time import perf_counter

import torch
from torch.utils._pytree import tree_leaves

import opcheck
from benchmarks.kernels.fused import LAYERS

DTYPES = ("float32", "float16", "bfloat16")


def opcheck_rejects(kernel, reference, inputs, seed):
    try:
        opcheck.compare(kernel, reference, *inputs, seed=seed)
    except opcheck.CheckFailed:
        return True
    return False


def assert_close_rejects(kernel, reference, inputs, seed):
    """As such tests are usually written: against the reference in the same dtype."""

    def results(function):
        outputs = tree_leaves(function(*inputs))
        torch.manual_seed(seed)
        upstream = [torch.randn(y.shape).to(y) for y in outputs]
        return *outputs, *torch.autograd.grad(
            outputs, [x for x in inputs if x.requires_grad], upstream
        )

    try:
        torch.testing.assert_close(results(kernel), results(reference))
    except AssertionError:
        return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--layer", action="append", choices=LAYERS)
    options = parser.parse_args()
    judges = {"opcheck": opcheck_rejects, "assert_close": assert_close_rejects}
    runs, rejected, seconds = Counter(), Counter(), Counter()
    for name, dtype, seed in product(options.layer or LAYERS, DTYPES, range(options.seeds)):
        layer = LAYERS[name]
        inputs = layer.inputs(getattr(torch, dtype), options.device, seed)
        for kind, kernels in (("sound", layer.sound), ("faulty", layer.faulty)):
            runs[kind] += len(kernels)
            for (label, kernel), (judge, rejects) in product(kernels.items(), judges.items()):
                began = perf_counter()
                verdict = rejects(kernel, layer.reference, inputs, seed)
                seconds[judge, kind] += perf_counter() - began
                rejected[judge, kind] += verdict
                if judge == "opcheck" and verdict == (kind == "sound"):
                    print(f"wrong verdict: {name} {label} {dtype} seed {seed}", flush=True)
    for judge in judges:
        print(
            f"{judge}: rejects {rejected[judge, 'faulty']} of {runs['faulty']} faulty runs and "
            f"{rejected[judge, 'sound']} of {runs['sound']} sound ones, which take "
            f"{seconds[judge, 'sound'] / runs['sound']:.3f} s each"
        )


if __name__ == "__main__":
    main()
