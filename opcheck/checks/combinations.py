"""The parity cases that `standard` adds to those of an op's covers, ladders and stacked cases.

They are triples of triggers, rare options and views, hard values in one operand, variations, and
the sizes and option values of real models.
"""

from collections.abc import Iterator
from functools import lru_cache
from random import Random

from opcheck.cases import sweeps, triples
from opcheck.cases.points import PointBuilder
from opcheck.cases.space import Point, Space
from opcheck.cases.values import PAST_53_BITS, PATTERNS, UNUSED_NAN, list_lone_patterns
from opcheck.cases.variations import SUNKEN_SCORES, changes_dtype, list_sharing, list_variations
from opcheck.checks import long_integers, parity
from opcheck.checks.evidence import record_evidence
from opcheck.checks.trial import Trial
from opcheck.checks.unused import poison_unused
from opcheck.checks.verdicts import add_cause
from opcheck.core.call import Executor
from opcheck.core.case import OFF, Case
from opcheck.core.result import Status, Verdict
from opcheck.reference.definition import OPS, Op
from opcheck.reference.evaluation import Evaluation

# The cases of one kind in one dtype, for an op with this `bulk` or more. Costlier ops get fewer.
_MOST, _CHEAP_BULK = 64, 2**15
# One rare value or derived pattern gets about this share of them.
_PER_VALUE = 8


