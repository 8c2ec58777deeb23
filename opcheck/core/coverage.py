"""Was all that was asked for judged? `measure_coverage` decides that for every way in."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from fnmatch import fnmatchcase

from opcheck.core.case import INPLACE, OUT
from opcheck.core.dtypes import TESTABLE_DTYPES
from opcheck.core.result import (
    FORM_NOT_LISTED,
    GRADIENT,
    TOO_SLOW,
    Result,
    Status,
    Unjudged,
    checked_something,
)
from opcheck.core.wording import abbreviate

_EXPLANATIONS: dict[str, str] = {
    # A tensor may have several causes. The first of these is the one to mend.
    Unjudged.FORWARD_ONLY: "{note}",
    Unjudged.NO_BACKWARD_METHOD: "the backward pass never ran where an autograd Function has none",
    Unjudged.NO_BACKWARD: "the backward pass never ran ({note})",
    Unjudged.RAISED: "the kernel never gives an answer for it",
    Unjudged.ZEROS_PASS: "the error budget is so wide that zeros would pass too",
    Unjudged.UNCHANGED_PASSES: "the error budget is so wide that no update at all would pass too",
    Unjudged.TIED: "it depends on choices at ties that the kernel's results do not show. Return "
    "the indices too, unchanged, or give inputs without ties",
    Unjudged.DECLINED: "the kernel declines the cases that could have shown a fault ({note})",
    Unjudged.UNDEFINED: "the reference gives NaN, so that a wrong answer would pass",
    Unjudged.ZERO_INPUT: "an input is all zeros, so the answer is all zeros or ones whatever the "
    "formula. Give that input other values",
}
BACKWARD_CAUSES = (Unjudged.NO_BACKWARD_METHOD, Unjudged.NO_BACKWARD)
# Without parity, these checks answer for the gradients.
GRADIENT_CHECKS = ("modes", "second")
# Other sizes and scales do not make up for these in the very call that the user gave.
_DUE_IN_OWN_CASES = (Unjudged.DECLINED, Unjudged.NO_BACKWARD, Unjudged.UNDEFINED)
_LONGEST_NOTE = 200
_DTYPE_RANKS = {dtype: rank for rank, dtype in enumerate(TESTABLE_DTYPES)}
NOT_LISTED = "the backend does not list this op"
_FORM_NAMES = {OUT: "the out= form", INPLACE: "the in-place form"}


@dataclass(frozen=True)
class Request:
    """What the user named. A default names nothing, and so asks only for what is on offer.

    ops: names or globs. missing_dtypes: as the backend declares them.
    is_given: the op's inputs hold the user's own values.
    own_cases: the ids of the cases that are the user's own call.
    is_filtered: `where=` selects the cases, and so may leave none of a dtype.
    without_parity: the dtypes in which `where=` leaves parity no case.
    is_sample: only some cases were asked for, and the telling ones may be among the others.
    """

    ops: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    checks: Sequence[str] = ()
    toggles: Sequence[str] = ()
    missing_dtypes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    is_given: bool = False
    own_cases: Collection[str] = ()
    is_filtered: bool = False
    without_parity: Collection[str] = ()
    is_sample: bool = False

    def has_parity(self, dtype: str) -> bool:
        return (not self.checks or "parity" in self.checks) and dtype not in self.without_parity

    def is_evidence(self, result: Result) -> bool:
        """True if the result's check is the one that holds tensors to the reference."""
        return result.check in (("parity",) if self.has_parity(result.dtype) else GRADIENT_CHECKS)


class Lack(Enum):
    """What went unjudged, which decides the argument that would excuse it."""

    EVERYTHING = auto()
    OP = auto()
    DTYPE = auto()
    CHECK = auto()
    TOGGLE = auto()
    BACKWARD = auto()
    TENSOR = auto()
    VALUES = auto()
    TIME = auto()


# What a shortfall's name is the name of.
_KINDS = {Lack.CHECK: "the check", Lack.TOGGLE: "the toggle", Lack.TIME: "cases of the check"}


