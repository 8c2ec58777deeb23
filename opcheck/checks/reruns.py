"""Runs a failing case again with one change at a time, to learn what its failure depends on."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from opcheck.checks import parity
from opcheck.checks.contracts import find_trial_breach
from opcheck.checks.misreadings import find_swapped_axes, find_unread
from opcheck.checks.trial import Trial
from opcheck.checks.wrong_elements import WrongElements
from opcheck.core.call import Call, Executor, Outcome
from opcheck.core.case import Case, format_value
from opcheck.core.clues import Inputs, Reruns, Role
from opcheck.core.errors import UsageError
from opcheck.core.operand import Operand
from opcheck.core.result import Finding, Status, Verdict

# Of one kernel, dtype and symptom: so many failures are rerun, and more if they are unlike those.
_ALWAYS, _AT_MOST = 1, 4
_MAX_ELEMENTS = 2**19
# For the search for the option under which the reference gives the kernel's answer.
_MAX_OPTIONS = 12
# The widest tile that a tail is looked for at.
_TILE = 128
_FEW = 4
_SYMPTOMS = {"value", "nonfinite", "shape", "dtype", "missing", "exception"}
# A fault of logic shows in float32 too. The two 16-bit types differ in range and in precision.
_OTHER_DTYPES = {
    "float64": ("float32",),
    "float32": ("float64",),
    "float16": ("float32", "bfloat16"),
    "bfloat16": ("float32", "float16"),
}
# The fields of a contract that would remove a case, whether or not they are why it fails.
_GUESSES = {"empty", "finite", "aliasing", "multiple_of"}
_SCENARIO_KEYS = ("ordeal", "identity")

Words = Sequence[str]


class Rerunner:
    """Reruns the first failures of each kind among a sequence of cases.

    allows: true for a case that the kernel may be called on.
    """

    def __init__(self, allows: Callable[[Case], bool]) -> None:
        self._allows = allows
        self._needs: dict[Hashable, list[set[str]]] = defaultdict(list)

    def rerun(
        self, kernel: Hashable, trial: Trial, verdict: Verdict, backend: Executor
    ) -> Reruns | None:
        """Return what reruns of a failure show, or None if enough like it have been rerun."""
        case, space = trial.case, trial.evaluation.op.space
        if verdict.explained_by and verdict.explained_by.to_json().keys() - _GUESSES:
            return None  # reruns have shown its cause already
        if _is_in_space(trial) and not self._allows(case):
            return None
        findings = [finding for finding in verdict.findings if finding.symptom in _SYMPTOMS]
        words = _split(case)
        is_special = case.graph or case.invalid or case.large or case.long
        # A case that cannot be rerun must not stand in for those that can.
        symptom = findings[0].kind[1] if findings and not is_special and _is_cheap(case) else None
        earlier = self._needs[kernel, case.op, case.dtype, symptom]
        is_familiar = len(earlier) >= _ALWAYS and any(needs <= {*words} for needs in earlier)
        if is_familiar or len(earlier) >= _AT_MOST:
            return None
        usual = space.usual if _is_in_space(trial) else case.params
        found = Reruns({name: format_value(x) for name, x in usual.items()}, tuple(case.sizes))
        if symptom:
            search = _Search(trial, findings[0], backend, self._allows)
            # A reference may refuse a changed call in any way, and that must not lose the failure.
            with suppress(Exception):
                found = search.run(found)
        needs = {word for word, role in found.needs.items() if role is not Role.SIZE}
        earlier.append(needs if found.least is not None else {*words})
        return found


class _Crashed(Exception):
    """A rerun has lost its process or its device, so no other may follow."""


class _Failure(NamedTuple):
    trial: Trial
    outcome: Outcome
    findings: list[Finding]


class _Search:
    """The reruns of one failure. All draw their data from its seed, so few pass by chance."""

    def __init__(
        self, trial: Trial, finding: Finding, backend: Executor, allows: Callable[[Case], bool]
    ) -> None:
        self._first, self._symptom = trial, finding.kind[1]
        self._backend, self._allows = backend, allows
        self._space = trial.evaluation.op.space
        self._failed: dict[str, bool] = {}

    def run(self, found: Reruns) -> Reruns:
        words = _split(self._first.case)
        around = [w for w in words if w.startswith("+") or _get_key(w) in _SCENARIO_KEYS]
        plain = self._make_trial([w for w in words if w not in around]) if around else self._first
        least = plain and self._try(plain)
        if not least:
            if not self._failed:
                return found
            needs = dict.fromkeys(around, Role.SCENARIO)
            return replace(found, least=",".join(words), needs=needs, is_erratic=not around)
        least, needs = self._reduce(least)
        self._vary_sizes(least.trial.case, needs)
        self._vary_dtype(least.trial.case)
        found = replace(
            found,
            least=",".join(_split(least.trial.case)),
            needs=needs,
            failed=self._failed,
            pattern=least.findings[0].pattern,
            tensors=tuple(finding.tensor for finding in least.findings),
        )
        if self._symptom in ("value", "shape"):
            found = replace(found, acts_as=self._find_other_option(least, needs))
        return self._look_at_values(least, found) if self._symptom == "value" else found

    def _look_at_values(self, least: _Failure, found: Reruns) -> Reruns:
        wrong = least.trial, least.outcome, least.findings[0].tensor
        elements = WrongElements(*wrong)
        found = replace(found, inputs=elements.describe_inputs(), copied=elements.find_source())
        if self._passes_on_small_codes(least.trial):
            return replace(found, inputs=(*found.inputs, Inputs.LARGE_CODES))
        # On hard values, much of an input may have no effect.
        if found.acts_as or Role.VALUES in found.needs.values():
            return found
        if not found.needs and (swap := find_swapped_axes(*wrong)):
            return replace(found, swapped=swap[0], swapped_axes=swap[1])
        return replace(found, unread=find_unread(*wrong, self._execute))

    def _passes_on_small_codes(self, trial: Trial) -> bool:
        """True if the case has int8 inputs, and passes with a quarter of each value."""
        reference = trial.evaluation
        codes = {name: x for name, x in reference.inputs.items() if x.base.dtype == "int8"}
        if not codes:
            return False
        smaller = {name: replace(x, base=x.base // 4) for name, x in codes.items()}
        other = Trial(reference.op, trial.case, reference.seed, given=smaller)
        verdict = parity.judge_outcome(other, self._execute(other.evaluation.call))
        return verdict.status is Status.PASS

    def _reduce(self, least: _Failure) -> tuple[_Failure, dict[str, Role]]:
        """Drop each word that the failure does not need. A dropped size takes its usual value."""
        needs, sizes = dict[str, Role](), self._space.sizes
        words = _split(least.trial.case)
        usual = {f"{name}={size.usual}" for name, size in sizes.items()}
        # Ids begin with the sizes. Those go last, as other words may take a large case to show.
        for word in reversed(words):
            case = least.trial.case
            if word in usual or word not in (words := _split(case)):
                continue
            if not (other := self._make_trial([w for w in words if w != word])):
                continue
            if failure := self._try(other):
                least = failure
            elif _name(other.case) in self._failed:
                needs[word] = _find_role(word, case, other.case)
        return least, needs

    def _vary_sizes(self, case: Case, needs: Collection[str]) -> None:
        """Try each size at a multiple of a wide tile. If that passes, try narrower tiles.

        If the failure needs nothing else, try a short one too: the usual size may be past a limit.
        """
        words = _split(case)

        def passes(**lengths: int) -> bool:
            kept = [word for word in words if _get_key(word) not in lengths]
            trial = self._make_trial([*kept, *(f"{k}={n}" for k, n in lengths.items())])
            return bool(trial and not self._try(trial) and _name(trial.case) in self._failed)

        for name in case.sizes:
            length, tile = case.params[name], _TILE
            # An odd multiple, since an even one would pass for a tile that is twice as wide.
            while length % tile and passes(**{name: tile * (-(-length // tile) | 1)}):
                tile //= 2
            if tile < _TILE:  # a tail fails at any length, and a short input does not
                passes(**{name: length + 2 * _TILE})
            if tile == _TILE and length > _FEW and not needs:
                passes(**{name: _FEW})

    def _vary_dtype(self, case: Case) -> None:
        for dtype in _OTHER_DTYPES.get(case.dtype, ()):
            if dtype != case.dtype and (trial := self._make_trial(_split(case), dtype)):
                self._try(trial)

    def _find_other_option(self, least: _Failure, needs: dict[str, Role]) -> str | None:
        """Find a value of an option under which the reference gives the kernel's answer."""
        case, options = least.trial.case, self._space.options if _is_in_space(least.trial) else {}
        needed = [key for key in map(_get_key, needs) if key in options]
        others = (
            (name, f"{name}={format_value(value)}")
            for name in needed or options
            for value in options[name].crossed + options[name].apart
            if value != case.params[name]
        )
        for name, word in islice(others, _MAX_OPTIONS):
            words = [*(w for w in _split(case) if _get_key(w) != name), word]
            other = self._make_case(words, case.dtype)
            if not other or _find_role(word, case, other) is not Role.OPTION:
                continue
            if _describe_operands(other) == _describe_operands(case):
                reference = least.trial.evaluation
                trial = Trial(reference.op, other, reference.seed, given=reference.inputs)
                # Data that was drawn for one value may be invalid under another, as labels are.
                with suppress(IndexError, ValueError):
                    if _explains(parity.judge_outcome(trial, least.outcome), least.findings):
                        return word
        return None

    def _make_case(self, words: Words, dtype: str) -> Case | None:
        first = self._first.case
        if not _is_in_space(self._first):
            return None
        try:
            case = self._space.parse(first.op, dtype, ",".join(words))
        except UsageError:
            return None
        case = replace(case, contract=first.contract)
        if not case.is_given:
            vars(case)["data_id"] = first.bare.data_id
        return case if _is_cheap(case) else None

    def _make_trial(self, words: Words, dtype: str | None = None) -> Trial | None:
        """Return the trial of another case, unless the kernel may not be called on it."""
        case, reference = self._make_case(words, dtype or self._first.case.dtype), self._first
        if not (case and self._allows(case)):
            return None
        trial = Trial(reference.evaluation.op, case, reference.evaluation.seed)
        return None if find_trial_breach(case.contract, trial) else trial

    def _execute(self, call: Call) -> Outcome:
        if (outcome := self._backend.execute(call)).is_crash:
            raise _Crashed
        return outcome

    def _try(self, trial: Trial) -> _Failure | None:
        """Run a case, and note if it passed or failed in the same way. Return such a failure."""
        outcome = self._execute(trial.evaluation.call)
        verdict = parity.judge_outcome(trial, outcome)
        same = [f for f in verdict.findings if f.kind[1] == self._symptom]
        if verdict.status is Status.FAIL and same:
            self._failed[_name(trial.case)] = True
            return _Failure(trial, outcome, same)
        if verdict.status in (Status.PASS, Status.IMPRECISE):
            self._failed[_name(trial.case)] = False
        return None


