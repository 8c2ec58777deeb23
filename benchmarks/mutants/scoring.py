"""Takes one mutant through the search and the judges, in a process that it may well kill."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from benchmarks.harness import Harness
from benchmarks.mutants.record import DIFFERS, HANGS, INVALID, LEVELS, PEER, SAME, Mutant
from benchmarks.mutants.search.probe import InvalidCall, Probe
from benchmarks.mutants.subject import DoesNotCompile, Subject
from benchmarks.peers import COMPARISONS
from opcheck.core.call import Call, Outcome
from opcheck.core.case import Case
from opcheck.reference.ops import OPS

T = TypeVar("T")
CRASHES = "crashes"
# The first calls are small, so that most witnesses are.
_SMALL_CALLS, _SMALL_ELEMENTS = 8, 2**9


class Scorer:
    """report: is told of the mutant before each step, so that another process can take it up.

    That one finds the step's death among `deaths`, and asks only whether the original survives.
    """

    def __init__(
        self, subject: Subject, mutant: Mutant, report: Callable[[Mutant], None] = lambda _: None
    ) -> None:
        self._subject, self._mutant, self._report = subject, mutant, report
        self._clock = subject.read_clock
        self.original, self._planted = subject.load_original(mutant), subject.plant(mutant)
        self.backend, self._execute = self._planted.backend, self._planted.backend.execute
        vars(self.backend)["execute"] = self._execute_or_die

    @property
    def dtypes(self) -> list[str]:
        """The op's, with the witness's first. That saves time, and changes no score."""
        own = self._subject.list_dtypes(self._mutant.op)
        return sorted(own, key=lambda dtype: dtype != self._mutant.witness.get("dtype"))

    def finish(self) -> None:
        mutant, self._since = self._mutant, self._clock()
        try:
            if not mutant.verdict:
                self._search()
            for judge in (PEER, *LEVELS) if mutant.verdict == DIFFERS else ():
                if judge not in mutant.caught:
                    mutant.caught[judge] = self._ask_peer() if judge == PEER else self._run(judge)
                    mutant.step, mutant.deaths = 0, []
        except DoesNotCompile:
            mutant.verdict = INVALID

    def list_cases(self, level: str) -> Iterator[tuple[Harness, str, Case]]:
        """Those of `opcheck.check` that no lower level has."""
        *lower, harness = (
            Harness(self._mutant.op, self.dtypes, level=own, extensions=True)
            for own in LEVELS[: LEVELS.index(level) + 1]
        )
        for dtype in self.dtypes:
            seen = {(c, x.id) for each in lower for c, x in each.list_cases(self.backend, dtype)}
            cases = harness.list_cases(self.backend, dtype)
            yield from ((harness, c, case) for c, case in cases if (c, case.id) not in seen)

    def draw_probe(self, number: int, elements: int) -> Probe:
        op, dtypes = OPS[self._mutant.op].spec, self._subject.choose_dtypes(self._mutant)
        return Probe(op, f"{self._mutant.name} {number}", dtypes, elements)

    def _execute_or_die(self, call: Call) -> Outcome:
        timer = signal.ITIMER_REAL if self._subject.on_gpu else signal.ITIMER_PROF
        signal.setitimer(timer, self._subject.effort.patience)
        try:
            outcome = self._execute(call)
        finally:
            signal.setitimer(timer, 0)
        if outcome.is_crash:  # the device is lost
            os._exit(1)
        return outcome

    def _take_steps(self, stage: str, steps: Iterable[T]) -> Iterator[tuple[T, str | None]]:
        """Each step that is still to do, with how the mutant died of it, if it has."""
        mutant = self._mutant
        for number, step in islice(enumerate(steps), mutant.step, None):
            if number != mutant.step:
                mutant.step, mutant.deaths = number, []
            self._report(mutant)
            if len(mutant.deaths) < 2:  # or else the original has died of it too
                try:
                    yield step, next(iter(mutant.deaths), None)
                finally:
                    spent, self._since = self._clock() - self._since, self._clock()
                    mutant.seconds[stage] = round(mutant.seconds.get(stage, 0) + spent, 4)

    def _search(self) -> None:
        mutant, effort = self._mutant, self._subject.effort
        verdict = SAME
        for number, death in self._take_steps("search", range(effort.calls)):
            if death == HANGS or mutant.seconds.get("search", 0) > effort.seconds:
                verdict = HANGS if death == HANGS else SAME
                break
            spent = mutant.seconds.get("search", 0) / effort.seconds
            self._planted.progress = max(number / effort.calls, spent)
            elements = _SMALL_ELEMENTS if number < _SMALL_CALLS else effort.elements
            with suppress(InvalidCall):
                probe, self._planted.has_run = self.draw_probe(number, elements), False
                # The mutant goes first, or it might find the right answer in recycled memory.
                outcome = death or self.backend.execute(probe.call)
                if not (death or self._planted.has_run):
                    continue
                mutant.calls += 1
                if difference := probe.tell(outcome, self.original.execute(probe.call)):
                    verdict = DIFFERS
                    mutant.witness = {"number": number, "elements": elements}
                    mutant.witness |= {"dtype": probe.call.dtype, "call": probe.describe()}
                    mutant.witness["difference"] = difference
                    break
        self._planted.progress = None
        mutant.verdict, mutant.step, mutant.deaths = verdict, 0, []

    def _ask_peer(self) -> str | None:
        peer = COMPARISONS["assert_close, ordinary inputs"]
        for call, death in self._take_steps(PEER, peer.calls(OPS[self._mutant.op], self.dtypes)):
            if (death or peer.rejects(self.backend, call)) and not peer.rejects(
                self.original, call
            ):
                return call.dtype
        return None

    def _run(self, level: str) -> str | None:
        below: Sequence[str] = LEVELS[: LEVELS.index(level)]
        if earlier := next(filter(None, map(self._mutant.caught.get, below)), None):
            return earlier
        for (harness, check, case), death in self._take_steps(level, self.list_cases(level)):
            if death == HANGS:  # it may only be slow, and a run would wait far longer than we do
                continue
            fails = death or harness.result(self.backend, check, case).fails()
            if fails and not harness.result(self.original, check, case).fails():
                return f"{check}:{case.id}" + (f" ({death})" if death else "")
        return None
