"""Finds an option, an axis or a way to take gradients that a kernel gets wrong."""

from opcheck.causes.cause import Cause, Kind
from opcheck.causes.failures import Failures, parse_settings
from opcheck.core.case import ACCUMULATE, FORMS, JVP, REPEAT, SECOND, WRITE
from opcheck.core.clues import Role


def find_mode(failures: Failures) -> Cause | None:
    """Find failures that only a gradient mode or a form of the call shows."""
    checks = {result.check for result in failures.results}
    if checks <= {SECOND, JVP}:
        which = "second" if SECOND in checks else "forward-mode"
        advice = "Look for a tensor that the backward pass takes for a constant."
        evidence = "Outputs and gradients are right."
        headline = f"its {which} derivatives are wrong"
        return Cause(Kind.DERIVATIVE, headline, evidence, advice * (SECOND in checks))
    if checks <= {*FORMS}:
        return Cause(Kind.OPTION, f"only its {' and '.join(sorted(checks))} form is wrong")
    modes = {parse_settings(result.settings).get("gradients", "") for result in failures.results}
    if all(mode.startswith((ACCUMULATE, REPEAT, WRITE)) for mode in modes):
        headline = "it mishandles what a gradient holds before the backward pass"
        return Cause(Kind.ACCUMULATION, headline, advice="Add to a gradient; do not store it.")
    if "" not in modes and checks <= {"modes", "parity"}:
        advice = "Look at the paths that skip work for an input that needs no gradient."
        return Cause(Kind.OPTION, "it is wrong only where some input is frozen", advice=advice)
    return None


def find_ignored_option(failures: Failures) -> Cause | None:
    """Find the option or the axis under which the reference gives the kernel's answer."""
    for _, reruns in failures.rerun:
        if reruns.swapped_axes:
            a, b = reruns.swapped_axes
            evidence = f"Its answer is the reference's with axes {a} and {b} swapped."
            return Cause(Kind.OPTION, "it works along another axis", evidence)
        if reruns.acts_as:
            key = reruns.acts_as.partition("=")[0]
            given = (reruns.usual | parse_settings(reruns.least or ""))[key]  # type: ignore[operator]
            evidence = f"Given {key}={given}, its answer is the reference's for {reruns.acts_as}."
            is_axis = key in ("axis", "dim", "dims")
            headline = "it works along another axis" if is_axis else f"it ignores {key}={given}"
            return Cause(Kind.OPTION, headline, evidence)
    return None


def find_needed_option(failures: Failures) -> Cause | None:
    """Find the options without which every rerun passed."""
    needed = failures.list_needs(Role.OPTION)
    if not needed:
        return None
    words = " and ".join(needed)
    return Cause(Kind.OPTION, f"it mishandles {words}", "The same case passes without that.")
