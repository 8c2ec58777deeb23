"""Reads the files that a user names as a report, or as a baseline."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from opcheck.core.errors import Incomplete, UsageError
from opcheck.core.files.folder import (
    BASELINE_FILE,
    RESULTS_FILE,
    TIMINGS_FILE,
    find_files,
    is_searched,
)
from opcheck.report.baseline import Baseline
from opcheck.report.merging import merge_shards
from opcheck.report.overall import Report
from opcheck.report.parsing import Contents, parse_files
from opcheck.report.summary import Summary
from opcheck.report.timings import Bench


def read_report(paths: Sequence[Path], baseline: Baseline | None = None) -> Report:
    return _build_report(parse_files(find_files(paths)), paths[0], baseline)


def read_timings(folder: Path) -> list[Bench]:
    """Read a folder's timings, if it has any. Damaged ones must not cost a run its report."""
    if (path := folder / TIMINGS_FILE).exists():
        try:
            contents = parse_files([path])
        except UsageError as error:
            print(f"opcheck: the report has no timings: {error}", file=sys.stderr)
        else:
            for gap in contents.gaps:
                print(f"opcheck: the report lacks timings: {gap}", file=sys.stderr)
            return contents.benches
    return []


def read_baseline(path: Path, may_be_incomplete: bool = False) -> Baseline:
    """Read earlier results. Beside a baseline.jsonl, a results.jsonl counts only if better."""
    has_kept = (path / BASELINE_FILE).exists()
    named = [path / RESULTS_FILE] if has_kept else find_files([path])
    contents, mtimes = Contents(), {}
    for file in (file for file in named if file.name != TIMINGS_FILE):
        chosen, own = _choose_baseline(file)
        contents.runs += own.runs
        contents.gaps += own.gaps
        mtimes[chosen] = own.mtime_ns
    try:
        report = _build_report(contents, path)
    except Incomplete as error:
        raise UsageError(f"{error}. Choose another baseline") from None
    if report.gaps:
        text = f"the baseline is incomplete: {'; '.join(report.gaps)}"
        # Missing shards are in order, since a shard is compared with its own part.
        if not may_be_incomplete and (contents.gaps or any(r.gaps for r in report.runs)):
            raise UsageError(f"{text}. Choose the results of a run that finished")
        print(f"opcheck: {text}", file=sys.stderr)
    name = next(iter(mtimes)) if len(mtimes) == 1 and list(mtimes) != named[:1] else path
    searched = path if is_searched(path) and not has_kept else None
    return Baseline(str(name), report.runs, mtimes, searched)


def _choose_baseline(file: Path) -> tuple[Path, Contents]:
    """Read the file, or the baseline beside it, whichever the next run is to be compared with."""
    last = file if file.name == RESULTS_FILE else file.resolve()
    kept = last.with_name(BASELINE_FILE)
    if last.name != RESULTS_FILE or not kept.exists():
        return file, parse_files([file])
    old = parse_files([kept])
    if not (old.runs and last.exists()):
        return kept, old
    with suppress(UsageError):  # the file of a killed run may be unreadable
        new = parse_files([last])
        if new.runs and _passes_against(new.runs, old.runs):
            # A run that is merely no worse stays out, or errors could grow a little each time.
            return (file, new) if _is_worse(old.runs, new.runs) else (kept, old)
    accept = shlex.join(["cp", str(last), str(kept)])
    print(
        f"opcheck: the baseline is still {kept}, since {last} is no whole run that passes against "
        f"it. To accept that run: {accept}",
        file=sys.stderr,
    )
    return kept, old


def _passes_against(new: Sequence[Summary], old: Sequence[Summary]) -> bool:
    """True if the new runs are whole, or the same shards as the old, and pass against those."""
    held = [[run.shards and run.shards.held for run in side] for side in (new, old)]
    is_as_whole = not any(held[0]) or held[0] == held[1]
    return is_as_whole and not Report(new, Baseline("", old, {})).problems


def _is_worse(runs: Sequence[Summary], others: Sequence[Summary]) -> bool:
    return bool(Report(runs, Baseline("", others, {})).regressions)


def _build_report(contents: Contents, first: Path, baseline: Baseline | None = None) -> Report:
    if not contents.runs:
        if contents.gaps:
            raise Incomplete(contents.gaps[0])
        raise UsageError(f"{first} holds only timings. Name a run's results too")
    runs, errors = merge_shards(contents.runs)
    return Report(runs, baseline, contents.benches, [*contents.gaps, *errors])
