"""Groups neighbouring elementwise nodes and views, so that each group can be one kernel."""

from collections.abc import Iterator
from dataclasses import replace
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import pairwise

from opcheck.core.graph import Graph, Node, Step

# A kernel's arguments must fit, and its code doubles with each tensor that is viewed in two ways.
MAX_NODES, MAX_INPUTS, MAX_VIEWS = 24, 8, 6

# A group of nodes, as their positions in the graph.
Members = tuple[int, ...]


def fuse(graph: Graph) -> Graph:
    nodes, needs = graph.nodes, _find_dependencies(graph.nodes)
    group_of: list[Members] = [(index,) for index in range(len(nodes))]

    def find_predecessors(members: Members) -> set[Members]:
        return {group_of[other] for index in members for other in needs[index]} - {members}

    def has_detour(start: Members, end: Members) -> bool:
        """True if `end` needs `start` by way of a third group, so merging would make a cycle."""
        seen = find_predecessors(end) - {start}
        waiting = list(seen)
        while waiting and start not in seen:
            found = find_predecessors(waiting.pop()) - seen
            seen |= found
            waiting += found
        return start in seen

    for index, node in enumerate(nodes):
        for other in sorted(needs[index], reverse=True):
            ours, theirs = group_of[index], group_of[other]
            merged = tuple(sorted({*ours, *theirs}))
            if ours == theirs or not (_is_fusable(node) and _is_fusable(nodes[other])):
                continue
            if _fits_one_kernel([nodes[n] for n in merged]) and not has_detour(theirs, ours):
                for member in merged:
                    group_of[member] = merged

    order = _sort_groups({members: find_predecessors(members) for members in group_of})
    steps = (step for members in order for step in _make_steps(graph, [nodes[n] for n in members]))
    return replace(graph, steps=tuple(steps))


def _find_dependencies(nodes: list[Node]) -> list[set[int]]:
    """Return, for each node, the positions of the nodes that must run before it."""
    makers = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    needs = [{makers[value] for value in node.inputs if value in makers} for node in nodes]
    ordered = [index for index, node in enumerate(nodes) if node.has_effects]
    for earlier, later in pairwise(ordered):
        needs[later].add(earlier)
    return needs


def _is_fusable(node: Node) -> bool:
    """True for a fusable op on floats and bools. Groups compute in floats, so integers stay out."""
    values = (*node.read.values(), *node.outputs)
    return bool(node.op.rules.fuses) and all(v.is_float or v.dtype == "bool" for v in values)


def _fits_one_kernel(nodes: list[Node]) -> bool:
    inputs = {v for node in nodes for v in node.inputs} - {node.outputs[0] for node in nodes}
    views = sum(node.op.rules.fuses == "view" for node in nodes)
    return len(nodes) <= MAX_NODES and len(inputs) <= MAX_INPUTS and views <= MAX_VIEWS


def _sort_groups(predecessors: dict[Members, set[Members]]) -> Iterator[Members]:
    """Yield the groups in a valid order, as near to the order of their nodes as can be."""
    sorter, ready = TopologicalSorter(predecessors), list[Members]()
    sorter.prepare()
    while sorter.is_active():
        for members in sorter.get_ready():
            heappush(ready, members)
        yield (first := heappop(ready))
        sorter.done(first)


def _make_steps(graph: Graph, nodes: list[Node]) -> list[Step]:
    """Make one fused step of the nodes, unless they are all views or nothing reads them."""
    if len(nodes) > 1 and any(node.op.rules.fuses == "formula" for node in nodes):
        group = graph.make_group("fused", nodes)
        return [group] if group.outputs else list(nodes)
    return list(nodes)
