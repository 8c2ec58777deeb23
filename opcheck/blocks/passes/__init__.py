"""Optimises a graph as the toggles ask, and says what a run of that graph must have counted."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from opcheck.blocks.passes.amp import autocast
from opcheck.blocks.passes.fusion import fuse
from opcheck.blocks.passes.relayout import to_channels_last
from opcheck.core.errors import require
from opcheck.core.graph import Graph, Group, Step
from opcheck.core.toggles import AMP, CUDA_GRAPHS, FOR_BLOCKS, FUSION, LAYOUT

# The value of OPCHECK_CUDA_GRAPHS that hands the capture to PyTorch's make_graphed_callables.
CALLABLES = "callables"


class Optimisations(NamedTuple):
    """The value of each toggle in FOR_BLOCKS, in that order, or None where it is off."""

    fusion: str | None = None
    layout: str | None = None
    amp: str | None = None
    capture: str | None = None

    @classmethod
    def from_variables(
        cls, variables: Mapping[str, str], offered: Collection[str] = FOR_BLOCKS
    ) -> "Optimisations":
        chosen = (variables.get(name) if name in offered else None for name in FOR_BLOCKS)
        return cls(*map(parse_block_toggle, FOR_BLOCKS, chosen))


def parse_block_toggle(name: str, value: str | None) -> str | None:
    """Return a block toggle's value, or None if it is off. Refuse one that it does not take."""
    valid = ["0", *map(str, FOR_BLOCKS[name].values), *[CALLABLES] * (name == CUDA_GRAPHS.name)]
    return None if require(f"value of {name}", value or "0", valid) == "0" else value


@lru_cache(maxsize=64)
def optimise(graph: Graph, chosen: Optimisations) -> Graph:
    """Run the chosen passes. Casts come first, so that layout and fusion take them in."""
    graph = autocast(graph, chosen.amp) if chosen.amp else graph
    graph = to_channels_last(graph) if chosen.layout else graph
    graph = fuse(graph) if chosen.fusion else graph
    return _group_captures(graph) if chosen.capture else graph


def list_expected_counts(graph: Graph, chosen: Optimisations) -> dict[str, str]:
    """Name, for each toggle that changes this graph, the counter that shows that it did."""
    uncaptured = optimise(graph, chosen._replace(capture=None))
    expected = {
        (FUSION.name, "fused"): any(isinstance(step, Group) for step in uncaptured.steps),
        (LAYOUT.name, "moved"): any(node.layout for node in uncaptured.nodes),
        (AMP.name, "casts"): any(node.purpose == "casts" for node in uncaptured.nodes),
        (CUDA_GRAPHS.name, "replays"): chosen.capture and count_captures(optimise(graph, chosen)),
    }
    return dict(pair for pair, is_expected in expected.items() if is_expected)


def count_captures(graph: Graph) -> int:
    return sum(isinstance(step, Group) and step.kind == "captured" for step in graph.steps)


def _group_captures(graph: Graph) -> Graph:
    """Make one CUDA graph of each run of steps that need no host. The rest stay eager."""

    def is_capturable(step: Step) -> bool:
        return isinstance(step, Group) or not step.has_any_argument(step.op.rules.host_bound)

    steps: list[Step] = []
    for capturable, run in groupby(graph.steps, is_capturable):
        group = graph.make_group("captured", list(run))
        steps += [group] if capturable and group.outputs else group.steps
    return replace(graph, steps=tuple(steps))
