"""The plan: everything that a run needs, frozen. It loads with the standard library alone."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, NamedTuple

from ..interpreter import isolated_command, module_command
from .bundles import BundleKind, why_alone
from .chunks import Chunks
from .notify import Notify
from .program import Mpi, Program, Template
from .queues import QueueRules, Route
from .resources import Resources, with_overrides

_NOT_IN_JSON = ("input_files", "pickles", "warnings")


class InputFile(NamedTuple):
    """A file in a node's `inputs`, as it was at submission."""

    path: str
    size: int
    mtime_ns: int
    digest: str | None
    """None until a task has read it."""
    first_mtime_ns: int
    """The time that it had when this content was first seen. Keys use this one, so that a touch changes none."""
    is_written: bool = False
    """The run's own tasks may write it, so a change to it during the run is no edit."""


@dataclass(frozen=True)
class PlannedNode:
    name: str
    key: str
    program: Program
    needs: Sequence[int]
    """Positions in the plan, like `needs_each`."""
    needs_each: Sequence[int]
    """The nodes that it waits for chunk by chunk: by number, or as `Chunks.links` says."""
    chunks: Chunks | None
    """None if they are known only at run time: from `rule`, the item list `source`, or the first of `needs_each`."""
    resources: Resources
    source: Template | None = None
    has_own_chunks: bool = True
    """False if it copies the chunks of the first of `needs_each`."""
    input_stamps: Sequence[str] = ()
    """For each chunk, a digest of the inputs that only it reads."""
    pack: int = 1
    """0 stands for "auto" until a run is created."""
    retries: int = 0
    reuse: bool = True
    max_parallel: int | None = None
    priority: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    inputs: Sequence[Template] = ()
    params: Sequence[str] = ()
    """The names of the parameters that it uses."""
    temporary: bool = False
    deletes_files: bool = False
    """It is temporary, and everything that needs its files is in this plan."""
    rewritten_by: Sequence[str] = ()
    """The later nodes that declare one of its outputs too, and so change that file in place."""
    preset_time_s: int | None = None
    """The time of its jobs, if it gives none and a directive or one of the user's variables does."""
    rule: Any = None
    """If its chunks are made from a table that the run writes, or from such chunks: a row of `ItemRule`."""
    table_needs: Sequence[int] = ()
    """Those of `needs` that only write its table. Its results do not depend on which run did that."""
    needs_together: Sequence[Sequence[int]] = ()
    """If it needs an included pipeline: `needs` in groups. It is skipped only if all of a group are."""
    is_group: bool = False
    """Whether its chunks are groups of those of the first of `needs_each`."""
    in_preview_order: bool = False
    allow_failures: str = "0"
    is_skipped: bool = False
    wanted: str | None = None
    """The chunks that `--to NODE@ITEMS` needs, as ranges. The others are skipped."""
    bundle: bool = True
    """Whether its tasks may share a bundle."""
    progress: str | None = None
    """A regular expression that finds a task's progress in its log."""
    retry_on: Sequence[str] = ()
    """If given, `retries` apply only to failures with these reasons."""
    is_partial: bool = False
    """A host application has other chunks of this node, so skipping all of these does not skip its dependents."""
    chunk_inputs: Sequence[Sequence[str]] = ()
    """For each chunk: the further inputs that its stage's arguments name."""
    ranked_by: Sequence[str] = ()
    """The metrics by which its stage has `submit results` sort the chunks."""

    @property
    def has_inputs(self) -> bool:
        return bool(self.inputs or self.chunk_inputs)

    def stage_inputs_of(self, chunk: int) -> list[Template]:
        return [[path] for path in self.chunk_inputs[chunk]] if self.chunk_inputs else []

    @property
    def may_leave_out(self) -> bool:
        """Whether how a task ends can let its dependents go on without it."""
        return bool(self.program.when) or self.allow_failures != "0"

    @property
    def may_run_again(self) -> bool:
        """Whether a task that does not succeed may get another attempt."""
        return bool(self.retries or self.program.checkpoint)

    @property
    def gathered(self) -> list[int]:
        """The nodes of which one task waits for many chunks: `needs`, and the node that it groups."""
        return [*self.needs, self.needs_each[0]] if self.is_group else list(self.needs)

    @property
    def chunks_per_job(self) -> int:
        """A job holds whole batches: as many as fit its pack, and at least one."""
        batch = self.program.batch[0] if self.program.batch else 1
        return max(1, self.pack // batch) * int(batch)

    def with_item_resources(self, overrides: Mapping[str, Any]) -> PlannedNode:
        return replace(self, resources=with_overrides(self.resources, overrides)) if overrides else self

    def variants(self) -> list[PlannedNode]:
        """The node once for each distinct set of resources that its items ask for."""
        distinct = {id(entry): entry for entry in (self.chunks and self.chunks.resources) or [{}]}
        return list(map(self.with_item_resources, distinct.values()))

    @property
    def job_resources(self) -> Resources:
        """What a job with one full pack of its chunks asks for."""
        chunks = max(1, min(self.chunks_per_job, self.chunks.total)) if self.chunks else self.chunks_per_job
        return replace(self.resources, time_s=self.resources.time_s and self.resources.time_s * chunks)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "resources": vars(self.resources)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> PlannedNode:
        converted = {
            "program": Program(*data["program"]),
            "chunks": data["chunks"] and Chunks(*data["chunks"]),
            "resources": Resources.from_json(data["resources"]),
        }
        return cls(**{**data, **converted})


@dataclass(frozen=True)
class Plan:
    name: str
    file: str | None
    cwd: str
    engine: str
    options: dict[str, Any]
    python: str
    nodes: Sequence[PlannedNode]
    """In topological order."""
    follow_up: Resources = field(default_factory=Resources)
    ceiling_memory_mb: int | None = None
    ceiling_time_s: int | None = None
    final_argv: Sequence[Template] | None = None
    levels: dict[str, dict[str, int | None]] = field(default_factory=dict)
    """The maximum slots of each cpu level and the memory of each ram level, for the report's advice."""
    metadata: dict[str, Any] = field(default_factory=dict)
    secret_variables: Sequence[str] = ()
    """The names of variables that hold credentials. The `finally` command does not get them."""
    params: dict[str, Any] = field(default_factory=dict)
    """The values of the parameters."""
    input_files: Mapping[str, Sequence[InputFile]] = field(default_factory=dict)
    """The files of each entry of `inputs`. They can be many, so a run stores them apart: see `RunState.inputs`."""
    queue_rules: QueueRules = field(default_factory=QueueRules)
    python_path: Sequence[str] | None = None
    """Where `python` finds packages besides its own folders. None if the profile names it, or in format 1."""
    pickles: Mapping[str, str] = field(default_factory=dict)
    """Python functions and their arguments, by digest, in base64. A run stores each as a file."""
    includes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By name of an `include`: the nodes that it stands for."""
    warnings: Sequence[str] = ()
    bundles: Sequence[BundleKind] = ()
    """Empty if every task is in a job of its own node."""
    notify: Notify = field(default_factory=Notify)

    def bundle_for(self, node: PlannedNode, memory_mb: int | None = None, time_s: int | None = None) -> int | None:
        """The kind of bundle that takes a task of this node, or None. A retry gives its raised memory and time."""
        asked = (memory_mb or node.resources.memory_mb, time_s or node.resources.time_s)
        if (kind := self._kind_by_gpus(node)) is None or why_alone(node) or self.bundles[kind].why_not(node, *asked):
            return None
        return kind

    def _kind_by_gpus(self, node: PlannedNode) -> int | None:
        has_gpus = [bool(kind.resources.gpus[0]) for kind in self.bundles]
        return has_gpus.index(wanted) if (wanted := bool(node.resources.gpus[0])) in has_gpus else None

    def bundle_node(self, kind: int) -> PlannedNode:
        """A stand-in for a kind of bundle, by which its jobs are sent to a queue as a node's are."""
        resources, options = self.bundles[kind][:2]
        name = "gpu-bundle" if resources.gpus[0] else "bundle"
        return PlannedNode(name, "", Program([], {}, (), ()), (), (), None, resources, options=dict(options))

    def command_for(self, module: str) -> list[str]:
        """The command that starts one of our modules in a job, with all the packages that `submit` had."""
        # An interpreter that the profile names may find this package only through the variables that `setup` sets.
        if self.python_path is None:
            return module_command(self.python, module)
        return isolated_command(self.python, module, self.python_path)

    def routes(self, node: PlannedNode, resources: Resources) -> list[Route]:
        """The ways to submit a job of this node that asks for these resources, best first."""
        resources = replace(resources, time_s=resources.time_s or node.preset_time_s)
        return list(self.queue_rules.routes(resources, node.options, self.options))

    @cached_property
    def publishes(self) -> bool:
        return any(node.program.publish for node in self.nodes)

    @cached_property
    def may_leave_out(self) -> bool:
        """Whether the run can succeed with tasks that are skipped or have failed."""
        return any(node.may_leave_out or node.is_skipped or node.wanted is not None for node in self.nodes)

    def requests(self) -> list[PlannedNode]:
        """The nodes that may run, each once for each distinct set of resources that its items ask for."""
        return [variant for node in self.nodes if not node.is_skipped for variant in node.variants()]

    def ancestors(self, position: int) -> set[int]:
        """The nodes that this one needs, directly or not."""
        return ancestors(self.nodes, [*self.nodes[position].needs, *self.nodes[position].needs_each])

    @property
    def is_from_host(self) -> bool:
        """Whether a host application, such as Meshroom, made the plan. It then decides what is done, not the keys."""
        return "host_nodes" in self.metadata

    @cached_property
    def positions(self) -> dict[str, int]:
        return {node.name: position for position, node in enumerate(self.nodes)}

    @cached_property
    def dependents(self) -> list[list[int]]:
        dependents: list[list[int]] = [[] for _ in self.nodes]
        for position, node in enumerate(self.nodes):
            for prerequisite in (*node.needs, *node.needs_each):
                dependents[prerequisite].append(position)
        return dependents

    def to_json(self) -> dict[str, Any]:
        data = {name: getattr(self, name) for name in self.__dataclass_fields__ if name not in _NOT_IN_JSON}
        nodes = [node.to_json() for node in self.nodes]
        data["bundles"] = [kind.to_json() for kind in self.bundles]
        data["notify"] = [self.notify.events, self.notify.channels]
        return {**data, "nodes": nodes, "follow_up": vars(self.follow_up), "queue_rules": vars(self.queue_rules)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Plan:
        nodes = [PlannedNode.from_json(node) for node in data["nodes"]]
        follow_up, rules = Resources.from_json(data["follow_up"]), QueueRules.from_json(data.get("queue_rules", {}))
        bundles = list(map(BundleKind.from_json, data.get("bundles", ())))
        converted = {"nodes": nodes, "follow_up": follow_up, "queue_rules": rules, "bundles": bundles}
        return cls(**{**data, **converted, "notify": Notify(*data.get("notify", ()))})

    def summary(self) -> dict[str, Any]:
        """What `submit plan --json` prints."""
        summary = {"name": self.name, "engine": self.engine, "nodes": [self._summarise(node) for node in self.nodes]}
        bundles = [
            {"slots": most.slots[1], "gpus": most.gpus[1], "memory_mb": most.memory_mb, "time_s": most.time_s}
            | {"max_jobs": max_jobs}
            for most, _, max_jobs, _ in self.bundles
        ]
        return {**summary, "bundles": bundles} if bundles else summary

    def _why_not_bundled(self, node: PlannedNode) -> str | None:
        if (kind := self._kind_by_gpus(node)) is None or why_alone(node):
            return why_alone(node) or ("skipped" if node.is_skipped else "too many GPUs")
        return self.bundles[kind].why_not(node, node.resources.memory_mb, node.resources.time_s)

    def _bundling(self, node: PlannedNode) -> dict[str, Any]:
        obstacles = [self._why_not_bundled(variant) for variant in node.variants()]
        return {"bundled": None in obstacles, "own_job": next(filter(None, obstacles), None)}

    @staticmethod
    def _roles(node: PlannedNode) -> dict[str, Any]:
        keys = ("count", "service", "slots", "gpus", "memory_mb")
        return {
            name: dict(zip(keys, (ranks, service, *amounts), strict=True))
            for name, ranks, service, _, *amounts in node.program.roles
        }

    def _summarise(self, node: PlannedNode) -> dict[str, Any]:
        bundling = self._bundling(node) if self.bundles else {}
        if node.chunks and node.chunks.resources:
            node = max(node.variants(), key=lambda one: _size(one.resources))
        resources = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in vars(node.resources).items()
            if key != "outright"
        }
        if any(vars(self.queue_rules).values()):
            job = self.routes(node, node.job_resources)[0].resources
            resources.update(queue=job.queue, slots=list(job.slots), job_time_s=job.time_s)
        return {
            "name": node.name,
            "needs": [self.nodes[position].name for position in node.needs],
            "needs_each": [self.nodes[position].name for position in node.needs_each],
            **({"group": self.nodes[node.needs_each[0]].name} if node.is_group else {}),
            "tasks": node.chunks.total if node.chunks else None,
            **resources,
            **({"roles": self._roles(node)} if node.program.roles else {}),
            **({"mpi": Mpi(*node.program.mpi).ranks} if node.program.mpi else {}),
            **({"batch": node.program.batch[0]} if node.program.batch else {}),
            "pack": node.pack or "auto",
            **bundling,
            "retries": node.retries,
            "key": node.key,
        }


def _size(resources: Resources) -> tuple[int, ...]:
    return resources.memory_mb or 0, resources.slots[0], resources.gpus[0], resources.time_s or 0


def ancestors(nodes: Sequence[PlannedNode], prerequisites: Iterable[int]) -> set[int]:
    """These prerequisites, and all that they need. The nodes are in topological order."""
    found = set(prerequisites)
    for position in range(max(found, default=-1), -1, -1):
        if position in found:
            found.update(nodes[position].needs, nodes[position].needs_each)
    return found


_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(value: object) -> str:
    """A short, stable hash of plain data, such as a node's key."""
    return sha256(_encode(value).encode()).hexdigest()[:16]
