"""Places the boxes, frames and edges of an outline, with Graphviz. Lengths are in pixels, and y grows downward.

Graphviz orders each column and gives the coordinates. Its own splines cut through boxes next to clusters, so an edge
instead gets a place of its own in each column that it passes, and bends only in the gaps between columns.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from .graph_outline import Edge, Outline
from .graphviz_process import run_dot

# Names are set in a monospace font, so that their size is known without the reader's fonts.
CHARACTER_WIDTH, LINE_HEIGHT, MAX_LINE_LENGTH = 7.3, 15, 28
MIN_BOX_WIDTH, MIN_FOLDED_WIDTH, BOX_PADDING_X, BOX_PADDING_Y = 156, 190, 48, 37
ARROW_LENGTH, MARGIN, ROW_GAP = 8, 12, 14
MIN_COLUMN_GAP, MAX_COLUMN_GAP = 36, 240
# From so many boxes and waypoints on, Graphviz tries less hard to avoid crossings and bends.
LESS_EFFORT = {3000: "mclimit=0.2; nslimit=0.2", 9000: "mclimit=0.05; nslimit=0"}
_DPI = 72

Point = tuple[int, int]


class Waypoint(NamedTuple):
    """The place where edges pass a column. Edges from one box can share it, or edges to one box, but never both."""

    column: int
    frame: str | None
    shared_end: tuple[str, str]
    each: bool


Place = str | Waypoint


class Box(NamedTuple):
    """The place of a node, of a folded include, or of the frame around an open one."""

    name: str
    lines: list[str]
    x: int
    y: int
    width: int
    height: int

    @staticmethod
    def text_width(line: str) -> int:
        return round(CHARACTER_WIDTH * text_length(line))


class Curve(NamedTuple):
    edge: Edge
    points: list[Point]
    """Where it enters and leaves each gap between columns."""

    @property
    def path(self) -> str:
        """The curve as SVG path data."""
        bends = (
            f"H{x0}C{(x0 + x1) // 2} {y0} {(x0 + x1) // 2} {y1} {x1} {y1}" if y0 != y1 else ""
            for (x0, y0), (x1, y1) in zip(self.points[::2], self.points[1::2], strict=True)
        )
        return f"M{self.points[0][0]} {self.points[0][1]}{''.join(bends)}H{self.points[-1][0]}"


class Drawing(NamedTuple):
    boxes: list[Box]
    frames: list[Box]
    """Outer frames come first."""
    curves: list[Curve]
    width: int
    height: int


def text_length(text: str) -> int:
    """Count the cells that text takes in a monospace font."""
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def wrap(name: str) -> list[str]:
    """Break a name into lines, after punctuation where possible. Nothing is left out, so no two names look alike."""
    lines = [""]
    for word in re.split(r"(?<=[/._\- ])", name):
        for piece in word if text_length(word) > MAX_LINE_LENGTH else [word]:
            if text_length(lines[-1] + piece) > MAX_LINE_LENGTH:
                lines.append("")
            lines[-1] += piece
    return lines


def _text_size(name: str) -> tuple[int, int]:
    lines = wrap(name)
    return max(map(Box.text_width, lines)), LINE_HEIGHT * len(lines)


def _frames_around(outline: Outline, name: str) -> Iterator[str]:
    while name in outline.parents:
        yield (name := outline.parents[name])


def _routes(outline: Outline) -> dict[Edge, list[Place]]:
    """Give each edge's place in every column from its source to its target."""
    columns = outline.columns
    long_edges = [edge for edge in outline.edges if columns[edge.target] - columns[edge.source] > 1]
    leaving, entering = Counter(edge.source for edge in long_edges), Counter(edge.target for edge in long_edges)
    routes: dict[Edge, list[Place]] = {edge: [edge.source, edge.target] for edge in outline.edges}
    for edge in long_edges:
        source, target, each = edge
        around_target = set(_frames_around(outline, target))
        frame = next((frame for frame in _frames_around(outline, source) if frame in around_target), None)
        # Dashed edges that start apart would overlap out of step, and look solid.
        from_source = each or leaving[source] >= entering[target]
        shared_end = ("from", source) if from_source else ("to", target)
        passed = range(columns[source] + 1, columns[target])
        routes[edge][1:1] = [Waypoint(column, frame, shared_end, each) for column in passed]
    return routes


def _box_sizes(outline: Outline) -> dict[str, Point]:
    """Give each box's width, with the arrows that point at it, and its height. A column's boxes are equally wide."""
    widths: dict[int, int] = defaultdict(int)
    for name, column in outline.columns.items():
        least = MIN_FOLDED_WIDTH if name in outline.folded else MIN_BOX_WIDTH
        widths[column] = max(widths[column], least, _text_size(name)[0] + BOX_PADDING_X)
    return {
        name: (widths[column] + ARROW_LENGTH, _text_size(name)[1] + BOX_PADDING_Y)
        for name, column in outline.columns.items()
    }


def _column_gap(outline: Outline) -> int:
    # The edges of a tall column need more room to be told apart.
    return min(MAX_COLUMN_GAP, MIN_COLUMN_GAP + 3 * max(Counter(outline.columns.values()).values()))


