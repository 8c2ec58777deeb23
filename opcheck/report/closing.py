"""The closing lines of a run, cut to fit a screen. The page has all that they leave out."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opcheck.core.files.calls import get_call_name
from opcheck.core.grades import format_grade_counts
from opcheck.core.result import Result
from opcheck.core.result_text import format_counts, format_label_counts
from opcheck.core.wording import abbreviate, format_count
from opcheck.report.failures import FailureGroup
from opcheck.report.observations import list_observations
from opcheck.report.overall import Report
from opcheck.report.scope import format_scope
from opcheck.report.summary import SHRINK_HINT, describe_unknown_finds

# A row is left for the prompt. A log is taken to be as wide as the terminals that show one.
SCREEN_ROWS, _LOG_WIDTH = 23, 100
_LONGEST_LINE = 400


class _Section(NamedTuple):
    """Lines on one subject. turn: how many of them are taken before the next section's."""

    subject: str
    turn: int
    lines: list[str]


def list_closing_lines(report: Report, ending: Sequence[str]) -> list[str]:
    """Return as many lines as fit on a screen together with `ending`, which holds the verdict."""
    width = max(shutil.get_terminal_size((_LOG_WIDTH, SCREEN_ROWS)).columns, 80)
    observations = [
        f"{column.label}: {text}"
        for column in report.columns
        for text in list_observations(column.results)
    ]
    grades = [
        f"{column.label}: tensors by grade: {text}"
        for column in report.columns
        if (text := _count_grades(column.results))
    ]
    counts = [
        f"{c.label}: {format_label_counts(c.counts)}\n  {format_scope(c)}" for c in report.columns
    ]
    sections = [
        _Section("backends", 4, counts),
        _Section("failures", 4, list(map(_describe_group, report.new_groups))),
        _Section("omissions", 2, report.omissions),
        _Section("known issues and finds", 3, list(_list_notes(report))),
        _Section("grades", 1, grades),
        _Section("determinism and toggles", 1, observations),
    ]
    hint = [SHRINK_HINT] * any(not get_call_name(result) for result in report.new_failures)
    return _fit(sections, SCREEN_ROWS - _count_rows([*hint, *ending], width), width) + hint


def _fit(sections: Sequence[_Section], rows: int, width: int) -> list[str]:
    """Take the sections' lines in turns while they fit, and count the others in a last line."""
    texts = [[_shorten(line) for line in section.lines] for section in sections]
    if _count_rows(every := [line for own in texts for line in own], width) <= rows:
        return every
    taken = [0] * len(sections)
    rows -= _count_rows([_describe_rest(sections, taken)], width)
    turns = (
        (index // section.turn, place, index)
        for place, section in enumerate(sections)
        for index in range(len(section.lines))
    )
    for _, place, index in sorted(turns):
        if index == taken[place] and (needed := _count_rows([texts[place][index]], width)) <= rows:
            taken[place], rows = index + 1, rows - needed
    kept = [line for own, count in zip(texts, taken, strict=True) for line in own[:count]]
    return [*kept, _describe_rest(sections, taken)]


def _describe_rest(sections: Sequence[_Section], taken: Sequence[int]) -> str:
    rest = {s.subject: len(s.lines) - count for s, count in zip(sections, taken, strict=True)}
    subjects = ", ".join(f"{subject} ({count:,})" for subject, count in rest.items() if count)
    return f"... the report has more on {subjects}"


def _count_rows(texts: Sequence[str], width: int) -> int:
    return sum(max(len(line) - 1, 0) // width + 1 for text in texts for line in text.split("\n"))


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else f"{text[: _LONGEST_LINE - 3]}..."


def _describe_group(group: FailureGroup) -> str:
    cases = format_count(len(group.results), "case")
    return f"{group.place}: {group.name} fails {cases}: {group.found.headline}"


def _count_grades(results: Sequence[Result]) -> str:
    """Leave out an op in a dtype in which it fails: its passing cases would flatter it."""
    failing = {(get_call_name(r), r.op, r.dtype) for r in results if r.fails()}
    graded = (result for result in results if result.grades)
    return format_grade_counts(
        r for r in graded if (get_call_name(r), r.op, r.dtype) not in failing
    )


def _list_notes(report: Report) -> Iterator[str]:
    """Yield the lines on known issues and saved finds."""
    for run in report.runs:
        finds = run.plan.finds
        if finds.unknown:
            yield describe_unknown_finds(finds.file, finds.unknown)
        if finds.cases:
            own = [result for result in run.results if result.find_seed is not None]
            yield f"{finds.cases:,} saved in {finds.file}: {format_counts(own)}"
    names = (r.known.split() for column in report.columns for r in column.results if r.known)
    if known := Counter(name for own in names for name in own):
        yield f"known: {abbreviate([f'{name} ({n:,})' for name, n in known.most_common()], 2)}"
    if stale := list(dict.fromkeys(name for run in report.runs for name in run.stale.shipped)):
        yield f"note: of the shipped known issues, {abbreviate(stale, 2)} did not occur here"
