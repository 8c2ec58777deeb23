"""From the files that users name to the runs and timings in them."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opcheck.core.collector import lasting
from opcheck.core.errors import Incomplete, UsageError, unknown_name
from opcheck.core.result import Result
from opcheck.core.userfiles import require_readable
from opcheck.report import results, schema, timings
from opcheck.report.baseline import Baseline
from opcheck.report.lines import CUT, Lines, documents_in
from opcheck.report.merging import merged
from opcheck.report.overall import Report
from opcheck.report.results import BASELINE_FILE, RESULTS_FILE
from opcheck.report.searching import files_at, is_searched
from opcheck.report.summary import Summary

MAX_RESULTS = 5_000_000
_REPEATED = ("op", "backend", "dtype", "check")


@dataclass
class _Found:
    runs: list[Summary] = field(default_factory=list)
    benches: list[timings.Bench] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    count: int = 0
    # Of the last file, from before it was read.
    modified: int = 0


def read_report(paths: Sequence[Path], baseline: Baseline | None = None) -> Report:
    return _build_report(_read(files_at(paths)), paths[0], baseline)


def read_baseline(path: Path, may_be_incomplete: bool = False) -> Baseline:
    """Read earlier results. Beside a baseline.jsonl, a results.jsonl counts only if better."""
    has_kept = (path / BASELINE_FILE).exists()
    named = [path / RESULTS_FILE] if has_kept else files_at([path])
    found, files = _Found(), {}
    for file in (file for file in named if file.name != timings.TIMINGS_FILE):
        chosen, own = _choose_baseline(file)
        found.runs += own.runs
        found.empty += own.empty
        files[chosen] = own.modified
    try:
        report = _build_report(found, path)
    except Incomplete as error:
        raise UsageError(f"{error}. Choose another baseline") from None
    if report.gaps:
        text = f"the baseline is incomplete: {'; '.join(report.gaps)}"
        # Missing shards are in order, since a shard is compared with its own part.
        if not may_be_incomplete and (found.empty or any(run.gaps for run in report.runs)):
            raise UsageError(f"{text}. Choose the results of a run that finished")
        print(f"opcheck: {text}", file=sys.stderr)
    name = next(iter(files)) if len(files) == 1 and list(files) != named[:1] else path
    searched = path if is_searched(path) and not has_kept else None
    return Baseline(str(name), report.runs, files, searched)


def _choose_baseline(file: Path) -> tuple[Path, _Found]:
    """Read the file, or the baseline beside it, whichever the next run is to be compared with."""
    last = file if file.name == RESULTS_FILE else file.resolve()
    kept = last.with_name(BASELINE_FILE)
    if last.name != RESULTS_FILE or not kept.exists():
        return file, _read([file])
    old = _read([kept])
    if not (old.runs and last.exists()):
        return kept, old
    with suppress(UsageError):  # as that of a killed run, it may be unreadable
        new = _read([last])
        if new.runs and _has_passed(new.runs, old.runs):
            # A run that is merely no worse stays out, or errors could grow a little each time.
            return (file, new) if _has_regressed(old.runs, new.runs) else (kept, old)
    accept = shlex.join(["cp", str(last), str(kept)])
    print(
        f"opcheck: the baseline is still {kept}, since {last} is no whole run that passes against "
        f"it. To accept that run: {accept}",
        file=sys.stderr,
    )
    return kept, old


def _has_passed(new: Sequence[Summary], old: Sequence[Summary]) -> bool:
    held = [[run.shards and run.shards["held"] for run in side] for side in (new, old)]
    is_as_whole = not any(held[0]) or held[0] == held[1]
    return is_as_whole and not Report(new, Baseline("", old, {})).problems


def _has_regressed(new: Sequence[Summary], old: Sequence[Summary]) -> bool:
    return any(change.is_regression for change in Report(new, Baseline("", old, {})).changes)


def _build_report(found: _Found, first: Path, baseline: Baseline | None = None) -> Report:
    if not found.runs:
        if found.empty:
            raise Incomplete(found.empty[0])
        raise UsageError(f"{first} holds only timings. Name a run's results too")
    runs, misfits = merged(found.runs)
    return Report(runs, baseline, found.benches, [*found.empty, *misfits])


def timings_in(folder: Path) -> list[timings.Bench]:
    """A run's report does not depend on them."""
    if (path := folder / timings.TIMINGS_FILE).exists():
        try:
            return _read([path]).benches
        except UsageError as error:
            print(f"opcheck: the report has no timings: {error}", file=sys.stderr)
    return []


