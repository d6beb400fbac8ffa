"""A plan's graph: as DOT, as Mermaid, or laid out for the SVG template."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from ..planning.plan import Plan
from ..store.status import NodeStatus, Status

BOX_WIDTH, BOX_HEIGHT, COLUMN_WIDTH, ROW_HEIGHT, MARGIN = 168, 54, 212, 68, 8
MIN_ROWS_BEFORE_WRAPPING = 8


class Edge(NamedTuple):
    """A dependency between two positions in the plan. `each` marks one that goes chunk by chunk."""

    source: int
    target: int
    each: bool


class Box(NamedTuple):
    name: str
    x: int
    y: int
    caption: str
    node: NodeStatus | None


class Drawing(NamedTuple):
    boxes: list[Box]
    edges: list[Edge]
    width: int
    height: int


def edges_of(plan: Plan) -> Iterator[Edge]:
    for target, node in enumerate(plan.nodes):
        yield from (Edge(source, target, False) for source in node.needs)
        yield from (Edge(source, target, True) for source in node.needs_each if source not in node.needs)


def _short_progress(node: NodeStatus) -> str:
    """Give the progress as counts, or as a percentage where the counts would not fit in a box."""
    return f"{100 * node.counts['succeeded'] // node.total}%" if node.total and node.total >= 1000 else node.progress


def captions(plan: Plan, status: Status | None) -> list[str]:
    """Return the line under each node's name: its number of tasks or, for a run, its state and progress."""
    if status is None:
        totals = (node.chunks and node.chunks.total for node in plan.nodes)
        return ["tasks known at run time" if n is None else f"{n:,} task{'s' * (n != 1)}" for n in totals]
    return [f"{node.state} {_short_progress(node)}" for node in status.nodes.values()]


def as_dot(plan: Plan, status: Status | None) -> str:
    lines = ["digraph {", "  rankdir=LR; node [shape=box, style=rounded];"]
    for position, (node, caption) in enumerate(zip(plan.nodes, captions(plan, status), strict=True)):
        name = node.name.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        lines.append(f'  n{position} [label="{name}\\n{caption}"];')
    lines += [f"  n{e.source} -> n{e.target}{' [style=dashed, label=each]' * e.each};" for e in edges_of(plan)]
    return "\n".join([*lines, "}"])


def as_mermaid(plan: Plan, status: Status | None) -> str:
    lines = ["flowchart LR"]
    for position, (node, caption) in enumerate(zip(plan.nodes, captions(plan, status), strict=True)):
        name = "".join(c if c.isalnum() or c in " _-." else f"#{ord(c)};" for c in node.name)
        lines.append(f'  n{position}["{name}<br>{caption}"]')
    return "\n".join(
        [*lines, *(f"  n{e.source} {'-. each .->' if e.each else '-->'} n{e.target}" for e in edges_of(plan))]
    )


def _without_implied_edges(plan: Plan) -> list[Edge]:
    """Leave out each edge that a longer path implies, because it would only run behind the boxes."""
    # networkx.transitive_reduction takes 30 s on 10,000 nodes in 100 layers, where these bit sets take 0.04 s.
    awaited: list[int] = []  # by node: a bit for each node that must have ended completely before it starts
    kept = []
    for target, node in enumerate(plan.nodes):
        implied = 0
        for source in (*node.needs, *node.needs_each):
            implied |= awaited[source]
        awaited.append(implied | sum(1 << source for source in set(node.needs)))
        kept += [Edge(s, target, s not in node.needs) for s in {*node.needs, *node.needs_each} if not implied >> s & 1]
    return kept


def lay_out(plan: Plan, status: Status | None = None) -> Drawing:
    """Place the nodes from left to right by depth, each near its prerequisites. A very tall layer wraps."""
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(len(plan.nodes)))
    graph.add_edges_from((edge.source, edge.target) for edge in edges_of(plan))
    max_rows = max(MIN_ROWS_BEFORE_WRAPPING, math.isqrt(len(plan.nodes)))
    places: dict[int, tuple[int, int]] = {}
    first_column = 0

    def mean_prerequisite_y(position: int) -> float:
        others = (*plan.nodes[position].needs, *plan.nodes[position].needs_each)
        return fmean(places[other][1] for other in others) if others else 0

    for layer in nx.topological_generations(graph):
        for index, position in enumerate(sorted(sorted(layer), key=mean_prerequisite_y)):
            column, row = divmod(index, max_rows)
            places[position] = (MARGIN + (first_column + column) * COLUMN_WIDTH, MARGIN + row * ROW_HEIGHT)
        first_column += math.ceil(len(layer) / max_rows)
    boxes = [
        Box(node.name, *places[position], caption, status.nodes[node.name] if status else None)
        for position, (node, caption) in enumerate(zip(plan.nodes, captions(plan, status), strict=True))
    ]
    width, height = (max(place[axis] for place in places.values()) + MARGIN for axis in (0, 1))
    return Drawing(boxes, _without_implied_edges(plan), width + BOX_WIDTH, height + BOX_HEIGHT)
