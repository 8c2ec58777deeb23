"""Writes a report's files: the page, JUnit, Markdown and the merged results."""

from pathlib import Path

from opcheck.core.collector import gc_disabled
from opcheck.core.files.editable import open_atomically
from opcheck.core.files.folder import (
    JUNIT_FILE,
    MARKDOWN_FILE,
    MERGED_FILE,
    PAGE_FILE,
    RESULTS_FILE,
    TIMINGS_FILE,
    is_merge,
    is_searched,
    require_replaceable,
)
from opcheck.core.files.results import write_merged
from opcheck.report.grid import Grid
from opcheck.report.junit import render_junit
from opcheck.report.markdown import render_markdown
from opcheck.report.overall import Report
from opcheck.report.page import render_page


def publish(report: Report, folder: Path) -> None:
    """Write index.html, junit.xml and summary.md in a locked folder."""
    with gc_disabled():  # each full collection would walk all the results
        grid = Grid(report)
        texts = {
            PAGE_FILE: render_page(report, grid),
            JUNIT_FILE: render_junit(report, grid),
            MARKDOWN_FILE: render_markdown(report),
        }
    require_replaceable(folder, texts)  # one may have appeared during the run
    for name, text in texts.items():
        with open_atomically(folder / name, "the report") as file:
            file.write(text.encode(errors="replace"))


def store_results(report: Report, folder: Path, named: list[Path], files: list[Path]) -> Path:
    """Write the report's results as one file in a locked folder, and return its path.

    named: the paths that the user gave. files: the files that were read for those.
    """
    results, merged = folder / RESULTS_FILE, folder / MERGED_FILE
    sources = [file for file in files if file.name != TIMINGS_FILE]
    for path in filter(Path.exists, (results, merged)):
        if all(map(path.samefile, sources)):
            return path
    if not (results.exists() and any(map(results.samefile, sources))):
        require_replaceable(folder, [RESULTS_FILE])
    # As results.jsonl, the merge would be read next time, in place of the files that it came from.
    is_in_input = any(
        is_searched(path) and folder.resolve().is_relative_to(path.resolve()) for path in named
    )
    if report.baseline:
        report.baseline.keep_from(folder)
    is_taken = results.exists() and not is_merge(results)
    target = merged if is_taken or is_in_input else results
    require_replaceable(folder, [target.name])
    write_merged(target, [(run.header, run.lines) for run in report.runs])
    return target
