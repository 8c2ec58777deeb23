"""Parses a result's id back into its case."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from opcheck.blocks.definition import BLOCK_PREFIX
from opcheck.cases.settings import split_setting
from opcheck.cases.space import Space
from opcheck.checks import CHECKS, find_checks
from opcheck.checks.forms import can_take_form
from opcheck.checks.gradients import has_tangents, is_mode_applicable
from opcheck.checks.scenario import get_scenario
from opcheck.core.case import FORMS, JVP, Case, format_value
from opcheck.core.errors import UsageError, require, unknown_name
from opcheck.core.identities import IDENTITIES
from opcheck.core.toggles import CUDA_GRAPHS
from opcheck.reference.definition import Op
from opcheck.runner.catalogue import load_catalogue


class ParsedId(NamedTuple):
    backend: str
    kernel: str | None
    check: str
    case: Case


def parse_id(result_id: str, ops: Mapping[str, Op] | None = None) -> ParsedId:
    """Parse backend:check:op:dtype:settings. ops: by default the catalogue."""
    ops = ops or load_catalogue()
    parts = result_id.strip().split(":")
    if len(parts) != 5:
        raise UsageError(f"{result_id!r} is no id. An id reads backend:check:op:dtype:settings")
    owner, check, name, dtype, words = parts
    require("check", check, CHECKS)
    if name.startswith(BLOCK_PREFIX) and name not in ops:
        raise UsageError(
            f"{unknown_name('block', name, ops)}\nA block of your own needs: --block FILE"
        )
    op = ops[require("op", name, ops)]
    words, setting = split_setting(words)
    space = choose_space(op, check, f",{words}".partition(",ordeal=")[2].partition(",")[0])
    case = space.parse(name, require(f"dtype of {name}", dtype, op.spec.dtypes), words)
    case = replace(case, setting=setting)
    if case.ordeal:
        form = get_scenario(case.ordeal).check or check
        owners = [form] if form in FORMS else ["determinism", "memory", "replay"]
        cases = (c for own in owners for c in CHECKS[own].list_cases(op, dtype, "full"))
        require(f"ordeal of {name}", case.ordeal, dict.fromkeys(str(c.ordeal) for c in cases))
    require_judgeable(op, check, case)
    backend, _, kernel = owner.partition("/")
    return ParsedId(backend, kernel or None, check, case)


def choose_space(op: Op, check: str, ordeal: str | None) -> Space:
    """Return the space that a check, under a scenario if given, draws the op's cases from."""
    space = op.mask_probes if check == "random" else get_scenario(ordeal).get_space(op)
    if space is None:
        raise UsageError(f"{op.spec.name} is not random. Use the check parity")
    return space


def require_judgeable(op: Op, check: str, case: Case) -> None:
    """Refuse a case that the check cannot judge."""
    if find_checks(case) != ([] if check in ("parity", "random") else [check]):
        raise UsageError(
            f"these settings do not go with the check {check}. The checks modes, second and jvp "
            "need gradients=MODE, identities needs identity=NAME, determinism, memory, out and "
            "inplace need ordeal=NAME, toggles needs +NAME=VALUE, replay needs both, invalid needs "
            "invalid=NAME, large needs large=NAME, long needs long=SIZE, and no other check takes "
            "those"
        )
    if check == "replay" and dict(case.setting).get(CUDA_GRAPHS.name, "0") == "0":
        raise UsageError(f"the check replay needs +{CUDA_GRAPHS.name}=1")
    if check in FORMS and not can_take_form(op, case):
        raise UsageError(f"ordeal={case.ordeal} does not apply here. Copy an id from a run.")
    is_undefined = check == "second" and op.gradient_projections
    if (
        is_undefined
        or not is_mode_applicable(case)
        or (check == JVP and not has_tangents(op, case))
    ):
        raise UsageError(f"gradients={case.gradients} does not apply here. Copy an id from a run.")
    if case.identity:
        own = {key: identity for key, identity in IDENTITIES.items() if case.op in identity.ops}
        held = own[require("identity", case.identity, own)].held
        if any(case.params[option] != value for option, value in held.items()):
            needed = ",".join(f"{option}={format_value(value)}" for option, value in held.items())
            raise UsageError(f"identity={case.identity} needs {needed}")
