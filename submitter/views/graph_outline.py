"""Decides what a drawing of a plan shows: which boxes, which edges, and which includes are folded."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from ..planning.plan import Plan, ancestors


class Edge(NamedTuple):
    """A dependency between two nodes or boxes. `each` marks one that goes chunk by chunk."""

    source: str
    target: str
    each: bool


class Outline(NamedTuple):
    """A graph of boxes, each of which is a node or a folded include."""

    columns: dict[str, int]
    """The column of each box, in the plan's order."""
    edges: list[Edge]
    parents: dict[str, str]
    """For each box or open include that is inside an include: the innermost one."""
    folded: set[str]
    """The boxes that are includes."""


def edges_of(plan: Plan) -> Iterator[Edge]:
    for node in plan.nodes:
        yield from (Edge(plan.nodes[source].name, node.name, False) for source in node.needs)
        yield from (Edge(plan.nodes[s].name, node.name, True) for s in node.needs_each if s not in node.needs)


def direct_edges(plan: Plan) -> Iterator[Edge]:
    """Yield the edges that no longer path implies."""
    # networkx.transitive_reduction takes 30 s on 10,000 nodes in 100 layers, where these bit sets take 0.04 s.
    awaited: list[int] = []  # by node: a bit for each node that must have ended completely before it starts
    for node in plan.nodes:
        implied, needs = 0, set(node.needs)
        sources = sorted(needs.union(node.needs_each))
        for source in sources:
            implied |= awaited[source]
        awaited.append(implied | sum(1 << source for source in needs))
        yield from (Edge(plan.nodes[s].name, node.name, s not in needs) for s in sources if not implied >> s & 1)


def includes_of(plan: Plan) -> dict[str, list[str]]:
    """Give the nodes of each include, outer includes first. `--to` can leave some or all of them out of a plan."""
    present = {name: [n for n in nodes if n in plan.positions] for name, nodes in sorted(plan.includes.items())}
    return {name: nodes for name, nodes in present.items() if nodes}


def enclosing_includes(plan: Plan) -> dict[str, list[str]]:
    """Give the includes around each node, outermost first."""
    around: dict[str, list[str]] = {node.name: [] for node in plan.nodes}
    for include, nodes in includes_of(plan).items():
        for name in nodes:
            around[name].append(include)
    return around


def lineage(plan: Plan, name: str) -> set[str]:
    """Give a node, or an include's nodes, with their ancestors and descendants."""
    own = {plan.positions[node] for node in plan.includes.get(name, [name]) if node in plan.positions}
    descendants = set(own)
    for position, node in enumerate(plan.nodes):
        if not descendants.isdisjoint((*node.needs, *node.needs_each)):
            descendants.add(position)
    return {plan.nodes[position].name for position in ancestors(plan.nodes, own) | descendants}


def _columns(boxes: Collection[str], edges: list[Edge]) -> dict[str, int]:
    """Put each box one column after its last prerequisite, so that siblings share a column. Raises CycleError."""
    needs: dict[str, list[str]] = {box: [] for box in boxes}
    for edge in edges:
        needs[edge.target].append(edge.source)
    depths: dict[str, int] = {}
    for box in TopologicalSorter(needs).static_order():
        depths[box] = max((depths[source] + 1 for source in needs[box]), default=0)
    # A box that needs nothing stands just before its first dependent, which saves long edges.
    latest: dict[str, int] = {}
    for source, target, _ in edges:
        if not needs[source]:
            latest[source] = min(latest.get(source, len(depths)), depths[target] - 1)
    return {box: latest.get(box, depths[box]) for box in boxes}


def outline(plan: Plan, folded: Collection[str] = (), only: str | None = None) -> Outline:
    """Outline the plan, or the lineage of the node or include `only`, with these includes folded.

    An include stays open if a path leaves it and comes back, because one of its edges would point backward.
    """
    around = enclosing_includes(plan)
    if only is not None:
        shown = lineage(plan, only)
        around = {name: includes for name, includes in around.items() if name in shown}
    between_nodes = [edge for edge in direct_edges(plan) if edge.source in around and edge.target in around]
    folds = set(folded) & includes_of(plan).keys()
    while True:
        box_of = {name: next((i for i in includes if i in folds), name) for name, includes in around.items()}
        is_each: dict[tuple[str, str], bool] = {}
        for source, target, each in between_nodes:
            if (ends := (box_of[source], box_of[target]))[0] != ends[1]:
                is_each[ends] = each and is_each.get(ends, True)
        edges = [Edge(*ends, each) for ends, each in is_each.items()]
        try:
            columns = _columns(dict.fromkeys(box_of.values()), edges)
            break
        except CycleError as error:
            folds.remove(max(folds.intersection(error.args[1])))
    parents: dict[str, str] = {}
    for name, includes in around.items():
        path = [*includes, name]
        parents.update(zip(path[1 : path.index(box_of[name]) + 1], path, strict=False))
    return Outline(columns, edges, parents, folds & columns.keys())