@dataclass(frozen=True)
class Shortfall:
    """Something that no case judged.

    name: that of the check, or the toggle with its value. cause: one of `Unjudged`, for tensors.
    """

    lack: Lack
    why: str
    op: str = ""
    kernel: str | None = None
    dtypes: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    name: str | None = None
    cause: str | None = None

    @property
    def subject(self) -> str:
        """What went unjudged, such as "grad.weight of linear in float16"."""
        op = f"{self.op}/{self.kernel}" if self.kernel else self.op
        part = (
            _FORM_NAMES.get(self.name, f"{_KINDS.get(self.lack)} {self.name}")
            if self.name
            else abbreviate(self.tensors, 3)
        )
        subject = " of ".join(filter(None, [part, op]))
        return " in ".join(filter(None, [subject, ", ".join(self.dtypes)]))

    def concerns(self, op: str, kernel: str | None, dtype: str) -> bool:
        """True if this op and dtype is among what went unjudged. No kernel stands for any."""
        is_of_op = fnmatchcase(op, self.op) if self.op else not self.name
        is_of_kernel = kernel is None or self.kernel in (None, kernel)
        return is_of_op and is_of_kernel and dtype in (self.dtypes or [dtype])

    def describe(self, advice: Mapping[Lack, str]) -> str:
        """Say what went unjudged and why. advice: for each lack, the caller's words for its fix."""
        opening = f"not checked: {self.subject}" if self.subject else "nothing was checked"
        return f"{opening}: {self.why}. {advice.get(self.lack, '')}".strip()


@dataclass(frozen=True)
class Coverage:
    """What one backend's results leave out.

    unjudged: it was asked for, so each one fails the run. not_offered: it is only to be named.
    """

    unjudged: list[Shortfall]
    not_offered: list[Shortfall]


def measure_coverage(
    results: Sequence[Result], request: Request, is_whole: bool = True
) -> Coverage:
    """Find what one backend's results leave unjudged.

    is_whole: False for a shard, which holds each of its ops in only some dtypes.
    """
    by_op = _group(results, "op")
    unjudged, not_offered = list[Shortfall](), list[Shortfall]()
    for own in by_op.values():
        for in_dtype in _group(own, "dtype").values():
            for of_kernel in _group(in_dtype, "kernel").values():
                # Failing those, any check shows at least whether the backward pass ran.
                evidence = list(filter(request.is_evidence, of_kernel)) or of_kernel
                for shortfall in _find_unjudged_tensors(evidence, request):
                    is_excused = _is_excused(shortfall, evidence, request)
                    (not_offered if is_excused else unjudged).append(shortfall)
                unjudged += _find_too_slow(of_kernel)
    if is_whole:
        offered = {op for op, own in by_op.items() if _is_offered(own)}
        wholes = [*_find_untaken(by_op, offered, request), *_find_declined_checks(by_op, request)]
        for shortfall, is_asked in wholes:
            (unjudged if is_asked else not_offered).append(shortfall)
        unjudged += [] if unjudged else _find_idle_selections(results, offered, request)
        unjudged += _find_filtered_dtypes(by_op, request)
        unjudged += [] if unjudged else _find_constant_answers(results, request)
    else:
        unjudged += _find_untaken_in_shard(by_op, request)
    return Coverage(_merge_dtypes(unjudged), _merge_dtypes(not_offered))


def _find_unjudged_tensors(evidence: Sequence[Result], request: Request) -> Iterator[Shortfall]:
    """Yield the tensors that no case judged, in the results of one kernel, op and dtype."""
    judged = {name for result in evidence for name in result.judged}
    if not (judged or _is_offered(evidence)):
        return
    causes: dict[str, dict[Unjudged, Result]] = defaultdict(dict)
    due: dict[str, dict[Unjudged, Result]] = defaultdict(dict)
    for result in evidence:
        is_own = result.id.split(":", 2)[-1] in request.own_cases
        for name, cause in (result.unjudged or {}).items():
            if result.check != "parity" and not name.startswith(GRADIENT):
                continue
            if cause == Unjudged.NO_BACKWARD_METHOD or (is_own and cause in _DUE_IN_OWN_CASES):
                due[name].setdefault(cause, result)
            elif is_own or cause != Unjudged.ZERO_INPUT:
                causes[name].setdefault(cause, result)
    causes = {name: own for name, own in causes.items() if name not in judged} | due
    by_cause: dict[Unjudged, list[str]] = defaultdict(list)
    for name, own in causes.items():
        by_cause[min(own, key=list(_EXPLANATIONS).index)].append(name)
    op, kernel, dtypes = evidence[0].op, evidence[0].kernel, (evidence[0].dtype,)
    for cause, names in by_cause.items():
        why = _EXPLANATIONS[cause].format(note=_quote_note([causes[names[0]][cause]]))
        lack = Lack.BACKWARD if cause in BACKWARD_CAUSES else Lack.TENSOR
        yield Shortfall(lack, why, op, kernel, dtypes, tuple(names), cause=cause)


