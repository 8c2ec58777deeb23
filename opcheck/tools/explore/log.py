"""Shows and saves a search's finds as they come, and at the end says what was covered."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from opcheck.core.coverage import Shortfall, measure_coverage
from opcheck.core.errors import UsageError
from opcheck.core.files import finds
from opcheck.core.result import Result, Status
from opcheck.core.result_text import LABELS, format_label_counts
from opcheck.core.wording import abbreviate
from opcheck.report.omissions import ADVICE
from opcheck.report.summary import CLEAN, INCOMPLETE, SHRINK_HINT, WRONG, describe_unknown_finds
from opcheck.runner.child import Description
from opcheck.runner.plan import Item, Plan
from opcheck.tools.explore.search import NEAR_MISSES, Failure, Tally

_MAX_NAMED = 12
_PROGRESS_SECONDS = 30
_NOT_CONCLUSIVE = "no case was conclusive in this --time"
_make_unsupported = partial(Result, id="", check="parity", status=Status.UNSUPPORTED)


class SearchLog:
    """Gathers what all of a search's workers report."""

    def __init__(self, plan: Plan, finds_file: Path) -> None:
        self._plan, self._file = plan, finds_file
        self._backends: Sequence[Description] = ()
        self._offered_ops: Sequence[str] = ()
        self._tally, self._last_progress, self._saved = Tally(), monotonic(), 0
        self._failures: dict[object, Failure] = {}
        # The failure that each worker is shrinking, which an interruption must not lose.
        self._unshrunk: dict[int, Failure] = {}

    def begin(self, backends: Sequence[Description], items: Sequence[Item]) -> None:
        self._backends, self._offered_ops = backends, list(dict.fromkeys(i.op for i in items))
        for backend in backends:
            print(f"{backend.name}: {backend.facts}", flush=True)

    def add(self, worker: int, message: Failure | Tally) -> None:
        if isinstance(message, Tally):
            self._tally.add(message)
            if monotonic() - self._last_progress > _PROGRESS_SECONDS:
                self._last_progress = monotonic()
                cases = self._tally.cases.total()
                print(f"{cases:,} cases, {len(self._failures):,} found", file=sys.stderr)
        elif message.is_final:
            is_new = self._save(message)
            self._unshrunk.pop(worker, None)
            if is_new:  # it is shown only once saved, since the reader may then press Ctrl-C
                _print_failure(message)
        else:
            self._unshrunk[worker] = message

    def finish(self, is_complete: bool) -> tuple[str, int]:
        """Print the closing lines. Return the verdict's line and the exit status."""
        for failure in filter(self._save, self._unshrunk.values()):
            _print_failure(failure)
        tally = self._tally
        print("", *tally.errors.values(), *self._describe_coverage(), sep="\n")
        if self._saved:
            print(f"{self._saved:,} saved in {self._file}, for `opcheck run` to check")
        is_complete &= not tally.errors
        problems = [] if is_complete else ["the search is incomplete"]
        if count := len(self._failures):
            print(SHRINK_HINT.replace("--shrink ", ""))
            problems.append(f"{count:,} distinct failure{'s' * (count > 1)}")
        if problems := problems + self._report_unjudged():
            return f"FAILED: {'; '.join(problems)}", WRONG if is_complete else INCOMPLETE
        cases = tally.cases.total()
        return f"OK: {cases:,} cases, and no new failure. Another --seed tries others", CLEAN

    def _report_unjudged(self) -> list[str]:
        """Print what was asked for and not judged, and return the verdict's words for it."""
        problems = []
        for backend in self._backends:
            unjudged = self._find_unjudged(backend)
            for shortfall in unjudged[:_MAX_NAMED]:
                print(f"{backend.name}: {shortfall.describe(ADVICE)}")
            if subjects := abbreviate([shortfall.subject for shortfall in unjudged], 3, "; "):
                problems.append(f"not checked on {backend.name}: {subjects}")
            elif unjudged:
                problems.append(f"nothing was checked on {backend.name}")
        return problems

    def _find_unjudged(self, backend: Description) -> list[Shortfall]:
        """List what was asked of a backend, and what the search did not judge."""
        plan, name = self._plan, backend.name
        results = [result for result in self._tally.evidence.values() if result.backend == name]
        items = {(result.op, result.dtype) for result in results}
        ops, dtypes = {op for op, _ in items}, {dtype for _, dtype in items}
        for op, dtype in plan.items:
            # The time may well end before an op that was not named has had each dtype.
            is_due = op in plan.request.ops or op not in ops or dtype not in dtypes
            if is_due and (op, dtype) not in items:
                is_listed = op in backend.ops or plan.ops[op].spec.is_block
                note = _NOT_CONCLUSIVE if is_listed else "it is not in `ops`"
                results.append(_make_unsupported(op=op, backend=name, dtype=dtype, note=note))
        request = replace(plan.request, missing_dtypes=backend.missing_dtypes, is_sample=True)
        return measure_coverage(results, request).unjudged

    def _save(self, failure: Failure) -> bool:
        """Record a failure, in the finds file too if it is repeatable. Return whether it is new."""
        result, key = failure.result, (failure.kind, failure.conditions)
        earlier = self._failures.get(key)
        if earlier and (earlier.is_repeatable or not failure.is_repeatable):
            return False
        if failure.is_repeatable and result.find_seed is None:
            backend, _, case = result.id.partition(":")
            note = f"{backend}: {failure.kind.fault.tensor}, {failure.kind.fault.symptom}"
            try:
                finds.save(self._file, finds.Find(case, self._plan.options.seed, note))
                self._saved += 1
            except UsageError as error:
                self._tally.errors["saving"] = f"not all finds were saved: {error}"
        self._failures[key] = failure
        self._tally.add_evidence(result)  # no tally counts a saved find, or an interrupted case
        return True

    def _describe_coverage(self) -> Iterator[str]:
        tally, selected = self._tally, dict.fromkeys(item.op for item in self._plan.items)
        for backend in self._backends:
            counts = {label: tally.labels[backend.name, label] for label in (*LABELS, NEAR_MISSES)}
            seen = {label: n for label, n in counts.items() if n}
            yield f"{backend.name}: {format_label_counts(seen)}"
        yield from (f"  known: {name} ({n:,})" for name, n in sorted(tally.known.items()))
        yield f"tried {tally.cases.total():,} cases, of {len(tally.cases)} of {len(selected)} ops"
        checked, offered = {result.op for result in tally.evidence.values()}, self._offered_ops
        gaps = {
            "not reached in this --time": [op for op in offered if op not in tally.cases],
            "no conclusive case": [op for op in tally.cases if op not in checked],
            "on no backend": [op for op in selected if self._backends and op not in offered],
        }
        yield from (f"  {why}: {abbreviate(ops, _MAX_NAMED)}" for why, ops in gaps.items() if ops)
        if self._plan.unknown_finds:
            yield describe_unknown_finds(self._file, self._plan.unknown_finds)


def _print_failure(failure: Failure) -> None:
    print(f"\n{failure.message}", flush=True)
    if not failure.is_final:
        print("  it is yet to be shrunk: add --shrink to its rerun command")
    if not failure.is_repeatable:
        print("  not saved: it passes by itself, so it depends on earlier calls or on chance")
