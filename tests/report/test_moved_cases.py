"""A baseline stays usable when a later opcheck moves cases from `quick` to `standard`."""

import pytest

from tests.support.results import result

KEPT = [result(), result(dtype="float16"), result(check="memory")]
MOVED = [result(case="rows=33", dtype="float16"), result(check="memory", dtype="float16")]


@pytest.mark.parametrize(
    ("before", "results", "status"),
    [
        ({}, KEPT, 0),
        ({"shares": "older"}, KEPT, 0),
        ({"shares": "newer"}, KEPT, 1),
        ({"level": "standard"}, KEPT, 1),
        ({}, KEPT[:2], 1),
        ({}, KEPT[::2], 1),
    ],
    ids=["no shares", "other shares", "same shares", "standard", "lost check", "lost dtype"],
)
def test_only_cases_that_other_shares_leave_out_are_no_lost_coverage(
    here, cli, write_results, before, results, status
):
    old = write_results(here / "old", KEPT + MOVED, before)
    new = write_results(here / "new", results, {"shares": "newer"})
    assert cli("report", new, "--baseline", old)[0] == status