def list_parity_cases(op: Op, dtype: str, level: str) -> list[Case]:
    cases = parity.list_cases(op, dtype, level)
    if level == "quick" or op.space.generator:  # blocks and a user's own call have their own cases
        return cases
    return list({case.id: case for case in (*cases, *list_cases(op, dtype, level))}.values())


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    cost = max(_CHEAP_BULK // op.space.bulk, min(op.parts, 2))
    most, is_shipped = _MOST // min(cost, 4), op.spec.name in OPS
    counts = (most, 4 * most) if level == "full" else (most,)
    found = (c for n in counts for c in _list_unnamed(op.space, dtype, n, is_shipped))
    cases = (case.for_op(op.spec.name) for case in found)
    return [case for case in cases if _suits_op(op, case)]


def run(trial: Trial, backend: Executor) -> Verdict:
    if trial.case.values != PAST_53_BITS:
        return parity.run_with_evidence(trial, backend)
    outcome = long_integers.narrow_outcome(backend.execute(trial.evaluation.call))
    if not long_integers.is_independent_of_base(trial.evaluation):
        return Verdict(status=Status.UNSUPPORTED, note="the reference cannot hold these results")
    verdict = record_evidence(parity.judge_outcome(trial, outcome), trial, outcome)
    return add_cause(verdict, long_integers.CAUSE)


def _suits_op(op: Op, case: Case) -> bool:
    """Ask the reference, for the patterns that only some calls have a use for."""
    if case.values == PAST_53_BITS:
        return long_integers.is_independent_of_base(Evaluation(op, case, 0))
    return case.values != UNUSED_NAN or bool(poison_unused(op, case, 0))


@lru_cache(maxsize=16)
def _list_unnamed(space: Space, dtype: str, most: int, is_shipped: bool) -> list[Case]:
    """is_shipped: a user's op gets no hard values but those that it names."""
    generator = PointBuilder(space, dtype)
    points = [
        *_list_rare_options(generator, most // _PER_VALUE),
        *_list_variations(generator, most, is_shipped),
        *(_list_lone_values(generator, most) if is_shipped else ()),
        *(_list_derived_values(generator, most // _PER_VALUE) if is_shipped else ()),
        *triples.list_rare_views(generator, most),
        *triples.list_even_sizes(generator),
        *triples.list_option_pairs(generator, 2 * most),
        *triples.take_share([*_list_isolated_options(generator)], dtype, most // 2),
        *triples.list_view_triples(generator, most // 3),
        *triples.list_pattern_triples(generator, most),
        *sweeps.list_swept_options(generator, most),
        *sweeps.list_mixed_options(generator, most // 4),
        *sweeps.list_model_widths(generator, most // 4),
        *sweeps.list_size_pairs(generator, most // 8),
        *sweeps.list_model_views(generator, most // 2),
    ]
    # Some option values bring large tensors of their own, and the covers have those cases.
    cases = filter(None, map(generator.make_case, points))
    small = [c for c in cases if sum(x.size for x in c.operands.values()) <= 4 * space.bulk]
    typical = sweeps.list_typical_calls(generator, most // _PER_VALUE)
    longest = sweeps.list_longest_rows(generator) if is_shipped else ()
    large = map(generator.make_case, (*typical, *longest))
    return list({case.id: case for case in (*small, *large) if case}.values())


def _list_rare_options(generator: PointBuilder, most: int) -> Iterator[Point]:
    for name, option in generator.space.options.items():
        for held in ({name: value} for value in option.rare):
            rows = generator.cover(generator.options, "rare", held)
            yield held if generator.make_case(held) or not rows else rows[0]
            yield from (point | held for point in _list_few_isolated(generator, name, most // 2))
            rows += triples.vary_around(generator, held, f"rare {held}")
            rows += (held | {"values": values} for values in generator.patterns)
            yield from triples.take_share(rows, generator.dtype, most)


def _list_few_isolated(generator: PointBuilder, beside: str, most: int) -> list[Point]:
    others = [point for point in generator.isolated_options if beside not in point]
    return triples.take_share(others, generator.dtype, most)


def _list_isolated_options(generator: PointBuilder) -> Iterator[Point]:
    for held in generator.isolated_options:
        yield from triples.vary_around(generator, held, f"apart {held}")


def _list_variations(generator: PointBuilder, most: int, is_shipped: bool) -> list[Point]:
    """Try each variation in the plainest call that takes it, and then in others."""
    space, dtype = generator.space, generator.dtype
    plain = [{}, *({n: value} for n, own in generator.options.items() for value in own[1:])]
    takers: dict[str, list[Point]] = {}
    for point in (*plain, *generator.cover(generator.options, "variations")):
        # Equal sizes give more operands one shape, and each room in the memory of the others.
        for sizes in ({}, generator.equal_sizes):
            built = space.build_at(dtype, point | sizes)
            for name in list_variations(built.arguments, dtype, space.attends) if built else ():
                if bool(sizes) == bool(list_sharing(name)):
                    takers.setdefault(name, []).append(point | sizes | {"variation": name})
    plainest: list[Point] = []
    further: list[Point] = []
    for name, (first, *others) in takers.items():
        if shared := list_sharing(name):
            plainest += first, first | {f"@{shared[0]}": "transposed"}
            further += first | {"gradients": OFF}, *others[-1:]
        elif changes_dtype(name):
            plainest.append(first)
            chosen = Random(f"{name} {dtype}").sample(others, min(len(others), 1))
            further += (point | {"gradients": OFF} for point in chosen)
        elif is_shipped:
            # Rounding decides the weights of sunken scores, and so all gradients.
            held = {"gradients": OFF} if name == SUNKEN_SCORES else {}
            long = (triples.lengthen(generator, first, n, i + 1) for i, n in enumerate(space.sizes))
            plainest += (point | held for point in (first, *long))
            further += (point | held for point in others[-8:])
    return plainest + triples.take_share(further, dtype, most // 2)


def _list_lone_values(generator: PointBuilder, most: int) -> list[Point]:
    """Give hard values to one argument at a time. Patterns leave out parameters and upstream."""
    takers: dict[str, list[Point]] = {}
    for point in ({}, *generator.cover(generator.options, "lone")):
        case = generator.make_case(point)
        for values in list_lone_patterns(case, generator.patterns) if case else ():
            takers.setdefault(values, []).append(point | {"values": values})
    sizes = list(generator.space.sizes)
    further = []
    for turn, (values, points) in enumerate(takers.items()):
        other = Random(f"{values} {generator.dtype}").choice(points)
        further += [
            *points[1:],
            triples.lengthen(generator, other, sizes[turn % len(sizes)], turn % 2),
        ]
    plainest = [points[0] for points in takers.values()]
    return plainest + triples.take_share(further, generator.dtype, most)


def _list_derived_values(generator: PointBuilder, most: int) -> Iterator[Point]:
    """Try, under each option value, the patterns that go with those which the op declares."""
    if generator.dtype in PATTERNS[PAST_53_BITS].dtypes:
        rows = [{}, *generator.cover(generator.options, PAST_53_BITS), *generator.isolated_options]
        yield from (row | {"values": PAST_53_BITS} for row in rows)
    for values, pattern in PATTERNS.items():
        is_due = pattern.goes_with and set(pattern.goes_with) <= set(generator.space.values)
        if is_due and generator.dtype in pattern.dtypes:
            held = {"values": values}
            rows = [held, *generator.cover(generator.options, values, held)]
            long = [
                triples.lengthen(generator, row, name, 2 if row is held else index)
                for name in generator.space.sizes
                for index, row in enumerate(rows)
            ]
            yield from (held, *long[:: len(rows)])
            yield from triples.take_share([*rows, *long], generator.dtype, most)