def _dot_source(outline: Outline, routes: dict[Edge, list[Place]], ids: dict[Place, str]) -> Iterator[str]:
    """Describe the outline to Graphviz by sizes and `ids` alone, so that no user's text reaches it."""
    sizes, gap, members = _box_sizes(outline), _column_gap(outline), defaultdict(list)
    for place in ids:
        members[place.frame if isinstance(place, Waypoint) else outline.parents.get(place)].append(place)

    def contents(frame: str | None) -> Iterator[str]:
        for place in members[frame]:
            if isinstance(place, Waypoint):
                yield ids[place]
            elif place in sizes:
                width, height = sizes[place]
                yield f"{ids[place]} [width={width / _DPI}, height={height / _DPI}]"
            else:
                width, height = _text_size(place)
                title = f'<table fixedsize="true" width="{width + 24}" height="{height}"><tr><td></td></tr></table>'
                yield from (f"subgraph {ids[place]} {{ margin=10; label=<{title}>", *contents(place), "}")

    yield f"digraph {{ rankdir=LR; newrank=true; splines=none; ranksep={gap / _DPI}; nodesep={ROW_GAP / _DPI}"
    yield from (limits for size, limits in LESS_EFFORT.items() if len(ids) >= size)
    yield 'node [shape=box, fixedsize=true, label="", width=0.02, height=0.02]'
    yield from contents(None)
    for ends in dict.fromkeys(ends for route in routes.values() for ends in pairwise(route)):
        # More weight keeps a long edge straight.
        weight = (1, 2, 4)[sum(isinstance(end, Waypoint) for end in ends)]
        yield f"{ids[ends[0]]} -> {ids[ends[1]]} [weight={weight}]"
    yield "}"


class _Placement(NamedTuple):
    centres: dict[Place, Point]
    frames: list[Box]
    size: Point


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def _place_with_graphviz(
    outline: Outline, routes: dict[Edge, list[Place]], places: list[Place], time_limit_s: float | None
) -> _Placement | None:
    frame_names = sorted(set(outline.parents.values()))
    ids: dict[Place, str] = {place: f"n{index}" for index, place in enumerate(places)}
    ids.update((name, f"cluster{index}") for index, name in enumerate(frame_names))
    if (layout := run_dot("\n".join(_dot_source(outline, routes, ids)), time_limit_s)) is None:
        return None
    placed = {entry["name"]: entry for entry in layout["objects"]}
    left, bottom, right, top = _numbers(layout["bb"])

    def point(x: float, y: float) -> Point:
        return round(x - left) + MARGIN, round(top - y) + MARGIN

    frames = []
    for name in frame_names:
        x0, y0, x1, y1 = _numbers(placed[ids[name]]["bb"])
        frames.append(Box(name, wrap(name), *point(x0, y1), round(x1 - x0), round(y1 - y0)))
    centres = {place: point(*_numbers(placed[ids[place]]["pos"])) for place in places}
    return _Placement(centres, frames, (round(right - left) + 2 * MARGIN, round(top - bottom) + 2 * MARGIN))


def _stack(outline: Outline, places: list[Place]) -> _Placement:
    """Stack each column from the top, in the plan's order and with no frames, for hosts that lack Graphviz."""
    sizes, gap, columns = _box_sizes(outline), _column_gap(outline), defaultdict(list)
    for place in places:
        column, size = (outline.columns[place], sizes[place]) if isinstance(place, str) else (place.column, (0, 0))
        columns[column].append((place, size))
    centres, left, bottom = {}, MARGIN, 0
    for _, members in sorted(columns.items()):
        width, top = max(size[0] for _, size in members), MARGIN
        for place, (_, height) in members:
            centres[place], top = (left + width // 2, top + height // 2), top + height + ROW_GAP
        left, bottom = left + width + gap, max(bottom, top)
    return _Placement(centres, [], (left - gap + MARGIN, bottom - ROW_GAP + MARGIN))


def lay_out(outline: Outline, time_limit_s: float | None = None) -> Drawing:
    """Lay an outline out from left to right. Raises LayoutError."""
    routes = _routes(outline)
    places = list(dict.fromkeys([*outline.columns, *(place for route in routes.values() for place in route)]))
    centres, frames, size = _place_with_graphviz(outline, routes, places, time_limit_s) or _stack(outline, places)
    half_widths: dict[int, int] = defaultdict(int)  # of each column, by the x of its centre
    boxes = []
    for name, (width, height) in _box_sizes(outline).items():
        x, y = centres[name]
        half_widths[x] = max(half_widths[x], half := width // 2)
        boxes.append(Box(name, wrap(name), x - half + ARROW_LENGTH, y - height // 2, 2 * half - ARROW_LENGTH, height))

    def gap_ends(route: list[Place]) -> Iterator[Point]:
        for (x0, y0), (x1, y1) in pairwise(centres[place] for place in route):
            yield from ((x0 + half_widths[x0], y0), (x1 - half_widths[x1], y1))

    return Drawing(boxes, frames, [Curve(edge, list(gap_ends(route))) for edge, route in routes.items()], *size)
