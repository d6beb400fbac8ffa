"""A plan's edges and captions, and its graph as DOT or Mermaid."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..planning.plan import Plan
from ..store.status import NodeStatus, Status


class Edge(NamedTuple):
    source: int
    target: int
    each: bool


def edges_of(plan: Plan) -> Iterator[Edge]:
    for target, node in enumerate(plan.nodes):
        yield from (Edge(source, target, False) for source in node.needs)
        yield from (Edge(source, target, True) for source in node.needs_each if source not in node.needs)


def _short_progress(node: NodeStatus) -> str:
    """Long counts would not fit in a box."""
    return f"{100 * node.counts['succeeded'] // node.total}%" if node.total and node.total >= 1000 else node.progress


def captions(plan: Plan, status: Status | None) -> list[str]:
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
