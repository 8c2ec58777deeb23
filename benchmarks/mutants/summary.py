"""Prints the scores of some records."""

from collections import Counter
from collections.abc import Iterator, Sequence

from benchmarks.mutants.record import DIFFERS, JUDGES, LEVELS, PEER, Mutant


def describe(mutant: Mutant) -> str:
    edit = mutant.edit
    old, new = (" ".join(text.split()) for text in (edit.old, edit.new))
    host = f"{mutant.op} ({mutant.kernel})" if mutant.kernel else mutant.op
    lines = [f"{mutant.name} {host} {edit.file}:{edit.line}:{edit.column} `{old}` -> `{new}`"]
    if witness := mutant.witness:
        lines += [f"call {witness['number']}: {witness['call']}", f"{witness['difference']}"]
    lines += [f"{judge}: {mutant.caught[judge]}" for judge in JUDGES if judge in mutant.caught]
    return "\n    ".join(lines)


def summarise(mutants: Sequence[Mutant], verbose: bool = False) -> Iterator[str]:
    scored = [mutant for mutant in mutants if mutant.is_scored]
    unfinished = [mutant for mutant in mutants if not mutant.is_finished]
    verdicts = Counter(mutant.verdict for mutant in mutants if mutant.is_finished)
    commits = ", ".join(sorted({mutant.commit for mutant in mutants}))
    counts = [f"{verdict}: {count}" for verdict, count in verdicts.most_common()]
    yield f"{len(mutants)} mutants, scored at {commits}"
    yield "; ".join([*counts, f"unfinished: {len(unfinished)}"])

    groups = {"all": scored, f"those that {PEER} misses": [m for m in scored if not m.caught[PEER]]}
    for source in sorted({mutant.source for mutant in scored}):
        groups[source] = [mutant for mutant in scored if mutant.source == source]
    for rule in sorted({mutant.edit.rule for mutant in scored}):
        groups[f"rule: {rule}"] = [mutant for mutant in scored if mutant.edit.rule == rule]
    if pending := [mutant for mutant in unfinished if mutant.verdict == DIFFERS]:
        # A miss takes the longest, so a deadline cuts off more misses than catches.
        groups["all, if the unfinished miss"] = scored + pending
    yield f"{'':32}{'counted':>8}" + "".join(f"{judge:>14}" for judge in JUDGES)
    for name, own in groups.items():
        found = (sum(bool(mutant.caught.get(judge)) for mutant in own) for judge in JUDGES)
        yield f"{name:32}{len(own):8}" + "".join(f"{n:7}{n / max(len(own), 1):7.1%}" for n in found)

    for mutant in scored:
        missed = [level for level in LEVELS if not mutant.caught[level]]
        if missed or verbose:
            yield f"{f'missed at {missed[-1]}' if missed else 'caught'}: {describe(mutant)}"
    yield from (f"unfinished: {describe(mutant)}" for mutant in unfinished)
