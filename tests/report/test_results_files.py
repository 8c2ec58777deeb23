"""Results files as they arrive: packed, saved by other tools, cut off, damaged or too new."""

import bz2
import gzip
import json
import lzma
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opcheck import UsageError
from opcheck.judge.pictures import draw_picture
from opcheck.report import lines, parsing
from opcheck.report.outputs import publish
from opcheck.report.reading import read_report
from tests.support.results import PICTURE, lines_of, result

SAVED = Path(__file__).parents[1] / "saved" / "results1.jsonl"
RESULTS = [
    result(),
    result("fail", case="rows=6", text="±é\u2028", picture=PICTURE),
    result(op="abs"),
]
TEXT = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines_of(RESULTS))
DATA = TEXT.encode()


def zipped(data):
    with zipfile.ZipFile(file := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("index.html", "")
        archive.writestr("reports/results.jsonl", data)
    return file.getvalue()


def read(folder, data):
    (folder / "file").write_bytes(data)
    return read_report([folder / "file"])


@pytest.mark.parametrize("pack", [bytes, lzma.compress, gzip.compress, bz2.compress, zipped])
@pytest.mark.parametrize(
    ("encoding", "end"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", " \r\r")],
)
def test_each_ordinary_form_reads_the_same(tmp_path, pack, encoding, end):
    report = read(tmp_path, pack(TEXT.replace("\n", end).rstrip().encode(encoding)))
    assert ([r.to_json() for r in report.runs[0].results], report.gaps) == (RESULTS, [])


def test_a_key_that_is_null_counts_as_left_out(tmp_path):
    data = DATA.replace(b"0.1}", b'0.1, "findings": null, "judged": null, "note": null}')
    report = read(tmp_path, data.replace(b'"started"', b'"known": null, "started"'))
    assert [result.to_json() for result in report.runs[0].results] == RESULTS


def test_a_file_that_is_cut_anywhere_opens_up_to_there_and_is_incomplete(tmp_path):
    for length in range(DATA.index(b"\n"), len(DATA) - 1):
        report = read(tmp_path, DATA[:length])
        whole_lines = DATA[: length + 1].count(b"\n") - 1
        assert (report.exit_status, len(report.runs[0].results)) == (3, whole_lines)


@pytest.mark.parametrize("pack", [lzma.compress, gzip.compress])
def test_so_does_a_packed_one(tmp_path, pack, write_results):
    many = [result(case=f"rows={n**5}") for n in range(3000)]
    data = pack(write_results(tmp_path / "whole", many).read_bytes())
    report = read(tmp_path, data[: len(data) // 2])
    assert report.exit_status == 3
    assert 500 < len(report.runs[0].results) < 3000
    assert "cut off" in report.runs[0].errors[0]


def test_it_stays_incomplete_when_it_is_stored_again(here, cli):
    (here / "cut").write_bytes(DATA[:-9])
    assert cli("report", "cut")[0] == 3
    status, output = cli("report", "reports", "--out", "again")
    assert (status, "cut off at line 4" in output, "2 of 3 cases ran" in output) == (3, True, True)


def test_a_report_leaves_its_only_input_as_it_is(here, cli):
    (here / "reports").mkdir()
    (here / "reports" / "results.jsonl").write_bytes(DATA[:-9])
    assert cli("report", "reports")[0] == 3
    assert (here / "reports" / "results.jsonl").read_bytes() == DATA[:-9]
    assert (here / "reports" / "index.html").exists()


@pytest.mark.parametrize("data", [b"", DATA[:40]])
def test_a_file_with_no_header_is_an_incomplete_run(here, data, cli, write_results):
    (here / "empty").write_bytes(data)
    assert cli("report", "empty")[0] == 3
    assert cli("report", "empty", write_results(here / "good", [result()]))[0] == 3


def test_a_result_that_comes_twice_does_not_stand_in_for_a_lost_one(tmp_path):
    header, first, _ = map(json.dumps, lines_of([result(), result(case="rows=6")]))
    assert read(tmp_path, f"{header}\n{first}\n{first}".encode()).exit_status == 3


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (DATA.replace(b'"format": 1', b'"format": 3, "new": 0'), "format 3, newer than 2. Upgrade"),
        (DATA.replace(b'"format": 1', b'"format": 1.0'), "format must be a whole number"),
        (DATA.replace(b'"format"', b'"fromat"'), "line 1: .*Nearest: format"),
        (DATA.replace(b'"level"', b'"levle"'), "line 1: .*Nearest: level"),
        (DATA.replace(b'"status"', b'"staus"'), "line 2: .*Nearest: status"),
        (DATA.replace(b'"symptom"', b'"symtom"'), "line 3: .*Nearest: symptom"),
        (DATA.replace(b'"error"', b'"eror"'), "line 3: .*Nearest: error"),
        (DATA.replace(b'"map"', b'"mpa": 1, "map"'), "line 3: .*Nearest: map"),
        (DATA.replace(b'"pass"', b'"passed"'), "line 2: .*Nearest: pass"),
        (DATA.replace(b'"dtype": "float32", ', b""), "line 2: the result lacks dtype"),
        (DATA.replace(b"0.1}", b"NaN}"), "budget_used must be a finite number"),
        (DATA.replace(b"0.1}", b'0.1, "run": 1}'), "not in the header"),
        (DATA.replace(b'"fail"', b"fail"), "line 3 is damaged"),
        (DATA.partition(b"\n")[2], "begin with a header"),
        (b"<!doctype html>", "no JSON"),
        (b"[1]", "no results file"),
        (b"[" * 10**5, "nested too deeply"),
        (b"\x28\xb5\x2f\xfd....", "it is packed with zstd"),
        (zipped(DATA)[:50], "cannot unpack"),
        (lzma.compress(DATA)[:20] + b"x" * 300, "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, words):
    with pytest.raises(UsageError, match=f"file: .*{words}"):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(lines, "MAX_LINE", 100), (lines, "MAX_SIZE", 600), (parsing, "MAX_RESULTS", 2)],
)
def test_the_limits_hold(tmp_path, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(UsageError, match=rf"\b{value}\b"):
        read(tmp_path, gzip.compress(DATA))


def places_in(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.data(),
    st.sampled_from([None, "", ":", "\udcff<", 0, 10**400, -1.5, 1e308, True, [], [""], {}, ...]),
)
def test_any_edit_gives_a_report_or_a_clear_error(tmp_path_factory, data, value):
    folder, edited = (
        tmp_path_factory.getbasetemp(),
        list(map(json.loads, SAVED.read_text().splitlines())),
    )
    places = places_in(edited[0] if data.draw(st.booleans()) else edited)
    parent, key = places[data.draw(st.integers(0, len(places) - 1))]
    if value is ...:
        del parent[key]
    else:
        parent[key] = value
    try:
        report = read(folder, "\n".join(map(json.dumps, edited)).encode())
    except UsageError as error:
        words = str(error)
    else:
        words = "file: line"
        publish(report, folder)
    assert "file: line" in words


def test_a_picture_keeps_a_single_wrong_element_in_its_place():
    shares = np.zeros((4, 40, 960))
    shares[3, 39, 480], shares[0, 0, 0] = 5, 1
    picture = draw_picture(shares)
    marks = {
        (y, x, level)
        for y, row in enumerate(picture.map)
        for x, level in enumerate(row)
        if level != "0"
    }
    assert marks == {(0, 0, "1"), (15, 24, "3")}
    assert {bar: n for bar, n in enumerate(picture.histogram) if n} == {
        0: shares.size - 2,
        5: 1,
        8: 1,
    }
    assert draw_picture(np.array(1e30)).map == ["4"]
