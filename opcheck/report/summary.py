"""One run's header and results, and what follows from them: its failures and its gaps."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from opcheck.core.files.header import Header, ResultKey, Shards, StoredPlan, Unmatched
from opcheck.core.result import Result
from opcheck.core.result_text import LABELS, format_counts

# The exit statuses of every command.
CLEAN, WRONG, BAD_USAGE, INCOMPLETE = range(4)
NOT_RUN = "not run"
SIGNS = dict(zip((*LABELS, NOT_RUN), "!✗◆≈✓?∅…", strict=True))
SHRINK_HINT = "for a bug report, add to a failure's rerun command: --shrink --script bug.py"


def describe_unknown_finds(path: object, ops: Iterable[str]) -> str:
    return (
        f"not run: the finds of {', '.join(ops)} in {path}. Mend the op's name, or load yours "
        "with --define or --block"
    )


@dataclass(frozen=True, eq=False)
class Summary:
    """One run, or some shards of one. `source` names the files that it was read from."""

    header: Header
    results: list[Result]
    source: str = ""

    @property
    def plan(self) -> StoredPlan:
        return self.header.plan

    @property
    def errors(self) -> Sequence[str]:
        return self.header.errors or ()

    @property
    def shards(self) -> Shards | None:
        """None for a whole run."""
        return self.plan.shards

    @property
    def stale(self) -> Unmatched:
        """The known issues that no longer occur. Only a whole and complete run can tell."""
        return Unmatched() if self.shards or self.gaps else self.header.unmatched or Unmatched()

    def get_environment(self, backend: str) -> Mapping[str, str]:
        return self.header.environment.backends.get(backend, {})

    @cached_property
    def planned(self) -> dict[ResultKey, int]:
        return self.plan.count_results()

    @cached_property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.fails(self.plan.strict)]

    @cached_property
    def gaps(self) -> list[str]:
        """The reasons why the run is incomplete, if it is."""
        distinct = {(result.id, result.find_seed): result for result in self.results}.values()
        found = Counter((r.op, r.backend, r.kernel, r.dtype) for r in distinct)
        ran = sum(min(found[key], count) for key, count in self.planned.items())
        planned, extra = sum(self.planned.values()), len(self.results) - ran
        gaps = {
            f"{ran:,} of {planned:,} cases ran": ran < planned,
            "it ended in an error": ran == planned and self.errors,
            f"results that come twice, or are not in the plan: {extra:,}": extra,
        }
        return [text for text, applies in gaps.items() if applies]

    @property
    def notes(self) -> list[str]:
        """The closing summary's lines on known issues and saved finds."""
        known = Counter(name for result in self.results for name in (result.known or "").split())
        lines = [f"  known: {name} ({count:,})" for name, count in sorted(known.items())]
        lines += [
            f"  note: the shipped known issue {name} did not occur here"
            for name in self.stale.shipped
        ]
        finds = self.plan.finds
        if finds.cases:
            own = [result for result in self.results if result.find_seed is not None]
            lines.append(f"{finds.cases:,} saved in {finds.file}: {format_counts(own)}")
        if finds.unknown:
            lines.append(describe_unknown_finds(finds.file, finds.unknown))
        return lines
