"""What every check adds for a block: was it optimised, and which node goes wrong first?"""

import os
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from opcheck.blocks.passes import Optimisations, list_expected_counts
from opcheck.checks.trial import Trial
from opcheck.core.call import Call, Outcome
from opcheck.core.clues import Diagnosis
from opcheck.core.graph import Graph
from opcheck.core.result import WRONG_STATUSES, Finding, Status, Verdict


def require_optimisations(
    verdict: Verdict, runs: Sequence[tuple[Call, Outcome]], offered: Collection[str]
) -> Verdict:
    """Fail the verdict if a run's counts show that it skipped an optimisation of its setting.

    The verdict also gets the counts of the most optimised run. offered: the backend's toggles.
    """
    findings, counts, most = dict[str, Finding](), None, -1
    for call, outcome in runs:
        assert call.graph is not None
        setting = {name: value for name, value in call.setting.items() if value is not None}
        chosen = Optimisations.from_variables({**os.environ, **setting}, offered)
        due = list_expected_counts(call.graph, chosen)
        if len(due) > most:
            counts, most = outcome.counts, len(due)
        if not any(run.error and run.error.stage == "forward" for run in outcome.all_runs):
            findings |= {
                name: Finding(name, "unoptimised", f"the block ran with no {count} counted")
                for name, count in due.items()
                if not outcome.counts.get(count)
            }
    if findings and verdict.status is Status.FAIL:  # its failure may be a known issue
        verdict = replace(verdict, findings=(*verdict.findings, *findings.values()))
    elif findings and verdict.status not in WRONG_STATUSES:
        verdict = Verdict(status=Status.FAIL, findings=tuple(findings.values()))
    return replace(verdict, counts=counts or None)


def add_node_search(verdict: Verdict, trial: Trial, check: Callable[[Trial], Verdict]) -> Verdict:
    """Make a failure's diagnosis bisect the block for the first node that `check` finds wrong."""
    if trial.case.long:  # its short case is built from the whole block
        return verdict
    graph: Graph = trial.case.graph
    reference = trial.evaluation

    def is_wrong(count: int) -> bool:
        cut = Trial(reference.op, trial.case.with_graph(graph.cut(count)), reference.seed)
        return check(cut).status in WRONG_STATUSES

    def diagnose() -> Diagnosis:
        index = bisect_left(range(1, len(graph.nodes) + 1), True, key=is_wrong)
        text = "no node goes wrong while all nodes' results are read"
        if index < len(graph.nodes):
            node = graph.nodes[index]
            text = f"the first node that goes wrong: {node.name} = {node.call_text}"
        return (verdict.diagnose() if verdict.diagnose else Diagnosis()).after(text)

    return replace(verdict, diagnose=diagnose)