def _read(files: Iterable[Path]) -> _Found:
    found = _Found()
    with lasting():
        for path in files:
            with suppress(OSError):  # reading will say why
                found.modified = path.stat().st_mtime_ns
            try:
                for lines in documents_in(path):
                    _Reader(path, found).read(lines)
            except UsageError as error:
                raise UsageError(f"{path}: {error}") from None
    return found


class _Reader:
    """Reads one file. A further header in it, as `cat` leaves, begins a further run."""

    def __init__(self, path: Path, found: _Found) -> None:
        self._path, self._found = path, found
        self._runs: list[tuple[dict[str, Any], list[Result]]] = []
        self._timings: list[timings.Timing] | None = None

    def read(self, lines: Lines) -> None:
        for number, fields in lines:
            try:
                if fields is CUT:
                    for header, _ in self._runs:
                        header.setdefault("errors", []).append(
                            f"its file is cut off at line {number:,}"
                        )
                elif not isinstance(fields, dict):
                    raise UsageError("it is no results file: a line of those is a JSON object")
                elif "format" in fields or not self._has_header:
                    self._begin(fields)
                else:
                    self._add(fields)
            except UsageError as error:
                raise UsageError(f"line {number}: {error}") from None
        if not self._has_header:
            self._found.empty.append(f"{self._path} is empty, or is cut off in its first line")

    @property
    def _has_header(self) -> bool:
        return bool(self._runs) or self._timings is not None

    def _begin(self, header: dict[str, Any]) -> None:
        is_bench = "size" in header and "plan" not in header
        version = header.pop("format", None)
        header.pop("merged", None)
        require_readable(version, timings.FORMAT if is_bench else results.FORMAT)
        if type(version) is not int or version < 1:
            if "plan" in header and (odd := header.keys() - schema.RUN.every.keys()):
                raise unknown_name("key", min(odd)[:80], ["format", *schema.RUN.required])
            raise UsageError('it is no results file: those begin with a header that has a "format"')
        self._runs, self._timings = [], None
        if is_bench:
            schema.conform(header, schema.BENCH, "the header")
            self._timings = []
            self._found.benches.append(timings.Bench(header, self._timings))
            return
        schema.conform(header, schema.RUNS if "runs" in header else schema.RUN, "the header")
        for own in header.get("runs", [header]):
            _require_sound(own["plan"])
            self._runs.append((own, []))
            self._found.runs.append(Summary(*self._runs[-1], str(self._path)))

    def _add(self, fields: dict[str, Any]) -> None:
        self._found.count += 1
        if self._found.count > MAX_RESULTS:
            raise UsageError(f"a report holds at most {MAX_RESULTS:,} results. Give it fewer")
        if self._timings is not None:
            schema.conform(fields, schema.TIMING, "the timing")
            return self._timings.append(timings.Timing.from_json(fields))
        schema.conform(fields, schema.RESULT, "the result")
        for key in _REPEATED:
            fields[key] = sys.intern(fields[key])
        with suppress(IndexError):
            return self._runs[fields.pop("run", 0)][1].append(Result.from_json(fields))
        raise UsageError("its `run` is not in the header")


def _require_sound(plan: dict[str, Any]) -> None:
    if not plan["backends"]:
        raise UsageError("the plan has no backend")
    if shards := plan.get("shards"):
        held, count = shards["held"], shards["of"]
        if not (held and count <= results.MAX_SHARDS and all(1 <= n <= count for n in held)):
            raise UsageError(f"there is no shard {held} of {count}")
        if absent := {"finds", "toggled", "kernels"} - plan.keys():
            raise UsageError(f"the plan lacks {', '.join(sorted(absent))}")
