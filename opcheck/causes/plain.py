"""The causes that a check or a symptom shows by itself, with nothing left to weigh.

Notes are read as text, so that results of any version get their cause.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opcheck.causes.cause import Cause, Kind
from opcheck.causes.failures import Failures
from opcheck.causes.least import REPEATING_VIEW, VIEW, parse_settings
from opcheck.causes.precision import find_precision
from opcheck.core.case import SECOND
from opcheck.core.result import Result
from opcheck.core.wording import abbreviate

# Opens a line of a failure's note.
INHERITED = "PyTorch's own kernel gives the same wrong results"
_KNOWN_FAULT = re.compile(f"{INHERITED}, in its known fault (.*?): (.*)")
_STALE = re.compile("wrong after a call (.*): a cache (?:or plan )?is stale")
_SETTING = re.compile("the smallest setting that causes it: (.*)")
_ON_STREAMS = re.compile("default stream is held up|slow producer|on a side stream")
_BY_SYMPTOM = {
    "shape": Cause(Kind.INTERFACE, "a result has the wrong shape"),
    "dtype": Cause(Kind.INTERFACE, "a result has the wrong dtype"),
    "storage": Cause(Kind.INTERFACE, "a result has the wrong sparse storage, or bad indices"),
    "missing": Cause(Kind.INTERFACE, "a result or a gradient is left out"),
    "accepted": Cause(Kind.INTERFACE, "an invalid call is accepted"),
    "crash": Cause(Kind.INTERFACE, "the process died, hung or lost its device"),
    "grade": Cause(Kind.PRECISION, "it is less accurate than the grade that was demanded"),
    "side-effect": Cause(Kind.OVERWRITE, "it changes something that it should only read"),
    "toggle": Cause(Kind.TOGGLE, "a toggle changes more than it declares"),
    "unoptimised": Cause(Kind.BLOCK, "the block runs without the optimisation that was asked for"),
    "sanitizer": Cause(Kind.BOUNDS, "compute-sanitizer saw a bad access"),
    "replay": Cause(
        Kind.STALE,
        "a graph's replay differs from an eager run",
        advice="Look for a pointer or a value that the capture keeps.",
    ),
}


class Found(NamedTuple):
    cause: Cause
    results: Sequence[Result]


def describe_symptom(failures: Failures, symptom: str) -> Cause | None:
    """Return the cause that a symptom is in itself. Wrong values are none."""
    if symptom == "missing" and all(result.check == SECOND for result in failures.results):
        advice = "Look for a tensor that the backward pass takes for a constant."
        return Cause(Kind.DERIVATIVE, "a second derivative is left out", advice=advice)
    if symptom != "exception":
        return _BY_SYMPTOM.get(symptom)
    first = next(f for f in failures.results[0].findings if f.symptom == symptom)
    advice = "To decline a call that the kernel is not meant for, raise NotImplementedError."
    return Cause(Kind.INTERFACE, f"it raises {first.first_line}", advice=advice)


def _with_symptom(failures: Failures, *symptoms: str) -> list[Result]:
    if failures.symptoms.isdisjoint(symptoms):
        return []
    return [r for r in failures.results if any(f.kind[1] in symptoms for f in r.findings)]


def _with_field(failures: Failures, *fields: str) -> list[Result]:
    """Return the failures that a rerun under one of these fields of a contract has mended."""
    explained = (result for result in failures.results if result.explained_by)
    return [r for r in explained if r.explained_by and r.explained_by.to_json().keys() & {*fields}]


def _join(*lists: Sequence[Result]) -> list[Result]:
    return list({id(result): result for each in lists for result in each}.values())


def _list_views(result: Result) -> set[str]:
    return {key + view for key, view in parse_settings(result.settings).items() if VIEW in key}


def _find_inherited(failures: Failures) -> Found | None:
    if not (wrong := failures.has_note(INHERITED)):
        return None
    matches = filter(None, (_KNOWN_FAULT.search(result.note or "") for result in wrong))
    reasons = {match[1]: match[2] for match in matches}
    if not reasons:  # only one case was tried, and the others may have its cause
        return None
    lower = find_precision(failures.select(wrong))
    headline = f"it passes on a fault of PyTorch's own: {abbreviate(list(reasons), 2)}"
    evidence = " ".join([*list(reasons.values())[:2], f"{INHERITED}."])
    return Found(Cause(Kind.INHERITED, headline, evidence, lower.advice if lower else ""), wrong)


def _find_strides(failures: Failures) -> Found | None:
    if not (mended := _with_field(failures, "contiguous", "aligned")):
        return None
    contracts = [result.explained_by.list_tensors() for result in mended if result.explained_by]
    strided, offset = (
        list(dict.fromkeys(name for each in contracts for name in each.get(field, ())))
        for field in ("contiguous", "aligned")
    )
    names = abbreviate(strided or offset, 3)
    # No rerun is tried on a crash, or where a pass could be chance.
    untried = _with_symptom(failures, "varies", "crash")
    views = {view for r in mended for view in _list_views(r) if view.partition(VIEW)[0] in names}
    evidence = "The same values pass in a contiguous copy."
    if not strided:
        advice = "Check the address before a vector load."
        cause = Cause(Kind.STRIDES, f"it takes {names} to be aligned to 16 bytes", evidence, advice)
    elif len(_with_symptom(failures.select(mended), "exception")) == len(mended):
        advice = "Call .contiguous() first, or raise NotImplementedError."
        cause = Cause(Kind.STRIDES, f"it raises if {names} is not contiguous", evidence, advice)
    else:
        advice = "Index by the strides, or call .contiguous() first."
        cause = Cause(Kind.STRIDES, f"the strides of {names} are ignored", evidence, advice)
    repeating = [
        result
        for result in failures.results
        if (view := REPEATING_VIEW.search(result.settings)) and view[2] in strided
    ]
    return Found(cause, _join(mended, repeating, [r for r in untried if _list_views(r) & views]))


def _find_stream(failures: Failures) -> Found | None:
    noted = [result for result in failures.results if _ON_STREAMS.search(result.note or "")]
    if not (wrong := _join(noted, _with_field(failures, "default_stream"))):
        return None
    advice = "Launch every kernel, copy and memset on the current stream."
    evidence = "The same call is right on the default stream."
    return Found(Cause(Kind.STREAM, "it works on the wrong stream", evidence, advice), wrong)


def _find_stray_writes(failures: Failures) -> Found | None:
    if not (wrong := _with_symptom(failures, "out-of-bounds")):
        return None
    advice = "Mask the stores of the last tile."
    return Found(Cause(Kind.BOUNDS, "it writes out of bounds", advice=advice), wrong)


def _find_overwritten_input(failures: Failures) -> Found | None:
    findings = ((result, f) for result in failures.results for f in result.findings)
    changed = [(r, f.tensor) for r, f in findings if f.text.startswith("the kernel changed it")]
    mended = _with_field(failures, "overwrites", "backward_once")
    if not (changed or mended):
        return None
    names = abbreviate(list(dict.fromkeys(name for _, name in changed)), 3)
    headline = f"it overwrites {names or 'an input, or what it has saved for the backward pass'}"
    cause = Cause(Kind.OVERWRITE, headline, advice="Work in a copy.")
    return Found(cause, _join([result for result, _ in changed], mended))


def _find_shared_buffer(failures: Failures) -> Found | None:
    advice = "Look for a static buffer or a shared workspace."
    if wrong := _with_symptom(failures, "overwritten"):
        cause = Cause(Kind.OVERWRITE, "a later call overwrites its results", advice=advice)
        return Found(cause, _join(wrong, _list_effects(failures)))
    if wrong := failures.has_note("another call comes between"):
        headline = "a later call overwrites what it keeps for the backward pass"
        return Found(Cause(Kind.OVERWRITE, headline, advice=advice), wrong)
    return None


def _list_effects(failures: Failures) -> list[Result]:
    """List the failures that memory with the wrong contents may have led to, in any check."""
    return _with_symptom(failures, "value", "varies", "toggle")


def _find_unwritten(failures: Failures) -> Found | None:
    if not (failures.has_note("never wrote") or failures.has_note("what memory held")):
        return None
    cause = Cause(
        Kind.STALE,
        "it reads or returns memory that it never wrote",
        "The answer changes with what its fresh allocations hold.",
        "Look for torch.empty where zeros are needed, or elements that no thread stores.",
    )
    return Found(cause, _list_effects(failures))


def _find_stray_reads(failures: Failures) -> Found | None:
    if not failures.has_note("reads outside its inputs"):
        return None
    evidence = "The answer changes with the memory round its inputs."
    advice = "Mask the loads of the last tile, and check each index."
    cause = Cause(Kind.BOUNDS, "it reads out of bounds", evidence, advice)
    return Found(cause, _list_effects(failures))


def _find_stale(failures: Failures) -> Found | None:
    matches = (_STALE.search(result.note or "") for result in failures.results)
    if not (match := next(filter(None, matches), None)):
        return None
    cause = Cause(
        Kind.STALE,
        "a cache or a plan is stale",
        f"A call that is right alone is wrong after one {match[1]}.",
        "Check what the cache's key leaves out.",
    )
    return Found(cause, _list_effects(failures))


def _find_bad_masks(failures: Failures) -> Found | None:
    wrong = _join(_with_symptom(failures, "randomness"), failures.has_note("the same seed"))
    checked = [r for r in _with_symptom(failures, "value") if r.check == "random"]
    if wrong:
        advice = "Check how the seed and the generator's offset are used."
        cause = Cause(Kind.RANDOMNESS, "its masks are not fair, fresh and repeatable", "", advice)
        return Found(cause, _join(wrong, checked, _with_symptom(failures, "varies")))
    if checked and not any(f.tensor == "output" for r in checked for f in r.findings):
        headline = "the backward pass does not use the forward pass's mask"
        return Found(Cause(Kind.RANDOMNESS, headline), checked)
    return None


def _find_race(failures: Failures) -> Found | None:
    if not (varying := _with_symptom(failures, "varies")):
        return None
    cause = Cause(
        Kind.RACE,
        "the same call gives other bits: a race, or a sum in no fixed order",
        advice="If atomics are meant to do that, declare the kernel non-deterministic.",
    )
    is_erratic = any(least.reruns.is_erratic for least in failures.least)
    return Found(cause, _list_effects(failures) if is_erratic else varying)


def _find_setting(failures: Failures) -> Found | None:
    matches = [(r, found[1]) for r in failures.results if (found := _SETTING.search(r.note or ""))]
    if not matches:
        return None
    wrong, settings = [r for r, _ in matches], list(dict.fromkeys(x for _, x in matches))
    lower = find_precision(failures.select(wrong))
    evidence = f"There {lower.headline}." if lower else ""
    return Found(
        Cause(Kind.TOGGLE, f"it is wrong under {abbreviate(settings, 2)}", evidence), wrong
    )


# In order: an earlier cause may bring about the symptoms of a later one.
PLAIN_RULES: Sequence[Callable[[Failures], Found | None]] = (
    _find_inherited,
    _find_stream,
    _find_stale,
    _find_shared_buffer,
    _find_strides,
    _find_overwritten_input,
    _find_stray_writes,
    _find_stray_reads,
    _find_unwritten,
    _find_bad_masks,
    _find_race,
    _find_setting,
)
