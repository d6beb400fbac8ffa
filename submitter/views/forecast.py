"""Says how much of each node a run has to do, and why."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..store.node_state import NodeState

NOT_RUN_BEFORE = "it has not run before"
MAX_CAUSES_IN_LINE = 3


def work_of(node: NodeState) -> dict[str, Any]:
    """The keys that `submit plan --json` adds to a node. The counts are None until its chunks are known."""
    to_run = _to_run(node) if node.chunks else None
    why = None if to_run == 0 else node.not_reused_because or NOT_RUN_BEFORE
    if node.deferred is not None:
        why = "the run decides that, once its prerequisites have run"
    skipped = {"skipped": len(node.left_out)} if node.left_out else {}
    return {"to_run": to_run, "reused": node.reused_count if node.chunks else None, "why": why} | skipped


def _to_run(node: NodeState) -> int:
    return node.total - node.reused_count - len(node.left_out.keys() - node.running_or_failed.keys())


def in_one_line(nodes: Sequence[NodeState]) -> str:
    to_run = sum(map(_to_run, nodes))
    more = "+" * any(node.chunks is None for node in nodes)
    reused = sum(node.reused_count for node in nodes)
    line = f"{to_run:,}{more} task{'s' * (to_run != 1 or bool(more))} to run, {reused:,} reused"
    changed = [node for node in nodes if node.not_reused_because and (node.chunks is None or _to_run(node))]
    # A node that only follows its prerequisites says little, unless nothing else has changed.
    first = [node for node in changed if "its prerequisite" not in str(node.not_reused_because)[:40].partition(";")[0]]
    causes = [f"{node.planned.name}: {node.not_reused_because}" for node in first or changed]
    rest = [f"See `submit explain` for {len(causes) - MAX_CAUSES_IN_LINE} more"] * (len(causes) > MAX_CAUSES_IN_LINE)
    return ". ".join([line, *causes[:MAX_CAUSES_IN_LINE], *rest]).replace("\n", " ") + "."
