"""Groups neighbouring elementwise nodes and views, so that each group can be one kernel."""

from collections.abc import Iterator
from dataclasses import replace
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import pairwise

from opcheck.core.graph import Graph, Node, Step

# A kernel's arguments must fit, and its code doubles with each tensor that is viewed in two ways.
MOST_NODES, MOST_INPUTS, MOST_VIEWS = 24, 8, 6

# Nodes by their positions.
Members = tuple[int, ...]


def fuse(graph: Graph) -> Graph:
    nodes, needs = graph.nodes, _dependencies(graph.nodes)
    owner: list[Members] = [(index,) for index in range(len(nodes))]

    def before(members: Members) -> set[Members]:
        return {owner[other] for index in members for other in needs[index]} - {members}

    def has_detour(start: Members, end: Members) -> bool:
        """If `end` needs `start` by way of a third, merging the two would make a cycle."""
        seen = before(end) - {start}
        waiting = list(seen)
        while waiting and start not in seen:
            found = before(waiting.pop()) - seen
            seen |= found
            waiting += found
        return start in seen

    for index, node in enumerate(nodes):
        for other in sorted(needs[index], reverse=True):
            ours, theirs = owner[index], owner[other]
            merged = tuple(sorted({*ours, *theirs}))
            if ours == theirs or not (_is_fusable(node) and _is_fusable(nodes[other])):
                continue
            if _fits([nodes[n] for n in merged]) and not has_detour(theirs, ours):
                for member in merged:
                    owner[member] = merged

    order = _in_order({members: before(members) for members in owner})
    steps = (step for members in order for step in _steps(graph, [nodes[n] for n in members]))
    return replace(graph, steps=tuple(steps))


def _dependencies(nodes: list[Node]) -> list[set[int]]:
    makers = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    needs = [{makers[value] for value in node.inputs if value in makers} for node in nodes]
    ordered = [index for index, node in enumerate(nodes) if node.has_effects]
    for earlier, later in pairwise(ordered):
        needs[later].add(earlier)
    return needs


def _is_fusable(node: Node) -> bool:
    """A group computes in a floating-point type, which could not hold every integer."""
    values = (*node.read.values(), *node.outputs)
    return bool(node.op.rules.fuses) and all(v.is_float or v.dtype == "bool" for v in values)


def _fits(nodes: list[Node]) -> bool:
    inputs = {v for node in nodes for v in node.inputs} - {node.outputs[0] for node in nodes}
    views = sum(node.op.rules.fuses == "view" for node in nodes)
    return len(nodes) <= MOST_NODES and len(inputs) <= MOST_INPUTS and views <= MOST_VIEWS


def _in_order(before: dict[Members, set[Members]]) -> Iterator[Members]:
    """As near to the order of the nodes as can be."""
    sorter, ready = TopologicalSorter(before), list[Members]()
    sorter.prepare()
    while sorter.is_active():
        for members in sorter.get_ready():
            heappush(ready, members)
        yield (first := heappop(ready))
        sorter.done(first)


def _steps(graph: Graph, nodes: list[Node]) -> list[Step]:
    """Views alone need no kernel, and nor do nodes that nothing reads."""
    if len(nodes) > 1 and any(node.op.rules.fuses == "formula" for node in nodes):
        group = graph.make_group("fused", nodes)
        return [group] if group.outputs else list(nodes)
    return list(nodes)