def _find_too_slow(results: Sequence[Result]) -> list[Shortfall]:
    """Time differs by machine and load, so a case that was given up for it is never excused."""
    slow = [result for result in results if (result.note or "").startswith(TOO_SLOW)]
    return [
        Shortfall(Lack.TIME, _quote_note([r]), r.op, r.kernel, (r.dtype,), name=r.check)
        for r in slow[:1]
    ]


def _find_untaken(
    by_op: Mapping[str, list[Result]], offered: set[str], request: Request
) -> Iterator[tuple[Shortfall, bool]]:
    """Yield each op, dtype and kernel that took no case, and whether it was asked for."""
    for op, results in by_op.items():
        if op not in offered:
            yield Shortfall(Lack.OP, _quote_note(results), op), op in request.ops and bool(offered)
            continue
        for dtype, own in _group(results, "dtype").items():
            if not _is_offered(own):
                is_asked = dtype in request.dtypes and not _is_declared_missing(op, dtype, request)
                yield Shortfall(Lack.DTYPE, _quote_note(own), op, dtypes=(dtype,)), is_asked
        for kernel, own in _group(results, "kernel").items():
            if not _is_offered(own):
                yield Shortfall(Lack.OP, _quote_note(own), op, kernel), False


def _find_untaken_in_shard(
    by_op: Mapping[str, list[Result]], request: Request
) -> Iterator[Shortfall]:
    """Yield each named op that took no case here, where no other shard can make up for that."""
    for op in filter(request.ops.__contains__, by_op):
        for dtype, own in _group(by_op[op], "dtype").items():
            if all(result.note == NOT_LISTED for result in own):
                yield Shortfall(Lack.OP, NOT_LISTED, op, dtypes=(dtype,))
            elif dtype in request.dtypes and not _is_offered(own):
                yield Shortfall(Lack.DTYPE, _quote_note(own), op, dtypes=(dtype,))


def _find_declined_checks(
    by_op: Mapping[str, list[Result]], request: Request
) -> Iterator[tuple[Shortfall, bool]]:
    """Yield each check and named toggle that was declined throughout, on a named op or on all."""
    every = [result for own in by_op.values() for result in own]
    scopes = {op: own for op, own in by_op.items() if op in request.ops and checked_something(own)}
    reported = set()
    for op, results in [*scopes.items(), ("", every)] if checked_something(every) else ():
        groups = {(Lack.CHECK, check): own for check, own in _group(results, "check").items()}
        groups |= {
            (Lack.TOGGLE, key): own for key, own in _group_by_toggle(results, request).items()
        }
        for (lack, name), own in groups.items():
            if all(r.status is Status.UNSUPPORTED for r in own) and (op or name not in reported):
                reported.add(name)
                is_asked = lack is Lack.TOGGLE or name in request.checks
                # Most ops have no such form anywhere, so one that nobody listed is not missed.
                is_unlisted = any((r.note or "").startswith(FORM_NOT_LISTED) for r in own)
                if name != "parity" and (is_asked or not is_unlisted):
                    yield Shortfall(lack, _quote_note(own), op, name=name), is_asked


def _group_by_toggle(results: Iterable[Result], request: Request) -> dict[str, list[Result]]:
    """Group by each value of a named toggle. Cases with gradients, if any, stand for the rest."""
    groups = defaultdict(list)
    for result in results if request.toggles else ():
        for word in result.settings.split(","):
            if word.startswith("+") and word[1:].partition("=")[0] in request.toggles:
                groups[word[1:]].append(result)
    return {
        key: [result for result in own if "gradients=off" not in result.settings] or own
        for key, own in groups.items()
    }


