"""Saved finds as fixed cases of a run."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from opcheck.checks import CHECKS
from opcheck.core import finds
from opcheck.core.dtypes import TESTABLE_DTYPES
from opcheck.core.errors import UsageError, require
from opcheck.core.result import Result
from opcheck.core.toggles import SHIPPED_TOGGLES
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import make_handles
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import Plan, Saved
from opcheck.runner.pool import Pool
from opcheck.runner.settings import locate_in_project


def locate_finds_file() -> Path:
    return locate_in_project(finds.FILE_NAME)


def with_finds(plan: Plan, path: Path | None) -> Plan:
    """With those that it selects. The usual file need not exist."""
    if path is None and not locate_finds_file().exists():
        return plan
    path, saved, foreign = path or locate_finds_file(), {}, dict[str, None]()
    for number, find in enumerate(finds.load(path), start=1):
        check, op, dtype, _ = find.case.split(":")
        try:
            require("check", check, CHECKS)
            if op not in plan.ops:
                foreign[op] = None
                continue
            require(
                f"dtype of {op}", require("dtype", dtype, TESTABLE_DTYPES), plan.ops[op].spec.dtypes
            )
            if check in plan.checks and (op, dtype) in plan.items:
                case = parse_id(f":{find.case}", plan.ops).case
                saved[check, case.id, find.seed] = Saved(check, case, find.seed)
        except UsageError as error:
            raise UsageError(f"{path}, find {number}: {error}") from None
    return replace(plan, finds_file=path, finds=tuple(saved.values()), unknown_finds=tuple(foreign))


def run_finds(chosen: Iterable[Saved], pools: list[Pool], plan: Plan) -> Iterator[Result]:
    for check, case, seed in chosen:
        seeded = replace(plan, seed=seed)
        # A backend declines a shipped toggle that it does not offer.
        own = tuple(pair for pair in case.setting if pair[0] not in SHIPPED_TOGGLES)
        handles = [handle.with_toggles_from(own) for handle in make_handles(pools, seeded)]
        for result in run_cases([(check, case)], handles, seeded):
            yield replace(result, find_seed=seed)
