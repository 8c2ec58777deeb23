"""Every selected op and dtype, on every selected backend."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from opcheck.runner.session import UnitRun


def test_opcheck_op(opcheck_item: "UnitRun") -> None:
    opcheck_item.run()
    if failure := opcheck_item.failure:
        pytest.fail(failure, pytrace=False)
    if reason := opcheck_item.reason_to_skip:
        pytest.skip(reason)
