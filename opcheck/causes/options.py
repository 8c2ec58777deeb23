"""Finds an option, an axis, a layout or a way to take gradients that a kernel gets wrong."""

from opcheck.causes.cause import OPEN, Cause, Kind
from opcheck.causes.conditions import DTYPE, Test
from opcheck.causes.failures import Failures
from opcheck.causes.least import VIEW, LeastCase, parse_settings
from opcheck.core.case import ACCUMULATE, FORMS, JVP, REPEAT, SECOND, WRITE
from opcheck.core.clues import Form, Inputs, Role
from opcheck.core.dtypes import HALF_DTYPES

_AXES = ("axis", "dim", "dims")
_KEYWORDS = (DTYPE, "values", "variation", "gradients", "ordeal", "identity", "long", "large")


def find_ignored_option(least: LeastCase) -> Cause | None:
    """Find the option or the axis under which the reference gives the kernel's answer."""
    if axes := least.reruns.swapped_axes:
        swapped = f"axes {axes[0]} and {axes[1]} of {least.reruns.swapped} swapped"
        evidence = f"Its answer is the reference's with {swapped}."
        return Cause(Kind.OPTION, "it works along another axis", evidence)
    # An option that only allows more answers, such as any order, would fit other faults too.
    is_reordered = least.pattern.form is Form.MOVED and not least.is_gross
    word = least.reruns.acts_as
    if not word or is_reordered or least.list_needs(Role.MODE, Role.VALUES, Role.LAYOUT):
        return None
    given = f"{(key := word.partition('=')[0])}={least.words[key]}"
    evidence = f"Given {given}, its answer is the reference's for {word}."
    if least.is_gross and least.passing_dtypes and least.dtype not in HALF_DTYPES:
        # An option that is ignored is ignored in every dtype.
        evidence += f" It is right in {least.passing_dtypes[0]}, which takes another plan."
        advice = f"Check that the cache's key holds {key}."
        return Cause(Kind.STALE, "a cache or a plan is stale", evidence, advice)
    headline = "it works along another axis" if key in _AXES else f"it ignores {given}"
    return Cause(Kind.OPTION, headline, evidence)


def find_layout(least: LeastCase) -> Cause | None:
    if views := least.list_needs(Role.LAYOUT):
        return _describe_layout(" and ".join(views))
    return None


def find_mode(least: LeastCase) -> Cause | None:
    """Find a gradient mode or a scenario without which the case passes."""
    if scenario := least.list_needs(Role.SCENARIO):
        form = parse_settings(scenario[0]).get("ordeal", "").partition(".")[0]
        return Cause(Kind.OPTION, f"only its {form} form is wrong") if form in FORMS else OPEN
    if not least.list_needs(Role.MODE):
        return None
    mode = least.words["gradients"]
    # Hard values may say more of a path for frozen inputs than that it is one.
    return None if least.list_needs(Role.VALUES) and mode != SECOND else _describe_mode(mode)


def find_needed_option(least: LeastCase) -> Cause | None:
    """Find the options without which the case passes."""
    evidence = "The same case passes without that."
    if least.list_needs(Role.VALUES) or not least.is_clear:
        return OPEN
    if dtypes := least.list_needs(Role.DTYPE):
        advice = "Check that each operand is read in its own dtype."
        cause = Cause(Kind.DTYPE, f"it mishandles {' and '.join(dtypes)}", evidence, advice)
        return cause if least.is_gross else OPEN
    if not (needed := least.list_needs(Role.OPTION, Role.SHAPE)):
        return None
    if _may_only_expose(least):
        return OPEN
    return Cause(Kind.OPTION, f"it mishandles {' and '.join(needed)}", evidence)


def _may_only_expose(least: LeastCase) -> bool:
    """True if the options may only bring the shape or the values on which another fault shows."""
    is_extreme = {Inputs.LARGE, Inputs.TINY} & {*least.reruns.inputs} and not least.pattern.form
    is_only_shape = not least.list_needs(Role.OPTION)
    return bool(is_only_shape or is_extreme or least.is_rare or least.may_be_16_bit_rounding)


def find_shared_mode(failures: Failures) -> Cause | None:
    """Find a gradient mode, while some plain calls pass and none fails."""
    checks = {result.check for result in failures.results}
    if len(checks) > 1 or not any(result.check == "parity" for result in failures.others):
        return None
    return _describe_mode(check) if (check := checks.pop()) in (SECOND, JVP) else None


def find_shared_option(failures: Failures) -> Cause | None:
    """Find one option or layout that sets the failing cases apart."""
    conditions = [c for c in failures.shared.conditions if c.key != DTYPE]
    if len(conditions) != 1 or failures.shared.passing > failures.shared.failing:
        return None
    [only] = conditions
    if only.key.endswith(VIEW):
        return _describe_layout(only.text)
    is_option = only.test is Test.IS and only.key not in _KEYWORDS and only.key[0] != "+"
    return Cause(Kind.OPTION, f"it mishandles {only.text}") if is_option else None


def _describe_layout(views: str) -> Cause:
    advice = "Index by the strides, or call .contiguous() first."
    return Cause(Kind.STRIDES, f"it is wrong only with {views}", advice=advice)


def _describe_mode(mode: str) -> Cause:
    if mode == SECOND:
        advice = "Look for a tensor that the backward pass takes for a constant."
        return Cause(Kind.DERIVATIVE, "only its second derivatives are wrong", advice=advice)
    if mode.startswith(JVP):
        return Cause(Kind.DERIVATIVE, "only its forward-mode derivatives are wrong")
    if mode.startswith((ACCUMULATE, REPEAT, WRITE)):
        headline = "it mishandles what a gradient holds before the backward pass"
        return Cause(Kind.ACCUMULATION, headline, f"It is wrong only with gradients={mode}.")
    advice = "Look at the paths that skip work for an input that needs no gradient."
    return Cause(Kind.OPTION, f"it is wrong only with gradients={mode}", advice=advice)
