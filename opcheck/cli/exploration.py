"""`opcheck explore`: shows and saves finds as they come, and then says what was covered."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic

from opcheck.cli.front import stop_cleanly_on_signals
from opcheck.cli.printing import print_verdict
from opcheck.core import finds
from opcheck.core.errors import UsageError
from opcheck.core.wording import abbreviate
from opcheck.report.omissions import ADVICE
from opcheck.report.summary import (
    CLEAN,
    INCOMPLETE,
    LABELS,
    SHRINK_HINT,
    WRONG,
    text_of,
    unknown_finds_text,
)
from opcheck.runner.child import Description
from opcheck.runner.finds import locate_finds_file, with_finds
from opcheck.runner.handles import launch_backends, make_handles
from opcheck.runner.options import Options
from opcheck.runner.plan import Plan
from opcheck.runner.workers import count_workers, fit_workers
from opcheck.tools.explore.explorers import explore_here, explore_in_workers
from opcheck.tools.explore.exploring import BY_CHANCE, Found, Tally, offered
from opcheck.tools.explore.search_coverage import extract_evidence, find_unjudged

MAX_SECONDS = 7 * 24 * 60 * 60
# Below this, a further worker takes as long to start as it would search.
_SECONDS_WORTH_WORKERS = 20
_NAMED = 12
_LOG_EVERY_SECONDS = 30


def run_exploration(options: Options, seconds: float, workers: str) -> int:
    if not 0 < seconds <= MAX_SECONDS:
        raise UsageError(f"--time must be over 0 and at most {MAX_SECONDS:,} seconds")
    file = Path(options.finds or locate_finds_file())
    finds.require_writable(file)
    plan = _plan(options, file)
    count_workers(workers, 1)  # a bad one is refused before the backends load
    stop_cleanly_on_signals()
    log, is_whole = _Log(plan, file), False
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        pools = launch_backends(plan, cleanup)
        handles = make_handles(pools, plan)
        for handle in handles:
            print(f"{handle.description.name}: {handle.description.facts}", flush=True)
        items = offered(plan, handles)
        log.backends = {handle.description.name: handle.description for handle in handles}
        log.offered = list(dict.fromkeys(item.op for item in items))
        is_brief = workers == "auto" and seconds < _SECONDS_WORTH_WORKERS
        count = 1 if is_brief else count_workers(workers, len(items))
        if (count := fit_workers(count, workers, plan, pools)) > 1:
            cleanup.close()
            backends = [pool.primary.source for pool in pools]
            planner = partial(_plan, replace(options, backends=backends), file)
            explore_in_workers(planner, items, seconds, count, log.receive)
        elif items:
            explore_here(plan, handles, items, seconds, partial(log.receive, 0))
        is_whole = True
    return log.finish(is_whole)


def _plan(options: Options, file: Path) -> Plan:
    plan = options.bare_plan()
    return with_finds(plan, file) if file.exists() else plan


def _show(found: Found) -> None:
    print(f"\n{found.message}", flush=True)
    if not found.is_final:
        print("  it is yet to be shrunk: add --shrink to its rerun command")
    if not found.is_repeatable:
        print("  not saved: it passes by itself, so it depends on earlier calls or on chance")


class _Log:
    def __init__(self, plan: Plan, file: Path) -> None:
        self._plan, self._file = plan, file
        self.backends: dict[str, Description] = {}
        self.offered: Sequence[str] = ()
        self._tally, self._logged, self._saved = Tally(), monotonic(), 0
        self._found: dict[object, Found] = {}
        # By worker, the failure that it is shrinking, which an interruption must not lose.
        self._unshrunk: dict[int, Found] = {}

    def receive(self, worker: int, news: Found | Tally) -> None:
        if isinstance(news, Tally):
            self._tally.add(news)
            if monotonic() - self._logged > _LOG_EVERY_SECONDS:
                self._logged = monotonic()
                cases = self._tally.cases.total()
                print(f"{cases:,} cases, {len(self._found):,} found", file=sys.stderr)
        elif news.is_final:
            is_new = self._keep(news)
            self._unshrunk.pop(worker, None)
            if is_new:  # it is safe by now, whenever the reader presses Ctrl-C
                _show(news)
        else:
            self._unshrunk[worker] = news

    def finish(self, is_whole: bool) -> int:
        for found in filter(self._keep, self._unshrunk.values()):
            _show(found)
        tally, found_count = self._tally, len(self._found)
        print("", *tally.errors.values(), *self._coverage(), sep="\n")
        if self._saved:
            print(f"{self._saved:,} saved in {self._file}, for `opcheck run` to check")
        problems = [] if is_whole and not tally.errors else ["the search is incomplete"]
        status = INCOMPLETE if problems else CLEAN
        if found_count:
            print(SHRINK_HINT.replace("--shrink ", ""))
            problems.append(f"{found_count:,} distinct failure{'s' * (found_count > 1)}")
        problems += self._report_unjudged()
        fine = f"OK: {tally.cases.total():,} cases, and no new failure. Another --seed tries others"
        print_verdict(f"FAILED: {'; '.join(problems)}" if problems else fine, bool(problems))
        return status or (WRONG if problems else CLEAN)

    def _report_unjudged(self) -> list[str]:
        """Print what was asked for and not judged, and return the verdict's words for it."""
        found = (extract_evidence(each.result) for each in self._found.values())
        evidence, problems = [*self._tally.evidence.values(), *filter(None, found)], []
        for name, backend in self.backends.items():
            unjudged = find_unjudged(evidence, self._plan, backend)
            for shortfall in unjudged[:_NAMED]:
                print(f"{name}: {shortfall.describe(ADVICE)}")
            if subjects := abbreviate([shortfall.subject for shortfall in unjudged], 3, "; "):
                problems.append(f"not checked on {name}: {subjects}")
            elif unjudged:
                problems.append(f"nothing was checked on {name}")
        return problems

    def _keep(self, found: Found) -> bool:
        """Whether it is new."""
        result, key = found.result, (found.kind, found.needs)
        if key in self._found and (self._found[key].is_repeatable or not found.is_repeatable):
            return False
        if found.is_repeatable and result.find_seed is None:
            subject, _, case = result.id.partition(":")
            fault = found.kind.fault
            note = f"{subject}: {fault.tensor}, {fault.symptom}"
            try:
                finds.save(self._file, finds.Find(case, self._plan.seed, note))
                self._saved += 1
            except UsageError as error:
                self._tally.errors["saving"] = f"not all finds were saved: {error}"
        self._found[key] = found
        return True

    def _coverage(self) -> Iterable[str]:
        tally, selected = self._tally, dict.fromkeys(item.op for item in self._plan.items)
        for backend in self.backends:
            counts = {label: tally.labels[backend, label] for label in (*LABELS, BY_CHANCE)}
            yield f"{backend}: {text_of({label: n for label, n in counts.items() if n})}"
        yield from (f"  known: {name} ({n:,})" for name, n in sorted(tally.known.items()))
        yield f"tried {tally.cases.total():,} cases, of {len(tally.cases)} of {len(selected)} ops"
        checked = {result.op for result in tally.evidence.values()}
        gaps = {
            "not reached in this --time": [op for op in self.offered if op not in tally.cases],
            "no conclusive case": [op for op in tally.cases if op not in checked],
            "on no backend": [op for op in selected if self.backends and op not in self.offered],
        }
        yield from (f"  {words}: {abbreviate(ops, _NAMED)}" for words, ops in gaps.items() if ops)
        if self._plan.unknown_finds:
            yield unknown_finds_text(self._file, self._plan.unknown_finds)
