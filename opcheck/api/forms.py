"""The `out=` and in-place forms of the function that `opcheck.check` is given."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from inspect import Parameter

from opcheck.backends.base import Backend, Kernel
from opcheck.backends.binding import get_parameters
from opcheck.checks import CHECKS
from opcheck.core.case import FORMS, INPLACE, OUT
from opcheck.core.errors import UsageError
from opcheck.core.spec import OpSpec
from opcheck.runner.plan import Plan

_KEYWORDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def add_forms(
    plan: Plan, backend: Backend, kernel: Kernel | None, given: Mapping[str, Kernel]
) -> Plan:
    """Give the backend its forms, and return a plan in which the given ones must be judged."""
    op, level = plan.ops[plan.items[0].op], plan.options.level
    name = op.spec.name
    for form, function in given.items():
        if not callable(function):
            raise UsageError(f"{form}= takes that form of the function, not {function!r}")
        if form not in plan.checks:
            raise UsageError(f"{form}= is given, but would not be tried. Add {form!r} to checks=")
        if not any(CHECKS[form].list_cases(op, item.dtype, level) for item in plan.items):
            raise UsageError(f"{name} has no cases for {form}= in these dtypes. Leave it out")
    forms = {**(_find_forms(kernel, op.spec) if kernel else {}), **given}
    for form in FORMS:
        if form in plan.options.checks and form not in forms:
            raise UsageError(f"the check {form} needs that form of the function, as {form}=")
    backend.out_ops, backend.inplace_ops = ({name: forms[f]} if f in forms else {} for f in FORMS)
    if plan.request.checks or not given:
        return plan
    return replace(plan, request=replace(plan.request, checks=("parity", *given)))


def _find_forms(kernel: Kernel, op: OpSpec) -> dict[str, Kernel]:
    """Return the forms that a kernel offers through optional parameters, as PyTorch's do."""
    optional = {
        parameter.name
        for parameter in get_parameters(kernel)
        if parameter.kind in _KEYWORDS and parameter.default is not Parameter.empty
    } - op.signature.parameters.keys()
    forms: dict[str, Kernel] = {OUT: kernel, INPLACE: partial(kernel, inplace=True)}
    return {form: function for form, function in forms.items() if form in optional}
