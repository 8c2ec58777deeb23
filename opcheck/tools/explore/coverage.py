"""What a search has judged, in the form that `measure_coverage` takes.

A search draws few cases of each op and dtype, so a case that shows nothing is not held against it.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from opcheck.core.coverage import BACKWARD_CAUSES, Shortfall, measure_coverage
from opcheck.core.result import Result, Status
from opcheck.runner.child import Description
from opcheck.runner.plan import Plan

_make_result: Callable[..., Result] = partial(Result, id="", check="parity")


def extract_evidence(result: Result) -> Result | None:
    """Reduce a result to what it judged, which many cases share. None if it shows nothing."""
    causes = (result.unjudged or {}).items()
    lacking = {name: cause for name, cause in causes if cause in BACKWARD_CAUSES}
    if not (result.judged or result.budget_used is not None or result.fails()):
        return None
    return _make_result(
        op=result.op,
        backend=result.backend,
        dtype=result.dtype,
        kernel=result.kernel,
        status=Status.PASS,
        budget_used=0,
        note=result.note if lacking else None,
        judged=result.judged,
        unjudged=lacking,
    )


def find_unjudged(evidence: Iterable[Result], plan: Plan, backend: Description) -> list[Shortfall]:
    """List what was asked of a backend, and what the search did not judge."""
    results = [result for result in evidence if result.backend == backend.name]
    items = {(result.op, result.dtype) for result in results}
    ops, dtypes = {op for op, _ in items}, {dtype for _, dtype in items}
    for op, dtype in plan.items:
        # The time may well end before an op that was not named has had each dtype.
        is_due = op in plan.request.ops or op not in ops or dtype not in dtypes
        if is_due and (op, dtype) not in items:
            is_listed = op in backend.ops or plan.ops[op].spec.is_block
            note = "no case was conclusive in this --time" if is_listed else "it is not in `ops`"
            item = {"op": op, "backend": backend.name, "dtype": dtype}
            results.append(_make_result(**item, status=Status.UNSUPPORTED, note=note))
    request = replace(plan.request, missing_dtypes=backend.missing_dtypes, is_sample=True)
    return measure_coverage(results, request).unjudged
