"""Times `opcheck run` and `opcheck.check`: python -m benchmarks.speed [GLOB]

Each check stands beside a hand-written float64 + assert_close test of the same cases.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import warnings
from fnmatch import fnmatchcase
from time import perf_counter

import opcheck
from benchmarks.peer import calls_of, differs
from opcheck.backends.torch.kernels import KERNELS


def time_run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        start = perf_counter()
        command = [sys.executable, "-m", "opcheck", "run", "--out", folder]
        subprocess.run(command, check=True, capture_output=True)
        seconds = perf_counter() - start
    megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"opcheck run: {seconds:.0f} s, largest process {megabytes:.0f} MB", flush=True)


def time_check(op: str, dtype: str = "float32") -> tuple[float, float] | None:
    """Seconds for opcheck and for the peer, whose data is made outside its time."""
    kernel, start = KERNELS[op], perf_counter()
    try:
        opcheck.check(op, kernel, dtypes=dtype)
    except opcheck.CheckFailed as failure:
        if any("cases" in key for key in failure.results.not_run):
            return None  # PyTorch's faults stopped it early, so its time says nothing
    ours = perf_counter() - start
    calls = list(calls_of(op, dtype, 0, lambda case: True))
    start = perf_counter()
    for call in calls:
        differs(call, kernel, "cpu")
    return ours, perf_counter() - start


def main(pattern: str = "*") -> None:
    warnings.simplefilter("ignore")
    time_run()
    ops = [op for op in KERNELS if fnmatchcase(op, pattern)]
    times = {op: pair for op in ops if (pair := time_check(op))}
    print(f"{len(times)} ops in float32; stopped early: {sorted({*ops} - {*times})}")
    print(f"opcheck.check, median: {statistics.median(ours for ours, _ in times.values()):.2f} s")
    print(f"over the peer, median: {statistics.median(a / b for a, b in times.values()):.1f} times")
    for item in sorted(times, key=times.__getitem__, reverse=True)[:8]:
        print(item, "{:.1f} s, peer {:.1f} s".format(*times[item]))


if __name__ == "__main__":
    main(*sys.argv[1:])
