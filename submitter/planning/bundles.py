"""Says which tasks may share a bundle: one scheduler job that runs many tasks of many nodes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from .queues import Limits, QueueRules, Route
from .resources import Resources, lowest

if TYPE_CHECKING:
    from .plan import PlannedNode

MAX_HANDOVER_S = 30
DRIVER_MEMORY_MB, WORKER_MEMORY_MB, CHUNKS_PER_MB = 150, 16, 500
UNKNOWN_CHUNKS = 50_000
"""How many chunks a bundle's own memory allows for, in fan-outs that are not known yet."""


class BundleKind(NamedTuple):
    """The bundles that take one sort of task. A run has at most two kinds: one without GPUs, and one with."""

    resources: Resources
    """The hosts that they need, and the most that one may ask for."""
    options: Mapping[str, Any]
    max_jobs: int
    own_memory_mb: int
    """What a bundle's own processes need."""

    @property
    def time_s(self) -> int:
        return self.resources.time_s or 0

    @property
    def max_task_time_s(self) -> float:
        return self.time_s - 2 * handover_s(self.time_s)

    @property
    def task_memory_mb(self) -> int | None:
        return self.resources.memory_mb and max(1, self.resources.memory_mb - self.own_memory_mb)

    @property
    def smallest(self) -> Resources:
        """A request that every queue fits which could take some such bundle."""
        return replace(self.resources, memory_mb=None, time_s=None)

    def why_not(self, node: PlannedNode, memory_mb: int | None, time_s: int | None) -> str | None:
        """Say why a task of this node that asks for this memory and time cannot be in such a bundle."""
        ours, asked = self.resources, node.resources
        has_hosts = (
            asked.queue == ours.queue
            and set(asked.features) <= set(ours.features)
            and set(asked.exclude_hosts) <= set(ours.exclude_hosts)
            and (asked.min_host_memory_mb or 0) <= (ours.min_host_memory_mb or 0)
        )
        obstacles = {
            "other hosts": not has_hosts,
            "other options": node.options != self.options,
            "too many slots": asked.slots[0] > ours.slots[1],
            "too many GPUs": asked.gpus[0] > ours.gpus[1],
            "too much memory": bool(memory_mb and self.task_memory_mb and memory_mb > self.task_memory_mb),
            "too long": (time_s or 0) * chunks_per_process(node) > self.max_task_time_s,
        }
        return next((obstacle for obstacle, applies in obstacles.items() if applies), None)

    def within(self, slots: int | None, gpus: int | None, memory_mb: int | None, time_s: int | None) -> BundleKind:
        """Return this kind, cut down to these limits."""
        ours = self.resources
        resources = replace(
            ours,
            slots=(1, lowest(ours.slots[1], slots) or 1),
            gpus=(ours.gpus[0], ours.gpus[1] and (lowest(ours.gpus[1], gpus) or 1)),
            memory_mb=lowest(ours.memory_mb, memory_mb),
            time_s=lowest(ours.time_s, time_s),
        )
        return self._replace(resources=resources)

    def on_route(self, route: Route, rules: QueueRules) -> BundleKind:
        """Return this kind, cut down to what the profile says of a queue."""
        queue = rules.queues.get(route.resources.queue or "", Limits())
        return self.within(route.resources.slots[1], queue.gpus, queue.memory_mb, route.max_time_s)

    def to_json(self) -> list[Any]:
        return [vars(self.resources), *self[1:]]

    @classmethod
    def from_json(cls, row: Sequence[Any]) -> BundleKind:
        return cls(Resources.from_json(row[0]), *row[1:])


def largest(kinds: Iterable[BundleKind]) -> BundleKind:
    def size(kind: BundleKind) -> tuple[float, ...]:
        most = kind.resources
        return most.gpus[1], most.slots[1] * kind.time_s, most.memory_mb or math.inf

    return max(kinds, key=size)


def handover_s(time_s: int) -> float:
    """How long before its time limit a bundle stops, to have time to queue its successor."""
    return min(MAX_HANDOVER_S, time_s / 12)


def chunks_per_process(node: PlannedNode) -> int:
    batch: int = node.program.batch[0] if node.program.batch else 1
    return min(batch, node.chunks.total) if node.chunks else batch


def why_alone(node: PlannedNode) -> str | None:
    """Say why a node's tasks are jobs of their own, whatever the size of the bundles."""
    if not node.bundle:
        return "bundle: false"
    program = node.program
    keys = {"roles": program.roles, "mpi": program.mpi, "checkpoint": program.checkpoint}
    return next((key for key, value in {**keys, "licenses": node.resources.licenses}.items() if value), None)


def choose_kinds(
    nodes: Sequence[PlannedNode], limits: Resources, max_gpus: int | None, max_jobs: int
) -> list[BundleKind]:
    """Give each kind the hosts and options that most of its tasks ask for. `limits` are those of the profile."""
    chunks = sum(node.chunks.total for node in nodes if node.chunks) + UNKNOWN_CHUNKS * any(not n.chunks for n in nodes)
    own_memory_mb = DRIVER_MEMORY_MB + WORKER_MEMORY_MB * limits.slots[1] + chunks // CHUNKS_PER_MB
    candidates = [one for node in nodes if not node.is_skipped for one in node.variants() if not why_alone(one)]
    kinds = []
    for has_gpu in (False, True) if max_gpus != 0 else (False,):
        if members := [node for node in candidates if bool(node.resources.gpus[0]) == has_gpu]:
            usual = _most_usual(members, limits.slots[1])
            gpus = (1, max_gpus or max(node.resources.gpus[0] for node in members)) if has_gpu else (0, 0)
            amounts = {"slots": limits.slots, "gpus": gpus, "memory_mb": limits.memory_mb}
            # A time limit in the user's own directives overrides ours.
            time_s = usual.preset_time_s or limits.time_s
            resources = Resources.from_json({**vars(_hosts_of(usual)), **amounts, "time_s": time_s})
            kinds.append(BundleKind(resources, usual.options, max_jobs, own_memory_mb))
    return kinds


def _hosts_of(node: PlannedNode) -> Resources:
    return replace(node.resources, slots=(1, 1), gpus=(0, 0), memory_mb=None, time_s=None, outright=())


def _most_usual(nodes: Iterable[PlannedNode], unknown_count: int) -> PlannedNode:
    counts: Counter[tuple[Resources, str]] = Counter()
    examples = {}
    for node in nodes:
        examples[key := (_hosts_of(node), repr(node.options))] = node
        counts[key] += node.chunks.total if node.chunks else unknown_count
    # Of two that are equally usual, the one that asks for less has the shorter description.
    return examples[max(counts, key=lambda key: (counts[key], -len(repr(key))))]
