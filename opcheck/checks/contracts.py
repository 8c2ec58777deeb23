"""Tells which cases a contract removes, by their description or by their data."""

from opcheck.cases.contracts import find_broken_field
from opcheck.checks.scenario import get_scenario
from opcheck.checks.trial import Trial
from opcheck.core.arrays import Array, DeviceArray
from opcheck.core.case import UPSTREAM, Case
from opcheck.core.contract import Contract
from opcheck.core.dtypes import FORMATS, all_finite, get_dtype_name, max_magnitude, to_float64
from opcheck.core.steps import UseSideStream


def find_breach(contract: Contract, case: Case) -> str | None:
    """Name a field of the contract that removes the case, whatever its data."""
    if not contract:
        return None
    if contract.default_stream and uses_side_stream(case):
        return "default_stream"
    return get_scenario(case.ordeal).find_breach(contract, case) or find_broken_field(
        contract, case
    )


def find_trial_breach(contract: Contract, trial: Trial) -> str | None:
    """Like `find_breach`, for a case that may have been made with no regard to this contract."""
    case = trial.case
    if (field := find_breach(contract, case)) or UPSTREAM not in case.layouts:
        return field
    # An upstream gradient with too few axes for its layout is misaligned instead.
    needs_alignment = contract != case.contract and contract.get_alignment(UPSTREAM) > 1
    upstream = trial.evaluation.call.upstream if needs_alignment else ()
    return "aligned" if any(buffer and buffer.offset for buffer in upstream) else None


def uses_side_stream(case: Case) -> bool:
    return UseSideStream() in get_scenario(case.ordeal).steps


def find_nonfinite(trial: Trial) -> str | None:
    """Name an input or an exact result that holds NaN, or a number too large for its dtype."""
    reference = trial.evaluation
    # What is written in place may start as `torch.empty` left it. If that matters, a result shows.
    for name, buffer in reference.call.all_buffers.items():
        if not (buffer.is_state or _is_finite(buffer.view())):
            return name
    if trial.case.invalid:
        return None
    state = [name for name, buffer in reference.inputs.items() if buffer.is_state]
    for name in (*reference.outputs, *state):
        form = FORMATS.get(reference.dtype(name))
        if form and not max_magnitude(trial.judge.exact(name)) <= form.largest:
            return name
    return None


def _is_finite(values: Array) -> bool:
    if get_dtype_name(values.dtype) not in FORMATS:
        return True
    return all_finite(values if isinstance(values, DeviceArray) else to_float64(values))
