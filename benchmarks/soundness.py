"""Counts false alarms and missed faults: python -m benchmarks.soundness [--seeds N] [--device D]

Beside each kernel's verdict stands that of torch.testing.assert_close on the same cases.
"""

import argparse
import os
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import opcheck
from benchmarks.kernels import faulty, faulty_layers
from benchmarks.kernels.faulty import one_percent_off
from benchmarks.kernels.natives import FLOAT64_FAULTS, TORCH_FUNCTIONS
from benchmarks.kernels.parts import Kernel, rounded_once
from benchmarks.kernels.sound import sound_kernels
from benchmarks.peer import assert_close_rejects
from opcheck.checks import CHECKS
from opcheck.dtypes import FLOATS
from opcheck.reference.ops import OPS
from opcheck.report.known import excused
from opcheck.result import Result

FAULTS, SOUND = faulty.FAULTS | faulty_layers.FAULTY_LAYERS, sound_kernels()
NO_SLOPE = ("sign", "floor", "ceil", "trunc", "round", "zeros_like", "ones_like")
ROUNDED, OTHER_ALGORITHMS = "sound: float64, rounded once", "sound: other algorithms"
PLANTED, GRADIENTS = "faulty: planted", "faulty: gradient 1% off"

Job = tuple[str, str, str, int, str]


def kernel_of(group: str, name: str) -> tuple[str, Kernel]:
    if group in (OTHER_ALGORITHMS, PLANTED):
        return (SOUND if group == OTHER_ALGORITHMS else FAULTS)[name][:2]
    kernel = rounded_once(TORCH_FUNCTIONS[name])
    return name, kernel if group == ROUNDED else one_percent_off(kernel)


def results_of(job: Job) -> tuple[list[Result], bool]:
    """opcheck's results, and whether the peer rejects the kernel."""
    group, name, dtype, seed, device = job
    op, kernel = kernel_of(group, name)
    warnings.simplefilter("ignore")
    try:
        results = list(
            opcheck.check(
                op,
                kernel,
                dtypes=dtype,
                seed=seed,
                device=device,
            )
        )
    except opcheck.CheckFailed as failure:
        results = list(failure.results)
    if group == ROUNDED:
        results = [excused(result, FLOAT64_FAULTS) for result in results]
    excused_ids = {result.id.partition(":parity:")[2] for result in results if result.known}
    return results, assert_close_rejects(
        op, kernel, dtype, seed, device, lambda case: case.id not in excused_ids
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--group", default="", help="only the groups whose name holds this")
    options = parser.parse_args()
    differentiable = [
        name
        for name in TORCH_FUNCTIONS
        if name not in NO_SLOPE and CHECKS["modes"].cases(OPS[name], "float32", "quick")
    ]
    groups = {
        ROUNDED: [(name, dtype) for name in TORCH_FUNCTIONS for dtype in OPS[name].spec.dtypes],
        OTHER_ALGORITHMS: [(name, dtype) for name in SOUND for dtype in FLOATS],
        PLANTED: [(name, dtype) for name, fault in FAULTS.items() for dtype in fault.dtypes],
        GRADIENTS: [(name, dtype) for name in differentiable for dtype in FLOATS],
    }
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for group in filter(lambda name: options.group in name, groups):
            jobs = [
                (group, *pair, seed, options.device)
                for pair in groups[group]
                for seed in range(options.seeds)
            ]
            statuses: Counter[str] = Counter()
            rejected = peer_rejected = 0
            for job, (results, peer_rejects) in zip(jobs, pool.map(results_of, jobs), strict=True):
                failures = [result for result in results if result.fails()]
                statuses.update(
                    "known" if result.known else result.status.value for result in results
                )
                rejected, peer_rejected = rejected + bool(failures), peer_rejected + peer_rejects
                if bool(failures) == group.startswith("sound"):
                    print(
                        f"  WRONG VERDICT {job[1:4]}",
                        *(f.message for f in failures[:2]),
                        sep="\n",
                        flush=True,
                    )
            print(
                f"{group}: of {len(jobs)}, opcheck rejects {rejected}, assert_close {peer_rejected}"
            )
            print(f"  cases: {dict(statuses)}", flush=True)


if __name__ == "__main__":
    main()
