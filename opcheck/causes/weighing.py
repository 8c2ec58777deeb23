"""Weighs the evidence on failures that no check has explained by itself."""

import re

from opcheck.causes.cause import Cause, Kind
from opcheck.causes.errors import find_factor, find_form, find_formula
from opcheck.causes.failures import Failures
from opcheck.causes.inputs import find_hard_values
from opcheck.causes.options import find_ignored_option, find_mode, find_needed_option
from opcheck.causes.precision import find_narrow_step, find_precision
from opcheck.causes.sizes import find_size, find_tail, find_unread_end

_FIRST_NODE = re.compile("the first node that goes wrong: (.*)")


def _find_block_fault(failures: Failures) -> Cause | None:
    if failures.has_note("no node goes wrong while"):
        evidence = "It is right while the result of every node is read."
        return Cause(Kind.BLOCK, "a fusion or a rewrite changes what the block computes", evidence)
    matches = (_FIRST_NODE.search(result.note or "") for result in failures.results)
    if match := next(filter(None, matches), None):
        advice = "If that op passes by itself, look at the passes that fuse or rewrite it."
        return Cause(Kind.BLOCK, f"the block goes wrong at {match[1]}", advice=advice)
    return None


# In order: the more a rule demands of the evidence, the earlier it comes.
_FOR_VALUES = (
    _find_block_fault,
    find_mode,
    find_ignored_option,
    find_form,
    find_unread_end,
    find_tail,
    find_precision,
    find_hard_values,
    find_narrow_step,
    find_size,
    find_needed_option,
    find_factor,
    find_formula,
)
_FOR_OTHERS = (find_ignored_option,)


def find_cause(failures: Failures, symptom: str) -> Cause | None:
    """Return the one cause of failures that have this symptom, or None if the evidence is open."""
    rules = _FOR_VALUES if symptom == "value" else _FOR_OTHERS
    return next(filter(None, (rule(failures) for rule in rules)), None)
