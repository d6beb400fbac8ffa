"""Chooses the size of `pack: "auto"` from the run times of earlier runs."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import islice
from statistics import fmean

from ..planning.plan import Plan, PlannedNode
from ..store.header import newest_first
from ..store.run_state import RunState

TARGET_JOB_S = 300.0
MAX_CHUNKS_PER_JOB = 1000
JOBS_WITHOUT_HISTORY = 100
RUNS_CONSULTED = 10


def choose_packs(plan: Plan, work: str, most_time_s: int | None) -> Plan:
    automatic = [position for position, node in enumerate(plan.nodes) if not node.pack]
    if not automatic:
        return plan
    seconds = _mean_seconds(work, plan.name, {plan.nodes[position].name for position in automatic})
    packs = [node.pack or _size(node, seconds.get(node.name), most_time_s) for node in plan.nodes]
    # Nodes joined by needs_each run chunk by chunk only if they share boundaries.
    for group in _joined(plan, automatic):
        fixed = [packs[position] for position in group if plan.nodes[position].pack]
        for position in group.intersection(automatic):
            packs[position] = min(fixed or [packs[member] for member in group])
    return replace(plan, nodes=[replace(node, pack=pack) for node, pack in zip(plan.nodes, packs, strict=True)])


def _size(node: PlannedNode, seconds: float | None, most_time_s: int | None) -> int:
    if seconds is None:
        size = math.ceil(node.chunks.total / JOBS_WITHOUT_HISTORY) if node.chunks else 1
    else:
        size = int(TARGET_JOB_S / max(seconds, 0.001))
    if most_time_s and node.resources.time_s:
        size = min(size, most_time_s // node.resources.time_s)
    return max(1, min(size, MAX_CHUNKS_PER_JOB))


def _joined(plan: Plan, automatic: list[int]) -> list[set[int]]:
    import networkx as nx

    graph: nx.Graph[int] = nx.Graph()
    for position, node in enumerate(plan.nodes):
        pairs = ((position, other) for other in node.needs_each)
        graph.add_edges_from(pair for pair in pairs if all(plan.nodes[end].pack != 1 for end in pair))
    return [group for group in nx.connected_components(graph) if group.intersection(automatic)]


def _mean_seconds(work: str, pipeline: str, names: set[str]) -> dict[str, float]:
    """By name, not by key: a changed parameter seldom changes how long a chunk takes."""
    means: dict[str, float] = {}
    for folder, _ in islice((run for run in newest_first(work) if run[1].name == pipeline), RUNS_CONSULTED):
        for node in RunState.load(folder).nodes:
            if node.results and node.planned.name in names - means.keys():
                means[node.planned.name] = fmean((a.ended or 0) - (a.started or 0) for a in node.results.values())
        if len(means) == len(names):
            break
    return means
