"""Shows what each kind of case in `quick` costs and catches: python -m benchmarks.yields

It tries all of `quick`, with the cases that the dtypes' shares leave to `standard`, on the planted
faults and on recorded mutants. Costs are the CPU time of PyTorch's kernels and their judging, in
one process, so they leave out blocks and the kinds that need a second process or a GPU.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from time import process_time
from typing import NamedTuple

from benchmarks.harness import Harness
from benchmarks.kernels.fault import ALL_BLOCKS
from benchmarks.kernels.faults import batches, faults_in
from benchmarks.mutants.cuda_source import CudaKernels
from benchmarks.mutants.python_source import PythonKernels
from benchmarks.mutants.record import PEER, Mutant, read_records
from benchmarks.mutants.scoring import Scorer
from benchmarks.processes import each_apart
from opcheck.backends.base import Backend
from opcheck.backends.torch.function import FunctionBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.checks.shares import PRIMARY_DTYPE, group_by_kind
from opcheck.core.case import Case
from opcheck.core.dtypes import HALF_DTYPES
from opcheck.reference.ops import OPS

# Each process pays for PyTorch's imports, and a crash of PyTorch's loses all of its ops.
_OPS_A_PROCESS = 12
# A check, a technique or scenario, and a group of dtypes.
Row = tuple[str, str, str]


class Candidate(NamedTuple):
    """is_kept: a whole run at `quick` has this case."""

    row: Row
    case: Case
    is_kept: bool


class Catch(NamedTuple):
    """The first one or two rows that catch a fault, and whether a case that is kept does."""

    rows: set[Row]
    is_kept: bool


def list_candidates(harness: Harness, backend: Backend) -> Iterator[Candidate]:
    kept = {(check, case.id) for check, case in harness.list_cases(backend)}
    harness.plan = replace(harness.plan, has_shares=False)
    cases = harness.list_cases(backend)
    for op, dtype in harness.plan.items:
        group = "16 bits" if dtype in HALF_DTYPES else "other"
        group = dtype if dtype in (PRIMARY_DTYPE, "float64") else group
        own = [(check, case) for check, case in cases if case.dtype == dtype]
        for (check, name), found in group_by_kind(OPS[op], dtype, own).items():
            yield from (Candidate((check, name, group), c, (check, c.id) in kept) for c in found)


def find_catch(op: str, dtypes: Sequence[str], faulty: Backend, twin: Backend) -> Catch:
    """Stop once two rows have caught it, since then it is neither's alone."""
    harness = Harness(op, dtypes, level="quick", extensions=True)
    catch = Catch(set(), False)
    for row, case, is_kept in sorted(list_candidates(harness, faulty), key=lambda c: not c.is_kept):
        if row in catch.rows or not harness.result(faulty, row[0], case).fails():
            continue
        if not harness.result(twin, row[0], case).fails():
            catch = Catch(catch.rows | {row}, catch.is_kept or is_kept)
        if len(catch.rows) > 1:
            break
    return catch


def try_fault(batch: str, name: str) -> Catch:
    fault = faults_in(batch)[name]
    return find_catch(fault.op, fault.dtypes, fault.backend(True), fault.backend(False))


def try_mutant(mutant: Mutant) -> Catch:
    scorer = Scorer(CudaKernels() if mutant.source == "cuda" else PythonKernels(), mutant)
    return find_catch(mutant.op, scorer.dtypes, scorer.backend, scorer.original)


def measure_costs(ops: Sequence[str]) -> Counter[tuple[Row, bool]]:
    """Return the seconds of each row's cases, by whether they are kept."""
    seconds: Counter[tuple[Row, bool]] = Counter()
    for op in ops:
        harness, backend = (
            Harness(op, (), level="quick"),
            FunctionBackend(op, KERNELS[op], "cpu", None),
        )
        for row, case, is_kept in list(list_candidates(harness, backend)):
            start = process_time()
            harness.result(backend, row[0], case)
            seconds[row, is_kept] += process_time() - start  # type: ignore[assignment]
    return seconds


def print_table(seconds: Counter[tuple[Row, bool]], catches: dict[str, Catch]) -> None:
    alone = defaultdict(list)
    for name, catch in catches.items():
        if len(catch.rows) == 1:
            alone[min(catch.rows)].append(name if catch.is_kept else f"{name} (left out)")
    print(f"{'check':12}{'kind':19}{'dtypes':8}{'kept, s':>9}{'left out, s':>13}  only it catches")
    for row in sorted({row for row, _ in seconds} | alone.keys()):
        costs = f"{seconds[row, True]:9.2f}{seconds[row, False]:13.2f}"
        print(f"{row[0]:12}{row[1]:19}{row[2]:8}{costs}  {len(alone[row])}")
        print(*(f"{'':4}{name}\n" for name in alone[row]), sep="", end="")
    kept, left = (
        sum(s for (_, own), s in seconds.items() if own is side) for side in (True, False)
    )
    print(f"{'all':39}{kept:9.2f}{left:13.2f}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.yields", description=__doc__)
    parser.add_argument("--batch", action="append", choices=batches(), help="by default all")
    parser.add_argument("--name", action="append", help="a glob on the faults' names")
    parser.add_argument("--mutants", type=Path, nargs="+", default=[], metavar="RECORD")
    parser.add_argument("--subtle", action="store_true", help=f"only mutants that {PEER} misses")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="every Nth op and fault")
    parser.add_argument("--no-costs", action="store_true")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    if options.every < 1:
        parser.error("--every must be positive")
    faults = {
        name: (batch, name)
        for batch in options.batch or batches()
        for name, fault in faults_in(batch).items()
        if any(fnmatchcase(name, glob) for glob in options.name or "*")
        and not (fault.op == ALL_BLOCKS or fault.missing())
    }
    scored = (mutant for mutant in read_records(options.mutants) if mutant.is_scored)
    mutants = {m.name: (m,) for m in scored if not (options.subtle and m.caught[PEER])}

    catches: dict[str, Catch] = {}
    totals = []
    for words, work, jobs in (
        ("planted faults", try_fault, faults),
        ("mutants", try_mutant, mutants),
    ):
        names = list(jobs)[:: options.every]
        found = each_apart(work, [jobs[name] for name in names], options.workers)
        own = {name: c for name, c in zip(names, found, strict=True) if isinstance(c, Catch)}
        catches |= own
        totals.append(
            f"of {len(names)} {words}, all cases catch {sum(bool(c.rows) for c in own.values())}, "
            f"and those that are kept {sum(c.is_kept for c in own.values())}. "
            f"{len(names) - len(own)} more crash or hang"
        )
        totals += [f"    left to standard: {n}" for n, c in own.items() if c.rows and not c.is_kept]
    ops = [] if options.no_costs else list(KERNELS)[:: options.every]
    seconds = Counter[tuple[Row, bool]]()
    groups = [(ops[at : at + _OPS_A_PROCESS],) for at in range(0, len(ops), _OPS_A_PROCESS)]
    for (group,), costs in zip(
        groups, each_apart(measure_costs, groups, options.workers), strict=True
    ):
        if isinstance(costs, str):
            totals.append(f"the costs leave out {', '.join(group)}: {costs}")
        else:
            seconds.update(costs)
    print_table(seconds, catches)
    print(*totals, sep="\n")


if __name__ == "__main__":
    main()
