"""What a script needs to judge a long case's call, whose trial is that of a short one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from opcheck.cases.stretching import Stretch
from opcheck.checks.long import make_whole_trial
from opcheck.checks.stretches import find_stretches
from opcheck.checks.trial import Trial
from opcheck.core.arrays import Array, Shape
from opcheck.core.call import Call


def find_source(trial: Trial, calls: Sequence[Call]) -> tuple[Trial, Stretch | None]:
    """Return the trial that judged the last of a case's calls, and how it was stretched."""
    if not trial.case.long or _list_shapes(calls[-1]) == _list_shapes(trial.evaluation.call):
        return trial, None
    if not (stretches := find_stretches(trial.evaluation, trial.case)):
        return make_whole_trial(trial), None
    made = sum(_list_shapes(call) == _list_shapes(calls[-1]) for call in calls)
    return trial, stretches[min(made, len(stretches)) - 1]


def stretch_budget(stretch: Stretch, name: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Stretch a tensor's exported budget. Between the places of a spread, anything is allowed."""
    plain, elsewhere = replace(stretch, indices=frozenset()), np.inf if stretch.is_spread else None
    grown = {
        "exact": stretch.grow(name, arrays["exact"]),
        "allowed": plain.grow(name, arrays["allowed"], elsewhere),
    }
    if "also" in arrays:
        grown["also"] = np.array([stretch.grow(name, other) for other in arrays["also"]])
    return grown


def _list_shapes(call: Call) -> list[Shape]:
    return [buffer.shape for buffer in call.buffers.values()]
