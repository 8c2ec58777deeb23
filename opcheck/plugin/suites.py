"""Reads pytest's options and test ids as a run of the shipped suites."""

import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pytest

from opcheck.core.errors import UsageError
from opcheck.core.options import DECLARATIONS, Options

if TYPE_CHECKING:
    from opcheck.runner.session import Session

SESSION = pytest.StashKey["Session"]()
# Under xdist the controller sees only node ids. These end in the name of a work unit.
NODE_ID = re.compile(
    r"::test_opcheck_op\[(?:process(?P<process>\d+)|(?P<op>\w+)-(?P<dtype>\w+))(?:-\d+of\d+)?\]$"
)
# The phase of a test report that only carries results, from the middle of a test.
INTERIM: Any = "opcheck"
# In a worker's input: it is to count its own cases. In such a report: those counts.
COUNTS = "opcheck_counts"
FLAGS = {name: option for name, option in DECLARATIONS.items() if option.flag.in_pytest}
# These only adjust a run, so they may be given where no opcheck suite is collected.
_ADJUSTING = ("level", "sample", "seed", "strict", "known", "timeout", "out")


def parse_items(node_ids: Iterable[str]) -> list[tuple[str, str]]:
    """Return the op and the dtype of each test that has them."""
    matches = filter(None, map(NODE_ID.search, node_ids))
    return [(match["op"], match["dtype"]) for match in matches if match["op"]]


def get_flags(config: pytest.Config) -> dict[str, Any]:
    return {name: config.getoption(f"opcheck_{name}") for name in FLAGS}


def is_asked_for(config: pytest.Config) -> bool:
    return any(value for name, value in get_flags(config).items() if name not in _ADJUSTING)


def get_session(config: pytest.Config) -> "Session":
    """Return this process's session. The first call makes it, and imports the runner."""
    if SESSION not in config.stash:
        import msgspec

        from opcheck.runner.cards import select_card
        from opcheck.runner.plan import make_plan
        from opcheck.runner.session import Session
        from opcheck.runner.settings import resolve_options
        from opcheck.runner.supervisor import exit_with_parent

        try:
            if handed := getattr(config, "workerinput", {}).get("opcheck_options"):
                options = msgspec.convert(handed, Options)
            else:
                options = resolve_options(get_flags(config))
            config.stash[SESSION] = Session(make_plan(options))
        except UsageError as error:
            raise pytest.UsageError(f"opcheck: {error}") from None
        if worker := getattr(config, "workerinput", None):
            select_card(int(re.sub(r"\D", "", worker["workerid"]) or 0))
            if worker.get("opcheck_controller") == os.getppid():
                exit_with_parent(os.getppid())
    return config.stash[SESSION]
