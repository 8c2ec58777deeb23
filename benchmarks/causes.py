"""Scores the causes that opcheck gives for the planted faults: python -m benchmarks.causes

Each Python fault is checked as a user would: at `quick`, and at `standard` if that misses it.
Cases that its twin fails too are left out. The cause that the message leads with is scored.
No cause counts as neither right nor wrong, and a fault that is not caught has no cause to score.
"""

import argparse
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.kernels.fault import Fault, Kind
from benchmarks.kernels.faults import batches, faults_in
from benchmarks.processes import each_apart
from opcheck.api.failures import run_until_decided
from opcheck.api.options import CallOptions
from opcheck.api.running import wrap_backend
from opcheck.api.schedule import Results, Schedule
from opcheck.causes import Kind as Is
from opcheck.causes import group_by_cause
from opcheck.checks.reruns import Rerunner
from opcheck.checks.trial import Trial
from opcheck.core.case import Case
from opcheck.core.files.results import decode_results, encode_results
from opcheck.core.result import Result
from opcheck.runner.job import Job

# The causes that count as right for each kind of fault. It was written before any score was seen.
RIGHT = {
    Kind.OPTION: {Is.OPTION},
    Kind.SIZE: {Is.SIZE},
    Kind.OFFSETS: {Is.SIZE},
    Kind.STRIDES: {Is.STRIDES},
    Kind.OTHER_LAYOUT: {Is.STRIDES},
    Kind.RANGE: {Is.OVERFLOW},
    Kind.NONFINITE: {Is.NONFINITE},
    Kind.BOUNDS: {Is.BOUNDS},
    Kind.UNINITIALISED: {Is.STALE},
    Kind.STALE: {Is.STALE},
    Kind.OVERWRITE: {Is.ACCUMULATION},
    Kind.SECOND: {Is.DERIVATIVE},
    Kind.FUSION: {Is.BLOCK},
    Kind.MASKS: {Is.RANDOMNESS},
    Kind.STREAM: {Is.STREAM},
    Kind.RACE: {Is.RACE},
    # These kinds are coarser than the causes. A wrong formula may lie in one option's branch.
    Kind.FORMULA: {Is.FORMULA, Is.FACTOR, Is.TIES, Is.ROUNDING, Is.OPTION},
    Kind.ACCUMULATOR: {Is.PRECISION, Is.ROUNDING},
    Kind.CANCELLATION: {Is.CANCELLATION, Is.PRECISION},
    Kind.DTYPE: {Is.DTYPE, Is.PRECISION},
    # A buffer that two calls share is overwritten for the one, and stale for the other.
    Kind.LIVE_BUFFER: {Is.OVERWRITE, Is.STALE},
    Kind.ESCAPE: {Is.OVERWRITE, Is.STALE},
    # This has no counterpart. Lengths, padding and offsets are sizes or options of an op.
    Kind.RAGGED: {Is.SIZE, Is.OPTION},
}
SCORES = ("right", "none", "wrong")


def check(fault: Fault, level: str, is_brief: bool) -> list[Result]:
    """Run what `opcheck.check` runs, up to its message. is_brief: end at a dtype that fails."""
    options = CallOptions.parse(level=level)
    plan = options.make_plan(ops=[fault.op], dtypes=fault.dtypes)
    plan = replace(plan, rerunner=Rerunner(plan.has_dtype_of))
    faulty, twin = (wrap_backend(fault.backend(x), plan, lambda *_: "") for x in (True, False))
    schedule, shared = Schedule(plan, faulty, options, Results({})), set[str]()
    for item in plan.items:
        failures: list[tuple[Case, Result]] = []
        for stage, cases in schedule.list_stages(item):
            run_until_decided(schedule, stage, cases, plan, failures)
        for case, result in failures:
            trial = Trial(plan.ops[case.op], case, plan.options.seed)
            if Job(result.check, trial, twin, None, plan.case_timeout).run_undiagnosed().fails():
                shared.add(result.id)
        if is_brief and any(result.id not in shared for _, result in failures):
            break
    return [result for result in schedule.results if result.id not in shared]


def store_results(batch: str, name: str, level: str, is_brief: bool, path: Path) -> None:
    fault = faults_in(batch)[name]
    assert isinstance(fault, Fault)
    path.write_text(encode_results(check(fault, level, is_brief)))


def read_results(folder: Path, name: str, level: str) -> list[Result]:
    path = folder / f"{name}.{level}.jsonl"
    return decode_results(path.read_text()) if path.exists() else []


def gather(
    faults: dict[str, str], folder: Path, options: argparse.Namespace
) -> dict[str, list[Result]]:
    """Return the results of each fault that is caught. faults: their batches, by name."""
    caught: dict[str, list[Result]] = {}
    for level in ("quick", "standard"):
        paths = {name: folder / f"{name}.{level}.jsonl" for name in faults if name not in caught}
        due = {name: path for name, path in paths.items() if not path.exists()}
        jobs = [(faults[name], name, level, options.brief, path) for name, path in due.items()]
        list(each_apart(store_results, jobs if level in options.run else [], options.workers))
        found = {name: read_results(folder, name, level) for name in paths}
        caught |= {name: own for name, own in found.items() if any(r.fails() for r in own)}
    return caught


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", action="append", choices=batches())
    parser.add_argument("--name", action="append", help="a glob on the faults' names")
    parser.add_argument("--results", type=Path, help="keep results here, and reuse those there")
    parser.add_argument("--run", nargs="*", default=["quick", "standard"], help="only these levels")
    parser.add_argument("--brief", action="store_true", help="end at the first dtype that fails")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--verbose", action="store_true", help="list the causes that are not right")
    options = parser.parse_args()
    chosen = {
        name: (batch, fault)
        for batch in options.batch or batches()
        for name, fault in faults_in(batch).items()
        if isinstance(fault, Fault) and not fault.missing()
        if any(fnmatchcase(name, glob) for glob in options.name or "*")
    }
    with TemporaryDirectory() as temporary:
        (folder := options.results or Path(temporary)).mkdir(exist_ok=True)
        faults = {name: batch for name, (batch, _) in chosen.items()}
        caught = gather(faults, folder, options)
    print(f"{len(caught)} of {len(chosen)} faults are caught")
    by_kind, by_batch = dict[str, Counter[str]](), dict[str, Counter[str]]()
    for name, results in caught.items():
        batch, fault = chosen[name]
        lead = group_by_cause([result for result in results if result.fails()], results)[0]
        is_right = lead.cause and lead.cause.kind in RIGHT[fault.kind]
        score = "right" if is_right else "wrong" if lead.cause else "none"
        for table, row in ((by_kind, fault.kind.name.lower()), (by_batch, batch)):
            table.setdefault(row, Counter())[score] += 1
        if options.verbose and not is_right:
            print(f"{score}: {name} ({fault.kind.name.lower()}): {lead.headline}")
    rows = [*sorted(by_kind.items()), *sorted(by_batch.items())]
    print(f"{'':16}{'caught':>8}", *(f"{score:>12}" for score in SCORES))
    for row, counts in [*rows, ("all", sum(by_batch.values(), Counter[str]()))]:
        total = counts.total()
        cells = (f"{counts[score]:5} {counts[score] / max(total, 1):6.1%}" for score in SCORES)
        print(f"{row:16}{total:8}", *cells)


if __name__ == "__main__":
    main()
