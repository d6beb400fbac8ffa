"""Places a plan's nodes for SVG."""

from __future__ import annotations

import math
from statistics import fmean
from typing import NamedTuple

from ..planning.plan import Plan
from ..store.status import NodeStatus, Status
from .graph import Edge, captions

WIDTH, HEIGHT, COLUMN, ROW, MARGIN = 168, 54, 212, 68, 8
FEWEST_ROWS_BEFORE_WRAPPING = 8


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


def _without_shortcuts(plan: Plan) -> list[Edge]:
    """An edge that a chain of whole-node edges implies would only run behind the boxes."""
    above: list[int] = []
    kept = []
    for target, node in enumerate(plan.nodes):
        implied = 0
        for source in (*node.needs, *node.needs_each):
            implied |= above[source]
        above.append(implied | sum(1 << source for source in set(node.needs)))
        kept += [Edge(s, target, s not in node.needs) for s in {*node.needs, *node.needs_each} if not implied >> s & 1]
    return kept


def lay_out(plan: Plan, status: Status | None = None) -> Drawing:
    """Left to right by depth. Each node lies level with its prerequisites, and a very tall layer wraps."""
    depths: list[int] = []
    layers: dict[int, list[int]] = {}
    for position, node in enumerate(plan.nodes):
        depths.append(1 + max((depths[other] for other in (*node.needs, *node.needs_each)), default=-1))
        layers.setdefault(depths[-1], []).append(position)
    most_rows = max(FEWEST_ROWS_BEFORE_WRAPPING, math.isqrt(len(plan.nodes)))
    places: dict[int, tuple[int, int]] = {}
    column = 0

    def level(position: int) -> float:
        others = (*plan.nodes[position].needs, *plan.nodes[position].needs_each)
        return fmean(places[other][1] for other in others) if others else 0

    for _, layer in sorted(layers.items()):
        for index, position in enumerate(sorted(layer, key=level)):
            places[position] = (MARGIN + (column + index // most_rows) * COLUMN, MARGIN + index % most_rows * ROW)
        column += math.ceil(len(layer) / most_rows)
    boxes = [
        Box(node.name, *places[position], caption, status.nodes[node.name] if status else None)
        for position, (node, caption) in enumerate(zip(plan.nodes, captions(plan, status), strict=True))
    ]
    width, height = (max(place[axis] for place in places.values()) + MARGIN for axis in (0, 1))
    return Drawing(boxes, _without_shortcuts(plan), width + WIDTH, height + HEIGHT)
