"""The time, memory and size of `opcheck report`, and how fast its page opens.

The results are the stored GPU ones, repeated under other ids. The peer reads the same file with
`json`, and writes a plain table with a row for each result.
"""

import html
import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from msgspec import structs

from benchmarks.browser import chromium
from opcheck.core.files.results import write_merged
from opcheck.report.reading import read_report
from opcheck.report.summary import Summary

STORED = Path(__file__).parents[1] / "reports" / "torch-cuda.jsonl.xz"
# The number of results, and whether all of them fail.
LOADS = ((100_000, False), (1_000_000, False), (100_000, True))
_MOST_ROWS_TO_OPEN = 100_000
_PAINTED = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def write_results(run: Summary, count: int, all_fail: bool, path: Path) -> None:
    """Write `count` copies of a run's results, under new ids and without their kernels' names."""
    source = (
        [replace(r, known=None) for r in run.results if r.findings] if all_fail else run.results
    )
    results = [
        replace(result, id=f"{head}:copy={index // len(source)},{settings}", kernel=None)
        for index in range(count)
        for result in [source[index % len(source)]]
        for head, _, settings in [result.id.rpartition(":")]
    ]
    cases = Counter(f"{result.op}:{result.dtype}" for result in results)
    plan = structs.replace(run.plan, cases=cases, toggled={}, kernels={})
    write_merged(path, [(structs.replace(run.header, plan=plan), results)])


def write_plain_table(results: str, page: str) -> None:
    with open(results) as file:
        _, *lines = map(json.loads, file)
    rows = (
        f"<tr><td>{html.escape(r['id'])}<td>{r['status']}<td>{r.get('budget_used', '')}<td>"
        + html.escape(" ".join(finding["text"] for finding in r.get("findings", ())))
        for r in lines
    )
    Path(page).write_text(
        f"<!doctype html><meta charset=utf-8><table>{''.join(rows)}</table>", "utf-8"
    )


def measure_process(*arguments: object) -> tuple[float, float]:
    """Run Python with these arguments, and return its seconds and its peak megabytes."""
    began = monotonic()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1)
    return monotonic() - began, usage.ru_maxrss / 1000


def time_page(path: Path, searches: bool) -> str:
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(600_000)
        began = monotonic()
        page.goto(path.as_uri())
        page.evaluate(_PAINTED)
        text, began = f"opens in {monotonic() - began:.2f} s", monotonic()
        if searches:
            page.goto(f"{path.as_uri()}#view=cases&q=conv2d+float16")
            page.wait_for_selector("#list tbody tr")
            text += f", the first search takes {monotonic() - began:.1f} s"
        return text


def main() -> None:
    with TemporaryDirectory() as name:
        results, ours, theirs = (Path(name, n) for n in ("in.jsonl", "index.html", "plain.html"))
        for count, all_fail in LOADS:
            # In a process of its own, since a child's peak memory starts at its parent's.
            measure_process("-m", __spec__.name, "write", count, int(all_fail), results)
            print(f"{count:,} results{', all failing' * all_fail}:")
            for who, page, arguments in (
                ("opcheck", ours, ("opcheck", "report", results, "--out", name)),
                ("the peer", theirs, (__spec__.name, "peer", results, theirs)),
            ):
                seconds, memory = measure_process("-m", *arguments)
                is_opened = page is ours or count <= _MOST_ROWS_TO_OPEN
                shown = time_page(page, searches=page is ours) if is_opened else "not opened"
                size = page.stat().st_size / 1e6
                print(f"  {who}: {seconds:.1f} s and {memory:,.0f} MB of memory")
                print(f"    a page of {size:.1f} MB, {shown}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", count, all_fail, path]:
            write_results(read_report([STORED]).runs[0], int(count), all_fail == "1", Path(path))
        case ["peer", results, page]:
            write_plain_table(results, page)
        case _:
            main()
