"""Files that earlier versions stored open whole: every entry, with every field.

The files in tests/saved were written once, and never change. The number in a name is the format.
"""

import json
import lzma
import tomllib
from dataclasses import fields
from pathlib import Path

import msgspec
import pytest
import safetensors.numpy

import opcheck
from opcheck.checks import CHECKS
from opcheck.core.files import finds
from opcheck.core.files.timings import TimingsFile
from opcheck.core.known.entry import IssueFields
from opcheck.core.known.file import load_issues
from opcheck.core.result import Finding, Result
from opcheck.reference.ops import OPS
from opcheck.report.parsing import parse_files
from opcheck.report.reading import read_report

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests" / "saved"
RESULTS = [
    SAVED / "results1.jsonl",
    SAVED / "folder1" / "results.jsonl",
    *sorted(SAVED.glob("*.jsonl.xz")),
]
LARGE_RESULTS = sorted((ROOT / "reports").glob("*.jsonl.xz"))
KNOWN = sorted(SAVED.glob("known*.toml"))


def read_lines(path):
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def drop_empty(value):
    """A header's empty fields mean the same as absent ones, and older formats lack some."""
    if not isinstance(value, dict):
        return value
    pairs = ((key, drop_empty(item)) for key, item in value.items())
    return {key: item for key, item in pairs if item not in (None, [], {})}


def list_runs(path):
    """Return each run's header and results, as plain JSON gives them."""
    first, *lines = read_lines(path)
    headers = first.get("runs", [{k: v for k, v in first.items() if k not in ("format", "merged")}])
    runs = [(drop_empty(header), []) for header in headers]
    for line in lines:
        runs[line.pop("run", 0)][1].append(line)
    return runs


def to_json(run):
    results = json.loads(json.dumps([result.to_json() for result in run.results]))
    return drop_empty(msgspec.to_builtins(run.header)), results


@pytest.mark.parametrize("path", RESULTS + LARGE_RESULTS, ids=lambda path: path.name)
def test_results_open_with_every_field(path):
    assert [to_json(run) for run in parse_files([path]).runs] == list_runs(path)


@pytest.mark.parametrize("name", ["results1.jsonl", "merged1.jsonl.xz", "merged2.jsonl.xz"])
def test_results_are_stored_again_in_format_2_with_every_field(here, cli, name):
    cli("report", SAVED / name)
    assert read_lines(here / "reports" / "results.jsonl")[0]["format"] == 2
    assert list_runs(here / "reports" / "results.jsonl") == list_runs(SAVED / name)


@pytest.mark.parametrize("version", [1, 2])
def test_shards_merge_into_the_run_that_their_own_version_made_of_them(version):
    report = read_report(sorted(SAVED.glob(f"shard{version}-*")))
    assert [to_json(run) for run in report.runs] == list_runs(SAVED / f"merged{version}.jsonl.xz")[
        :1
    ]
    assert report.verdict == (
        "FAILED: 42 of 236 cases failed; the known issue mended no longer occurs. "
        "Remove it, as `opcheck expect` does, or set its `level` or `checks`"
    )


def test_the_saved_results_hold_every_field_of_a_result():
    lines = [line for path in RESULTS for line in read_lines(path)[1:]]
    findings = [finding for line in lines for finding in line.get("findings", ())]
    assert set().union(*lines) == {f.name for f in fields(Result)} - {"diagnose"} | {"run"}
    assert set().union(*findings) == {f.name for f in fields(Finding)} - {"rejudge"}


@pytest.mark.parametrize("name", ["bench1.jsonl", "folder1/bench.jsonl"])
def test_timings_open_and_are_written_again_with_the_same_bytes(tmp_path, name):
    [bench] = parse_files([SAVED / name]).benches
    file = TimingsFile(tmp_path, bench.header)
    for timing in bench.timings:
        file.append(timing)
    assert file.path.read_bytes() == (SAVED / name).read_bytes()


def test_timings_reach_the_page(here, cli):
    cli("report", SAVED / "results1.jsonl", SAVED / "bench1.jsonl")
    page = (here / "reports" / "index.html").read_text("utf-8")
    assert all(text in page for text in ("0.093 ms", "0.755 ms", "6.090 ms, 0.09 of dense"))


@pytest.mark.parametrize("path", KNOWN, ids=lambda path: path.name)
def test_known_issues_open_with_every_key(path):
    tables = tomllib.loads(path.read_text("utf-8"))["issue"]
    for issue, table in zip(load_issues(path, OPS, CHECKS), tables, strict=True):
        for key, value in table.items():
            if isinstance(getattr(issue, key), tuple):
                value = (value,) if isinstance(value, str) else tuple(value)
            assert getattr(issue, key) == value


def test_the_saved_known_issues_hold_every_key():
    tables = [table for path in KNOWN for table in tomllib.loads(path.read_text("utf-8"))["issue"]]
    assert set().union(*tables) == set(IssueFields.__struct_fields__)


def test_finds_open_with_every_key():
    assert [(find.case, find.seed, find.note) for find in finds.load(SAVED / "finds1.toml")] == [
        ("parity:neg:float32:rows=300,cols=1,gradients=off", 7, "acme: output, value"),
        ("parity:softmax:float16:rows=3,length=257,input@stepped", 0, ""),
    ]


def test_a_block_opens_with_every_node_and_tensor(tmp_path):
    block = opcheck.load_block(SAVED / "format1.json")
    stored = safetensors.numpy.load_file(SAVED / "format1.safetensors")
    assert {name: (x.dtype, x.tolist()) for name, x in block.parameters.items()} == {
        name: (x.dtype, x.tolist()) for name, x in stored.items()
    }
    block.save(tmp_path / "again.json")
    again, first = (
        json.loads(path.read_text()) for path in (tmp_path / "again.json", SAVED / "format1.json")
    )
    assert again == first
