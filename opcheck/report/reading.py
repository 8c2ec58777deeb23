"""From the files that users name to the runs and timings in them."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opcheck.collector import lasting
from opcheck.errors import Incomplete, UsageError, unknown
from opcheck.report import results, schema, timings
from opcheck.report.baseline import Baseline
from opcheck.report.lines import CUT, Lines, documents_in, is_jsonl
from opcheck.report.merging import merged
from opcheck.report.overall import Report
from opcheck.report.summary import Summary
from opcheck.result import Result
from opcheck.userfiles import require_readable

MAX_RESULTS = 5_000_000
_REPEATED = ("op", "backend", "dtype", "check")


@dataclass
class _Found:
    runs: list[Summary] = field(default_factory=list)
    benches: list[timings.Bench] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    count: int = 0


def read_report(paths: Sequence[Path], baseline: Baseline | None = None) -> Report:
    found = _read(files_at(paths))
    if not found.runs:
        if found.empty:
            raise Incomplete(found.empty[0])
        raise UsageError(f"{paths[0]} holds only timings. Name a run's results too")
    runs, misfits = merged(found.runs)
    return Report(runs, baseline, found.benches, [*found.empty, *misfits])


def read_baseline(path: Path) -> Baseline:
    try:
        report = read_report([path])
    except Incomplete as error:
        raise UsageError(f"{error}. Choose another baseline") from None
    if report.gaps:
        print(f"opcheck: the baseline is incomplete: {'; '.join(report.gaps)}", file=sys.stderr)
    return Baseline(str(path), report.runs, files_at([path]))


def timings_in(folder: Path) -> list[timings.Bench]:
    """A run's report does not depend on them."""
    if (path := folder / timings.TIMINGS_FILE).exists():
        try:
            return _read([path]).benches
        except UsageError as error:
            print(f"opcheck: the report has no timings: {error}", file=sys.stderr)
    return []


def files_at(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for its results.jsonl, or else for each JSONL file in it, at any depth."""
    files: dict[Path, Path] = {}
    for path in paths:
        own = [path]
        if (path / results.RESULTS_FILE).is_file():
            own = [path / name for name in (results.RESULTS_FILE, timings.TIMINGS_FILE)]
            own = list(filter(Path.exists, own))
        elif path.is_dir():
            own = sorted(p for p in path.rglob("[!.]*") if is_jsonl(p.name) and p.is_file())
            if not own:
                raise UsageError(f"{path} holds no {results.RESULTS_FILE}. Name a run's --out")
        files |= {file.resolve(): file for file in own}
    return list(files.values())


def _read(files: Iterable[Path]) -> _Found:
    found = _Found()
    with lasting():
        for path in files:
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
        require_readable(version, timings.FORMAT if is_bench else results.FORMAT)
        if type(version) is not int or version < 1:
            if "plan" in header and (odd := header.keys() - schema.RUN.every.keys()):
                raise unknown("key", min(odd)[:80], ["format", *schema.RUN.required])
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
