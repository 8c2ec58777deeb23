"""Writing the results file."""

import numpy as np
import pytest

from opcheck import UsageError
from opcheck.core.files.results import ResultsFile, decode_results, encode_results
from opcheck.core.files.timings import TimingsFile, TimingsHeader
from opcheck.core.result import Finding, Picture, Result, Status

CASE = {"id": "a:parity:neg:float32:", "op": "neg", "backend": "a", "dtype": "float32"}


def make_result(**fields):
    return Result(**CASE, check="parity", status=Status.FAIL, **fields)


def test_a_line_is_ascii_leads_with_the_id_and_leaves_out_what_is_empty():
    result = make_result(budget_used=np.float64(0.5), note="é\udcff\u2028", observed={"n": 2})
    line = encode_results([result])
    assert line == (
        '{"id":"a:parity:neg:float32:","status":"fail","budget_used":0.5,'
        '"note":"\\u00e9\\udcff\\u2028","observed":{"n":2},'
        '"op":"neg","backend":"a","dtype":"float32","check":"parity"}\n'
    )
    assert decode_results(line) == [result]
    assert encode_results(decode_results(line)) == line


@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_number_that_is_not_finite_is_refused_and_never_stored_as_null(number):
    with pytest.raises(ValueError, match="Out of range"):
        encode_results([make_result(findings=(Finding("output", "value", "", number),))])


def test_a_picture_counts_the_elements_beyond_a_multiple_of_their_allowance():
    picture = Picture([15], [], [1] * 15)
    assert (picture.count_wrong(), picture.count_wrong(4)) == ((9, 15), (7, 15))


def test_a_file_that_cannot_be_begun_is_refused_with_the_fix(tmp_path):
    with pytest.raises(UsageError, match=r"cannot write results to .*absent: .* another --out"):
        ResultsFile(tmp_path / "absent", pytest.fail)
    with pytest.raises(UsageError, match=r"cannot write timings to .*absent: .* another --out"):
        TimingsFile(tmp_path / "absent", TimingsHeader("now", 0, 1, {}))