def _explains(verdict: Verdict, findings: Sequence[Finding]) -> bool:
    """True if the verdict has judged the wrong tensors, and finds nothing wrong with them."""
    doubtful = {*(finding.tensor for finding in verdict.findings), *(verdict.unjudged or ())}
    has_stopped = any(finding.symptom in ("shape", "missing") for finding in verdict.findings)
    return not has_stopped and doubtful.isdisjoint(finding.tensor for finding in findings)


def _find_role(word: str, case: Case, other: Case) -> Role:
    """Tell what a word changes, from the case that has it and the one that does not."""
    key = _get_key(word)
    if "@" in word or (any(x.memory_of for x in case.operands.values()) and key == "variation"):
        return Role.LAYOUT
    if key in case.sizes or key == "gradients":
        return Role.SIZE if key in case.sizes else Role.MODE
    if dict(_list_constants(case)) != dict(_list_constants(other)):
        return Role.OPTION
    ours, theirs = _describe_operands(case), _describe_operands(other)
    if any(ours[name][1] != theirs[name][1] for name in ours.keys() & theirs.keys()):
        return Role.DTYPE
    return Role.VALUES if ours == theirs else Role.SHAPE


def _list_constants(case: Case) -> Iterator[tuple[str, str]]:
    """Yield each argument as text, in which one tensor is like any other."""
    for name, value in case.arguments.items():
        is_tensor = isinstance(value, Operand) or f"{name}.0" in case.operands
        # The form of a user's call holds its constants, and names the inputs that were changed.
        if changed := getattr(value, "changed", None):
            yield name, repr(changed)
        elif is_tensor or not case.is_given:
            yield name, "tensor" if is_tensor else repr(value)


def _describe_operands(case: Case) -> dict[str, tuple[tuple[int, ...], str]]:
    return {name: (x.shape, x.dtype or case.dtype) for name, x in case.operands.items()}


def _is_in_space(trial: Trial) -> bool:
    """False for a call that a model has made, which has no other sizes or options to be run at."""
    return trial.evaluation.op.space.usual.keys() == trial.case.params.keys()


def _is_cheap(case: Case) -> bool:
    sizes = sorted(case.params[name] for name in case.sizes)
    elements = max(sum(x.size for x in case.operands.values()), math.prod(sizes[-2:]))
    return not case.device and elements <= _MAX_ELEMENTS


def _split(case: Case) -> list[str]:
    return [word for word in case.id.rpartition(":")[2].split(",") if word]


def _name(case: Case) -> str:
    return f"{case.dtype}:{','.join(_split(case))}"


def _get_key(word: str) -> str:
    return word.partition("=")[0]
