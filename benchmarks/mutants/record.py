"""What is known of each mutant, and the JSON lines that hold it."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

VERSION = 1
LEVELS = ("quick", "standard")
PEER = "assert_close"
JUDGES = (*LEVELS, PEER)
# What the search makes of a mutant. Only the first counts.
DIFFERS, SAME, INVALID, HANGS = "differs", "no difference found", "does not compile", "hangs"


class Edit(NamedTuple):
    """`new` replaces `old`, which begins at this place. In a formula, `file` holds its family."""

    rule: str
    file: str
    line: int
    column: int
    old: str
    new: str

    def apply(self, text: str) -> str:
        start = sum(map(len, text.splitlines(keepends=True)[: self.line - 1])) + self.column
        if not text.startswith(self.old, start):
            raise ValueError(
                f"{self.file}:{self.line} no longer holds {self.old!r}. Go to the record's commit"
            )
        return text[:start] + self.new + text[start + len(self.old) :]

    @staticmethod
    def at(rule: str, file: str, text: str, start: int, end: int, new: str) -> "Edit":
        column = start - text.rfind("\n", 0, start) - 1
        return Edit(rule, file, text.count("\n", 0, start) + 1, column, text[start:end], new)


@dataclass
class Mutant:
    """An edit, planted in the kernels of one op.

    kernel: the name of the sound kernel, or the statement of a formula that is edited.
    verdict: the search's, or None until it has one. calls: how many of its calls ran the edit.
    witness: the call that shows the difference, and what differs.
    caught: by judge, the first case that tells it from its original, or None for a miss.
    seconds: by stage, without the time of compiling.
    step, deaths: the call or case that is being tried, and how each process that tried it ended.
    """

    seed: int
    source: str
    number: int
    edit: Edit
    op: str
    kernel: str = ""
    commit: str = ""
    verdict: str | None = None
    calls: int = 0
    witness: dict[str, str | int] = field(default_factory=dict)
    caught: dict[str, str | None] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    step: int = 0
    deaths: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.source}-{self.seed}-{self.number}"

    @property
    def is_finished(self) -> bool:
        return self.caught.keys() >= {*JUDGES} if self.verdict == DIFFERS else bool(self.verdict)

    @property
    def is_scored(self) -> bool:
        return self.verdict == DIFFERS and self.is_finished

    def to_line(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self), "edit": self.edit._asdict()}) + "\n"


def read_records(paths: Iterable[Path]) -> list[Mutant]:
    """Merge records. A mutant's later line replaces its earlier ones, and a cut one is skipped."""
    mutants = {}
    for path in paths:
        for number, line in enumerate(path.read_text().split("\n")[:-1], start=1):
            try:
                fields = json.loads(line)
                if (version := fields.pop("version")) != VERSION:
                    raise ValueError(f"its version is {version}, and this program reads {VERSION}")
                mutant = Mutant(**fields | {"edit": Edit(**fields["edit"])})
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"{path}:{number} is no record of a mutant: {error}") from None
            mutants[mutant.name] = mutant
    return list(mutants.values())
