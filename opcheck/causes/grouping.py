"""Divides a kernel's failures into groups that have one cause each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from opcheck.causes.cause import Cause, CauseGroup, Kind
from opcheck.causes.failures import Failures
from opcheck.causes.plain import PLAIN_RULES, describe_symptom
from opcheck.causes.weighing import find_cause
from opcheck.core.result import Result, Status
from opcheck.core.result_text import LABELS, get_label

# A result with several symptoms goes with the first of them here, which may cause the others.
_SYMPTOMS = ("crash", "shape", "value", "exception", "missing", "dtype")


def group_by_cause(failing: Sequence[Result], results: Iterable[Result]) -> list[CauseGroup]:
    """Group results that have findings by kernel and cause. Each kernel's gravest comes first.

    results: all results of those kernels, of which the passes tell what the failures share.
    """
    own: dict[object, list[Result]] = defaultdict(list)
    others: dict[object, list[Result]] = defaultdict(list)
    for result in failing:
        own[_name_kernel(result)].append(result)
    for result in results:
        if not result.findings and (kernel := _name_kernel(result)) in own:
            others[kernel].append(result)
    return [
        CauseGroup(sorted(failures.results, key=_rank), cause, str(failures.shared))
        for kernel in own
        for cause, failures in _divide(Failures(own[kernel], others[kernel]))
    ]


def _name_kernel(result: Result) -> object:
    return result.backend, result.kernel, result.op


def _divide(rest: Failures) -> list[tuple[Cause | None, Failures]]:
    """Take out the failures whose own check has shown their cause, and weigh the others."""
    groups: list[tuple[Cause | None, Failures]] = []
    for rule in PLAIN_RULES:
        if rest.results and (found := rule(rest)):
            taken = set(map(id, found.results))
            groups.append((found.cause, rest.select(found.results)))
            rest = rest.select(result for result in rest.results if id(result) not in taken)
    groups += _weigh_by_symptom(rest)
    return sorted(groups, key=lambda group: _rank_group(*group))


def _rank_group(cause: Cause | None, failures: Failures) -> tuple[bool, ...]:
    """Sort first what may go unnoticed, and last what a contract could rule out."""
    kind, results = cause and cause.kind, failures.results
    is_slight = all(result.status is Status.IMPRECISE for result in results)
    is_explained = all(result.explained_by for result in results)
    # A stale plan may pass for ignored strides, since a contiguous copy gets another plan.
    is_last = kind is Kind.INHERITED, is_slight, kind is Kind.INTERFACE, is_explained
    return *is_last, kind is not Kind.STALE


def _weigh_by_symptom(failures: Failures) -> Iterator[tuple[Cause | None, Failures]]:
    by_symptom: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in failures.results:
        symptoms = [finding.kind[1] for finding in result.findings] or ["crash"]
        symptom = next((s for s in _SYMPTOMS if s in symptoms), symptoms[0])
        errors = [f.first_line for f in result.findings if f.symptom == symptom == "exception"]
        by_symptom[symptom, re.sub(r"0x\w+|\d[\d, x]*", "#", "".join(errors[:1]))].append(result)
    for (symptom, _), results in by_symptom.items():
        group = failures.select(results)
        yield find_cause(group) if symptom == "value" else describe_symptom(group, symptom), group


def _rank(result: Result) -> tuple[int, ...]:
    """Sort the plainest of the clear failures first."""
    is_slight = result.status is Status.IMPRECISE or (result.budget_used or 2) < 2
    is_special = result.check != "parity", bool(result.explained_by)
    return LABELS.index(get_label(result)), *is_special, is_slight, result.settings.count(",")