def _find_idle_selections(
    results: Sequence[Result], offered: set[str], request: Request
) -> Iterator[Shortfall]:
    """Yield the whole run, or each named glob and dtype, if it led to no conclusive case."""
    if not checked_something(results):
        yield Shortfall(Lack.EVERYTHING, _quote_note(results))
        return
    for glob in request.ops:
        own = [result for result in results if fnmatchcase(result.op, glob)]
        if own and not any(fnmatchcase(op, glob) for op in offered):
            yield Shortfall(Lack.OP, _quote_note(own), glob)
    for dtype, own in _group(results, "dtype").items():
        if dtype in request.dtypes and not _is_offered(own):
            yield Shortfall(Lack.DTYPE, _quote_note(own), dtypes=(dtype,))


def _find_filtered_dtypes(
    by_op: Mapping[str, list[Result]], request: Request
) -> Iterator[Shortfall]:
    """Yield each named dtype in which the filter left an op no case."""
    for op, results in by_op.items() if request.is_filtered else ():
        for dtype in request.dtypes:
            if all(result.dtype != dtype for result in results):
                yield Shortfall(Lack.DTYPE, "where= leaves no case", op, dtypes=(dtype,))


def _find_constant_answers(results: Sequence[Result], request: Request) -> Iterator[Shortfall]:
    """Yield a shortfall if the user's values judged nothing. A catalogue op may be constant."""
    evidence = [result for result in results if request.is_evidence(result)]
    if request.is_given and evidence and not any(result.judged for result in evidence):
        yield Shortfall(
            Lack.VALUES,
            "on these inputs the reference gives only zeros or ones, so a kernel that computes "
            "nothing would pass",
        )


def _is_offered(results: Sequence[Result]) -> bool:
    """True if the kernel took some case that has data."""
    parity = (result for result in results if result.check == "parity")
    causes = {cause for result in parity for cause in (result.unjudged or {}).values()}
    return checked_something(results) or bool(causes - {Unjudged.DECLINED})


def _is_excused(shortfall: Shortfall, results: Sequence[Result], request: Request) -> bool:
    """True if the backend or the user has said that these tensors would go unjudged."""
    judged = [name for result in results for name in result.judged]
    # A sample may miss a tensor's telling cases, and so may a run without the catalogue's parity.
    is_chance = request.is_sample and bool(judged)
    if not (request.is_given or request.has_parity(shortfall.dtypes[0])):
        is_chance |= any(name.startswith(GRADIENT) for name in judged)
        # A dtype that takes only trivial cases here counts as not offered, unless it was named.
        is_named = shortfall.dtypes[0] in request.dtypes
        is_chance |= shortfall.cause == Unjudged.DECLINED and not is_named
    return (
        shortfall.cause == Unjudged.FORWARD_ONLY
        or (is_chance and shortfall.lack is Lack.TENSOR)
        or _is_declared_missing(shortfall.op, shortfall.dtypes[0], request)
    )


def _is_declared_missing(op: str, dtype: str, request: Request) -> bool:
    """True if the backend disowns the dtype for this op, and the user did not name both."""
    is_named = op in request.ops and dtype in request.dtypes
    return not is_named and lacks_dtype(request.missing_dtypes, op, dtype)


def lacks_dtype(missing_dtypes: Mapping[str, Sequence[str]], op: str, dtype: str) -> bool:
    """True if a backend's `missing_dtypes` has this dtype for the op."""
    return any(dtype in own and fnmatchcase(op, glob) for glob, own in missing_dtypes.items())


def _quote_note(results: Iterable[Result]) -> str:
    note = next((r.note.strip() for r in results if r.note and r.note.strip()), "no case has data")
    return note.splitlines()[0][:_LONGEST_NOTE].rstrip(".: ")


def _group(results: Iterable[Result], key: str) -> dict[str, list[Result]]:
    """Group by a field, in an order that does not depend on which worker or shard was first."""
    groups = defaultdict(list)
    for result in results:
        groups[getattr(result, key)].append(result)
    order = sorted(groups, key=lambda name: (_DTYPE_RANKS.get(name, -1), name or ""))
    return {name: groups[name] for name in order}


def _merge_dtypes(shortfalls: Iterable[Shortfall]) -> list[Shortfall]:
    merged: dict[Shortfall, Shortfall] = {}
    for shortfall in shortfalls:
        key = replace(shortfall, dtypes=(), why="")
        first = merged.get(key, replace(shortfall, dtypes=()))
        merged[key] = replace(first, dtypes=first.dtypes + shortfall.dtypes)
    return list(merged.values())
