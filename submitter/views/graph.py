"""A plan's graph: as DOT, as Mermaid, and what the templates need to draw it."""

from __future__ import annotations

from base64 import b64encode
from collections import Counter
from collections.abc import Collection
from hashlib import sha256
from importlib.resources import files
from itertools import combinations
from typing import Any, NamedTuple

from ..planning.plan import Plan
from ..store.readiness import TaskState
from ..store.status import NodeStatus, Status
from .graph_layout import Drawing, lay_out
from .graph_outline import direct_edges, edges_of, enclosing_includes, includes_of, outline
from .graphviz_process import LayoutError
from .state_styles import STATE_STYLES, format_counts

MAX_NODES, MAX_BOXES, TIME_LIMIT_S = 10_000, 1500, 30  # for a page
MAX_BOXES_UNFOLDED_AT_FIRST = 40
MAX_INCLUDES_FOLDED_FREELY, MAX_BOXES_IN_REPORT = 4, 3000


class Label(NamedTuple):
    """What a box says besides its name. It changes as a run goes on, and has no part in the layout."""

    state: TaskState | None
    caption: str
    details: str
    counts: Counter[TaskState]


def _short_progress(node: NodeStatus) -> str:
    """Give the progress as counts. Use a percentage if a lone task reports one, or if counts would not fit."""
    if node.total == 1 and node.state == "running" and node.percent:
        return f"{node.percent:.0f}%"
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
    for source, target, each in edges_of(plan):
        lines.append(f"  n{plan.positions[source]} -> n{plan.positions[target]}{' [style=dashed, label=each]' * each};")
    return "\n".join([*lines, "}"])


def as_mermaid(plan: Plan, status: Status | None) -> str:
    lines = ["flowchart LR"]
    for position, (node, caption) in enumerate(zip(plan.nodes, captions(plan, status), strict=True)):
        name = "".join(c if c.isalnum() or c in " _-." else f"#{ord(c)};" for c in node.name)
        lines.append(f'  n{position}["{name}<br>{caption}"]')
    for source, target, each in edges_of(plan):
        lines.append(f"  n{plan.positions[source]} {'-. each .->' if each else '-->'} n{plan.positions[target]}")
    return "\n".join(lines)


def box_numbers(plan: Plan) -> dict[str, int]:
    """Number the nodes, and after them the includes. graph.js knows both by these numbers."""
    return {name: number for number, name in enumerate([*plan.positions, *includes_of(plan)])}


def _label_of_include(nodes: list[NodeStatus]) -> Label:
    # A failure comes first, so that folding never hides one.
    states = Counter(node.state for node in nodes)
    state = min(states, key=lambda state: STATE_STYLES[state].strip_rank)
    caption = f"{STATE_STYLES[state].symbol} {state} {states['succeeded']:,}/{len(nodes):,} nodes"
    return Label(state, caption, f"nodes: {format_counts(states)}", sum((node.counts for node in nodes), Counter()))


def labels(plan: Plan, status: Status | None) -> list[Label]:
    """Label every node and include, in the order of `box_numbers`."""
    includes = includes_of(plan).values()
    if status is None:
        texts = [*captions(plan, None), *(f"{len(names):,} node{'s' * (len(names) != 1)}" for names in includes)]
        return [Label(None, text, text, Counter()) for text in texts]
    of_nodes = [
        Label(node.state, f"{STATE_STYLES[node.state].symbol} {text}", format_counts(node.counts) or text, node.counts)
        for node, text in zip(status.nodes.values(), captions(plan, status), strict=True)
    ]
    return [*of_nodes, *(_label_of_include([status.nodes[name] for name in names]) for names in includes)]


def _folds_by_depth(plan: Plan) -> list[list[str]]:
    """List the ways to fold all includes from some depth on, from all folded to none."""
    depths = {include: depth for around in enclosing_includes(plan).values() for depth, include in enumerate(around)}
    levels = range(max(depths.values(), default=-1) + 2)
    return [sorted(include for include, depth in depths.items() if depth >= level) for level in levels]


def first_folds(plan: Plan) -> list[str]:
    """Choose what is folded when a page opens: as little as keeps the drawing small."""
    chosen, *finer = _folds_by_depth(plan)
    for folds in finer:
        if len(outline(plan, folds).columns) > MAX_BOXES_UNFOLDED_AT_FIRST:
            break
        chosen = folds
    return chosen


def structure(plan: Plan) -> dict[str, Any]:
    """Describe the whole graph to graph.js, which searches and traces nodes that are not drawn too."""
    numbers = box_numbers(plan)
    return {
        "names": list(numbers),
        "around": [[numbers[include] for include in around] for around in enclosing_includes(plan).values()],
        "edges": [(numbers[edge.source], numbers[edge.target]) for edge in direct_edges(plan)],
        "folded": [numbers[include] for include in first_folds(plan)],
    }


def whole_drawing(plan: Plan) -> Drawing:
    """Draw every node, however long that takes."""
    return lay_out(outline(plan))


def page_drawing(plan: Plan, folded: Collection[str], only: str | None = None) -> Drawing:
    """Draw the graph within limits that suit a page. Raises LayoutError."""
    shown = outline(plan, folded, only)
    if len(shown.columns) > MAX_BOXES:
        cause = f"it has {len(shown.columns):,} boxes, and a page shows at most {MAX_BOXES:,}"
        raise LayoutError(cause, "`submit graph` writes them all.")
    return lay_out(shown, TIME_LIMIT_S)


def report_drawings(plan: Plan) -> tuple[list[Drawing], str]:
    """Draw the graph in each way that a page with no server can fold it. If there is none, say why."""
    ways, includes = [first_folds(plan), *_folds_by_depth(plan)], list(includes_of(plan))
    if len(includes) <= MAX_INCLUDES_FOLDED_FREELY:
        ways += [list(some) for count in range(len(includes)) for some in combinations(includes, count)]
    drawings: dict[tuple[str, ...], Drawing] = {}
    for folded in ways:
        try:
            drawing = page_drawing(plan, folded)
        except LayoutError as error:
            return list(drawings.values()), "" if drawings else str(error)
        drawings.setdefault(tuple(box.name for box in drawing.boxes), drawing)
        if sum(map(len, drawings)) > MAX_BOXES_IN_REPORT:
            break
    return list(drawings.values()), ""


def viewer_script() -> str:
    return (files("submitter_templates") / "views" / "graph.js").read_text(encoding="utf-8")


def viewer_script_hash() -> str:
    """The source by which a Content-Security-Policy allows `viewer_script`, and no other script."""
    return f"sha256-{b64encode(sha256(viewer_script().encode()).digest()).decode()}"
