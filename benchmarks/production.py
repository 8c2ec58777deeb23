"""opcheck at production sizes: time, memory, sound kernels and planted faults.

python -m benchmarks.production [PART ...] [--device cpu] [--scale N] [--workload NAME]

parity        the parity case at the given shape, warm, beside a hand-written float64 test
whole         a whole default call of `compare`
capped        the same, with the process held to 16 GB of the GPU
growth        ten times the elements, on the device
cpu           ten times the elements on a CPU, up to one case of 16M elements
seeds         PyTorch's kernels on several seeds
faults        the planted faults
llama         `check_model` on a Llama-style layer, sound and with planted faults
transformers  the same on a one-layer LlamaModel of the package transformers
agreement     small fused kernels, judged on NumPy and on the device

A line that misses its target or has the wrong verdict begins with "MISS". The measurements share a
child process, which is replaced if it dies, hangs or loses the device.
"""

import argparse
import faulthandler
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import product
from multiprocessing import get_context
from queue import LifoQueue
from textwrap import indent
from time import perf_counter
from typing import NamedTuple

import torch

import opcheck
from benchmarks import production_parts as parts
from benchmarks.kernels.fused import LAYERS
from benchmarks.kernels.production import MODEL_FAULTS, MODELS, make_workloads
from benchmarks.production_parts import FAILS, PASSES

DTYPES = ("float32", "float16", "bfloat16")
# The targets.
PEER_RATIO, SECONDS, BYTES_PER_ELEMENT, CAP, CPU_BYTES, GROWTH = 15, 60, 100, 16e9, 4e9, 12
# The workloads whose tensors all grow with the tokens.
GROWING = ("rms_norm", "swiglu")


class Row(NamedTuple):
    """One measurement. counts: what is added up over its part."""

    is_well: bool
    text: str
    counts: dict[str, int] = {}


def describe(call, wanted=PASSES, figures="", meets_targets=True):
    """Return a call's row. A wrong verdict adds its message."""
    text = f"{call.verdict}, budget {call.budget_used:.2f}, {call.seconds:.2f} s{figures}"
    if call.verdict != wanted:
        text += "\n" + indent(call.message[:2000], "    ")
    return Row(call.verdict == wanted and meets_targets, text.rstrip())


def describe_peak(call, workload):
    return f", peak {call.peak / 1e9:.2f} GB, {call.peak / workload.elements:.0f} B an element"


def run_parity(options, name):
    workload, device = make_workloads(options.scale)[name], options.device
    peer = min(parts.time_peer(workload, device) for _ in range(3))
    parts.free_memory(device)
    cold, call = (parts.compare_given(workload, device) for _ in range(2))
    figures = (
        f" ({call.seconds / peer:.1f}x; cold {cold.seconds:.1f} s), the case alone "
        f"{call.case_seconds:.3f} s ({call.case_seconds / peer:.1f}x), the peer {peer:.3f} s"
    )
    meets = call.case_seconds <= PEER_RATIO * peer
    meets &= call.peak <= BYTES_PER_ELEMENT * workload.elements
    return describe(call, PASSES, figures + describe_peak(call, workload), meets)


def run_whole(options, name):
    workload = make_workloads(options.scale)[name]
    call = parts.compare_whole(workload, options.device)
    meets = call.seconds <= SECONDS and call.peak <= BYTES_PER_ELEMENT * workload.elements
    return describe(call, PASSES, f"{describe_peak(call, workload)}, {call.results!r:.90}", meets)


def run_capped(options, name):
    workload = make_workloads(options.scale)[name]
    with parts.limit_memory(CAP):
        call = parts.compare_whole(workload, options.device)
    return describe(call, PASSES, describe_peak(call, workload))


def run_growth(options, name, device=None, elements=None):
    """On a CPU the peak never falls, so this needs a new process and goes from small to large."""
    workload, device = make_workloads(options.scale)[name], device or options.device
    tokens = workload.sizes["tokens"]
    tokens = max(round(tokens * (elements or workload.elements) / workload.elements / 10), 1)
    small, large = workload.with_tokens(tokens), workload.with_tokens(10 * tokens)
    parts.compare_given(workload.with_tokens(2), device)
    before = parts.read_peak(device) if device == "cpu" else 0
    first, call = (
        [parts.compare_given(each, device) for _ in range(repeats)][-1]
        for each, repeats in ((small, 2), (large, 1 if device == "cpu" else 2))
    )
    time, memory = call.seconds / first.seconds, (call.peak - before) / max(first.peak - before, 1)
    figures = (
        f" and {call.peak / 1e9:.2f} GB for {large.elements:,} elements ({before / 1e9:.2f} GB "
        f"before); ten times the elements take {time:.1f}x the time (the case alone "
        f"{call.case_seconds / first.case_seconds:.1f}x) and {memory:.1f}x the memory"
    )
    meets = max(time, memory) <= GROWTH
    meets &= not elements or (call.seconds <= SECONDS and call.peak <= CPU_BYTES)
    return describe(call, PASSES, figures, meets)


def run_cpu(options, name):
    return run_growth(options, name, "cpu", 2**24 // options.scale**2)


def run_seed(options, name, seed, fault=None):
    compare = parts.compare_whole if options.whole else parts.compare_given
    call = compare(make_workloads(options.scale)[name], options.device, seed, fault)
    wrong = dict.fromkeys(x.tensor for result in call.results for x in result.findings)
    return describe(call, FAILS if fault else PASSES, "".join(f", {name}" for name in wrong))


def run_fault(options, name, fault):
    return run_seed(options, name, 0, fault)


def run_model(options, name, kind):
    model, inputs, keywords = MODELS[name](options.device, options.scale)
    kernels = MODEL_FAULTS.get(kind, {})
    call = parts.measure(
        options.device, opcheck.check_model, model, *inputs, kernels=kernels, **keywords
    )
    lines = call.message.splitlines()[:2] if call.message else str(call.results).splitlines()
    listing = "".join(f"\n    {line[:150]}" for line in lines if not line.startswith("pass "))
    return describe(call, FAILS if kernels else PASSES, f", peak {call.peak / 1e9:.2f} GB{listing}")


def run_agreement(options, name, label, dtype):
    host, device = parts.compare_on_both_judges(name, label, dtype, options.device)
    pairs = parts.pair_results(host, device)
    differences = [(a, b) for a, b in pairs if a.status != b.status]
    clear = [(a, b) for a, b in differences if not parts.is_close_call(a, b)]
    figures = f", on NumPy it {host.verdict}" + "".join(
        f"\n    {a.settings}: {a.status} ({a.budget_used}) and {b.status} ({b.budget_used})"
        for a, b in clear[:4]
    )
    wanted = FAILS if label in LAYERS[name].faults else PASSES
    agrees = host.verdict == device.verdict
    counts = {
        "verdicts agree": agrees,
        "cases": len(pairs),
        "differ near a limit": len(differences) - len(clear),
        "differ otherwise": len(clear),
    }
    row = describe(device, wanted, figures, agrees and bool(pairs) and not clear)
    return row._replace(counts=counts)


def list_jobs(options):
    """Return, by part, its function and the arguments of each of its measurements."""
    workloads = {n: w for n, w in make_workloads().items() if n in (options.workload or [n])}
    each, growing = [(name,) for name in workloads], [(n,) for n in workloads if n in GROWING]
    fused = [(*kernel, d) for d in options.dtype or DTYPES for kernel in parts.list_fused_kernels()]
    capped = [job for job in each if job != ("cross_entropy",) and options.device != "cpu"]
    return {
        "parity": (run_parity, each),
        "whole": (run_whole, each),
        "capped": (run_capped, capped),
        "growth": (run_growth, growing),
        "cpu": (run_cpu, growing),
        "seeds": (run_seed, list(product(workloads, range(options.seeds)))),
        "faults": (run_fault, [(n, fault) for n, w in workloads.items() for fault in w.faults]),
        **{name: (run_model, [(name, k) for k in ("sound", *MODEL_FAULTS)]) for name in MODELS},
        "agreement": (run_agreement, fused),
    }


def run_job(function, options, job):
    """In a child: return the row, and whether the device still works."""
    faulthandler.dump_traceback_later(options.timeout, exit=True)
    if function is run_agreement:
        torch.set_num_threads(1)
    try:
        row = function(options, *job)
    except Exception:
        row = Row(False, "raises\n" + indent(traceback.format_exc()[-2500:], "    "))
    try:
        if function is not run_cpu:
            parts.read_clock(options.device)
            parts.free_memory(options.device)
    except RuntimeError:
        return row._replace(is_well=False), False
    finally:
        faulthandler.cancel_dump_traceback_later()
    return row, True


class Child:
    """A child process, which starts when it is first needed and again after it is lost."""

    def __init__(self):
        self._pool = None

    def run(self, function, options, job):
        # The peak RSS of a process cannot be reset.
        reads_rss = function is run_cpu or (function is run_growth and options.device == "cpu")
        if reads_rss:
            self.stop()
        self._pool = self._pool or ProcessPoolExecutor(1, get_context("spawn"))
        try:
            row, is_usable = self._pool.submit(run_job, function, options, job).result()
        except BrokenProcessPool:
            row, is_usable = Row(False, "the process died, or its time ran out"), False
        if not is_usable:
            self.stop()
        return row

    def stop(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def run_part(part, function, jobs, options, children):
    """Print a line for each measurement, and return how many missed."""

    def run(job):
        child = children.get()
        row = child.run(function, options, job)
        children.put(child)
        if not (row.is_well and part == "agreement"):
            label = " ".join(map(str, job))
            print(f"{'ok  ' if row.is_well else 'MISS'} {part} {label}: {row.text}", flush=True)
        return row

    began, totals = perf_counter(), Counter(ok=0)
    with ThreadPoolExecutor(options.jobs if part == "agreement" else 1) as threads:
        for row in threads.map(run, jobs):
            totals.update({"ok": row.is_well, **row.counts})
    counts = ", ".join(f"{n} {what}" for what, n in totals.items())
    print(f"== {part}: of {len(jobs)}, {counts}, {perf_counter() - began:.0f} s", flush=True)
    return len(jobs) - totals["ok"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--scale", type=int, default=1, help="divides the lengths: a power of 2")
    parser.add_argument("--workload", action="append", choices=make_workloads())
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--whole", action="store_true", help="whole calls for seeds and faults")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="for agreement")
    parser.add_argument("--jobs", type=int, default=6, help="processes for agreement")
    parser.add_argument("--timeout", type=float, default=150, help="seconds for one measurement")
    options = parser.parse_args()
    jobs = list_jobs(options)
    if unknown := set(options.parts) - set(jobs):
        parser.error(f"no such part: {', '.join(unknown)}. Choose from {', '.join(jobs)}")
    children = LifoQueue()
    for _ in range(options.jobs):
        children.put(Child())
    missed = sum(run_part(part, *jobs[part], options, children) for part in options.parts or jobs)
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
