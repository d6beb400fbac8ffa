"""What each chunk waits for, whether it may start, and which state its task is in.

`dependencies` lists what a chunk waits for, and `Readiness` checks it. The local engine, `advance`, status and
`explain` all ask here, and a cluster's runner gets the answer in its job manifest. To schedule a new kind of
dependency, derive from `ChunkDependency` and return it from `dependencies`. To add a state, extend `TaskState` and
`task_states`, and `done_chunks` if dependents may start after it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from ..planning.chunks import link_to
from .driver import Activity
from .journal import Reason
from .ledger import FinalState
from .left_out import allowed_failures
from .node_state import NodeState
from .retries import has_failed_for_good
from .run_state import RunState

TaskState = Literal["running", "queued", "paused", "waiting", "failed", "cancelled", "blocked", "succeeded", "skipped"]
"""The order matters: a node's state is the first of these that any of its tasks is in."""
UNFINISHED_STATES: tuple[TaskState, ...] = ("running", "queued", "paused", "waiting")
Task = tuple[int, int]
"""A node's position in the plan, and one of its chunks."""


class ChunkDependency(ABC):
    """Links each chunk of a node to some chunks of the prerequisite `node`. Large sets are returned as ranges."""

    def __init__(self, node: int) -> None:
        self.node = node

    @abstractmethod
    def prerequisites(self, chunk: int) -> Sequence[int]:
        """The prerequisite's chunks that this chunk waits for."""

    @abstractmethod
    def dependents(self, prerequisite: int) -> Sequence[int]:
        """The chunks that wait for this chunk of the prerequisite."""


class SameChunk(ChunkDependency):
    """`needs_each`: chunk 3 waits for chunk 3."""

    def prerequisites(self, chunk: int) -> Sequence[int]:
        return (chunk,)

    def dependents(self, prerequisite: int) -> Sequence[int]:
        return (prerequisite,)


class LinkedByItem(ChunkDependency):
    """`each` with a matrix or frames, and `group`: each chunk waits for its entry in `Chunks.links`."""

    def __init__(self, node: int, link: Sequence[Any]) -> None:
        super().__init__(node)
        self._link = link

    def prerequisites(self, chunk: int) -> Sequence[int]:
        entry = self._link[chunk]
        return (entry,) if isinstance(entry, int) else entry

    @cached_property
    def _dependents(self) -> Mapping[int, list[int]]:
        dependents: dict[int, list[int]] = {}
        for chunk in range(len(self._link)):
            for prerequisite in self.prerequisites(chunk):
                dependents.setdefault(prerequisite, []).append(chunk)
        return dependents

    def dependents(self, prerequisite: int) -> Sequence[int]:
        return self._dependents.get(prerequisite, ())


class Dependencies(NamedTuple):
    on_nodes: Sequence[int]
    """The nodes that every chunk waits for as a whole."""
    on_chunks: Sequence[ChunkDependency]


def dependencies(node: NodeState) -> Dependencies:
    """Say which chunks of which nodes this node's chunks wait for."""
    planned = node.planned
    pairs = zip(planned.needs_each, (link_to(node.chunks, name) for name in node.linked_names), strict=True)
    on_chunks = [SameChunk(other) if link is None else LinkedByItem(other, link) for other, link in pairs]
    # A node with no chunks to link still makes its own dependents wait for all of its prerequisites.
    return Dependencies(planned.needs if node.total else [*planned.needs, *planned.needs_each], on_chunks)


class _SucceededOrLeftOut(Collection[int]):
    def __init__(self, node: NodeState) -> None:
        self._node = node

    def __contains__(self, chunk: object) -> bool:
        return chunk in self._node.results or chunk in self._node.left_out

    def __iter__(self) -> Iterator[int]:
        return iter([*self._node.results, *self._node.left_out])

    def __len__(self) -> int:
        return len(self._node.results) + len(self._node.left_out)


def done_chunks(node: NodeState) -> Collection[int]:
    """The chunks whose dependents may start."""
    return _SucceededOrLeftOut(node) if node.left_out else node.results


def is_done(node: NodeState) -> bool:
    """Whether the node's chunks are known, and all done."""
    return node.chunks is not None and node.error is None and len(done_chunks(node)) == node.chunks.total


def must_run(node: NodeState, chunk: int) -> bool:
    """Whether the chunk still needs an attempt, now or once it is ready."""
    if chunk in node.results or chunk in node.left_out or chunk in node.skipped_by:
        return False
    return chunk not in node.running_or_failed or not (has_failed_for_good(node, chunk) or node.was_told_to_skip(chunk))


def undecided_prerequisites(nodes: Sequence[NodeState], position: int) -> list[int]:
    """The prerequisites that keep us from deciding what a node reuses.

    One is itself deferred, or has chunks that this node went on without last time and that may be left out again.
    """
    planned = nodes[position].planned
    deferred = [other for other in (*planned.needs, *planned.needs_each) if nodes[other].deferred is not None]
    return deferred + [o for o in planned.gathered if not all(c in done_chunks(nodes[o]) for c in nodes[o].asked_again)]


def can_make_chunks(nodes: Sequence[NodeState], position: int, complete: Sequence[bool]) -> bool:
    """Whether a node's table is written, and the chunks that its own are made from are known."""
    planned = nodes[position].planned
    if not planned.rule:
        return True
    has_table = not planned.source or all(complete[other] for other in planned.needs)
    return has_table and all(nodes[other].chunks and nodes[other].error is None for other in planned.needs_each)


class Failures(NamedTuple):
    """What keeps a node from ever completing."""

    failed: Collection[int] = ()
    """Chunks that have no retry left."""
    blocked: Collection[int] = ()
    """Chunks that wait for one that has failed or is blocked."""
    cannot_complete: bool = False


class Readiness:
    """Says which chunks are ready, waiting or blocked. Make a new one when the state changes, or call `mark_done`."""

    def __init__(self, state: RunState) -> None:
        self.state, self._nodes = state, state.nodes
        self.dependencies = [dependencies(node) for node in state.nodes]
        self.fan_outs_due: list[int] = []
        """The nodes whose chunks `fan_outs` can make now."""
        # A run that has succeeded is complete, even if its journals have not been read.
        self.complete = [state.closed == "succeeded"] * len(state.nodes)
        """By node: it is done, and so is every node that it needs as a whole."""
        self._unmet_counts = [len(needs.on_nodes) for needs in self.dependencies]
        self._node_dependents: dict[int, list[int]] = {}
        self.chunk_dependents: dict[int, list[tuple[int, ChunkDependency]]] = {}
        """By node: the nodes with chunks that depend on single chunks of it, and how."""
        for position, (node, needs) in enumerate(zip(state.nodes, self.dependencies, strict=True)):
            for other in needs.on_nodes:
                self._node_dependents.setdefault(other, []).append(position)
            for dependency in needs.on_chunks if node.total and node.error is None else ():
                self.chunk_dependents.setdefault(dependency.node, []).append((position, dependency))
        self._propagate([position for position, count in enumerate(self._unmet_counts) if not count])
        self.fan_outs_due += [p for p, node in enumerate(state.nodes) if node.deferred is not None and self._is_due(p)]

    def _is_due(self, position: int) -> bool:
        """Whether a deferred node can be decided. It does not wait for a prerequisite that has failed."""
        nodes = self._nodes
        if nodes[position].error is not None or not can_make_chunks(nodes, position, self.complete):
            return False
        undecided = undecided_prerequisites(nodes, position)
        return all(nodes[other].deferred is None and self.failures[other].cannot_complete for other in undecided)

    @cached_property
    def needed_by_chunk(self) -> set[int]:
        """The nodes that another depends on chunk by chunk, or will once its chunks are known."""
        return {dependency.node for needs in self.dependencies for dependency in needs.on_chunks}

    def ready(self, position: int, chunks: Iterable[int]) -> Iterable[int]:
        """Return those of the node's chunks that wait for nothing. This is the rule for "ready"."""
        if self._unmet_counts[position] or self._nodes[position].error is not None:
            return ()
        for dependency in self.dependencies[position].on_chunks:
            is_met = done_chunks(self._nodes[dependency.node]).__contains__
            # From the end, because the last member of a large group is the likeliest to be missing.
            chunks = [chunk for chunk in chunks if all(map(is_met, reversed(dependency.prerequisites(chunk))))]
        return chunks

    def unmet_nodes(self, position: int) -> list[int]:
        """The whole nodes that all chunks of this node still wait for."""
        return [other for other in self.dependencies[position].on_nodes if not self.complete[other]]

    def unmet_chunks(self, position: int, chunk: int) -> list[Task]:
        """The single chunks that this chunk still waits for."""
        return [
            (dependency.node, other)
            for dependency in self.dependencies[position].on_chunks
            for other in dependency.prerequisites(chunk)
            if other not in done_chunks(self._nodes[dependency.node])
        ]

    def mark_done(self, position: int, chunk: int) -> list[tuple[int, Iterable[int]]]:
        """Take in that a chunk has just become done, and return the chunks that this makes ready, by node."""
        released = [
            (dependent, self.ready(dependent, dependency.dependents(chunk)))
            for dependent, dependency in self.chunk_dependents.get(position, ())
        ]
        if is_done(self._nodes[position]) and not self.complete[position]:
            for dependent in self._propagate([position])[1:]:
                released.append((dependent, self.ready(dependent, range(self._nodes[dependent].total))))
        return released

    def _propagate(self, positions: list[int]) -> list[int]:
        """Extend a list of nodes that wait for no whole node, with those that their completion releases."""
        for position in positions:
            node = self._nodes[position]
            if node.chunks is None and node.planned.source and node.error is None and node.deferred is None:
                self.fan_outs_due.append(position)
            if is_done(node):
                self.complete[position] = True
                for dependent in self._node_dependents.get(position, ()):
                    self._unmet_counts[dependent] -= 1
                    if not self._unmet_counts[dependent]:
                        positions.append(dependent)
        return positions

    @cached_property
    def failures(self) -> list[Failures]:
        """By node: what has failed for good, and what that blocks."""
        found: list[Failures] = []
        for node, needs, complete in zip(self._nodes, self.dependencies, self.complete, strict=True):
            found.append(Failures() if complete else self._failures_of(node, needs, found))
        return found

    def _failures_of(self, node: NodeState, needs: Dependencies, earlier: list[Failures]) -> Failures:
        failed = {c for c in node.running_or_failed if c not in done_chunks(node) and has_failed_for_good(node, c)}
        failed -= node.unconfirmed_skips
        # A prerequisite whose chunks will never be known blocks all of this node's chunks.
        unknown = [dependency.node for dependency in needs.on_chunks if self._nodes[dependency.node].chunks is None]
        if node.error is not None or any(earlier[other].cannot_complete for other in (*needs.on_nodes, *unknown)):
            return Failures(failed, range(node.total), True)
        blocked: set[int] = set()
        for dependency in needs.on_chunks:
            for chunk in (*earlier[dependency.node].failed, *earlier[dependency.node].blocked):
                blocked.update(dependency.dependents(chunk))
        blocked.difference_update(done_chunks(node))
        # Failures that the node allows so far block nothing, but their dependents wait until that is certain.
        if failed and not blocked:
            failed.difference_update(allowed_failures(node))
        return Failures(failed, blocked, bool(failed or blocked))

    def final_state(self) -> FinalState | None:
        """The state that the run ends in, or None while there is work left."""
        if all(self.complete):
            return "succeeded"
        if self.state.cancelled:
            return "cancelled"
        if any(self._nodes[position].deferred is not None for position in self.fan_outs_due):
            return None
        reasons: set[Reason | None] = set()
        for node, (failed, blocked, cannot_complete) in zip(self._nodes, self.failures, strict=True):
            may_get_chunks = node.chunks is None and not cannot_complete
            if may_get_chunks or len(done_chunks(node)) + len(failed) + len(blocked) < node.total:
                return None
            reasons.update(attempt.reason for chunk in failed if (attempt := node.latest(chunk)))
        return "cancelled" if reasons == {"cancelled"} else "failed"


def task_states(readiness: Readiness, position: int, activity: Activity) -> list[TaskState]:
    """The state of each of a node's tasks. Each step overrides those before it."""
    run, node = readiness.state, readiness.state.nodes[position]
    if readiness.complete[position] and not node.left_out:
        return ["succeeded"] * node.total
    idle: TaskState = "cancelled" if run.cancelled else "paused" if run.paused else "waiting"
    states = [idle] * node.total
    placements = (activity.placements or {}).get(position, {})
    if idle == "waiting" and activity.driven:
        for chunk in readiness.ready(position, range(node.total) if activity.placements is None else placements):
            states[chunk] = "queued"
    for chunk, placement in placements.items():
        if placement.phase == "held" and not run.cancelled:
            states[chunk] = "paused"
    for chunk in readiness.failures[position].blocked:
        states[chunk] = "blocked"
    for chunk, attempts in node.running_or_failed.items():
        reason = attempts[max(attempts)].reason
        requeued = chunk in placements and placements[chunk].phase != "running"
        if has_failed_for_good(node, chunk):
            states[chunk] = "cancelled" if reason == "cancelled" else "failed"
        elif reason is None and activity.driven and not requeued:
            states[chunk] = "running"
    for chunk in node.unconfirmed_skips:
        states[chunk] = "running" if states[chunk] == "running" else "skipped"
    for chunk in node.results:
        states[chunk] = "succeeded"
    for chunk, state in node.left_out.items():
        states[chunk] = state
    return states


def overall_node_state(readiness: Readiness, position: int, states: Iterable[TaskState]) -> TaskState:
    """Sum up the states of a node's tasks in one."""
    if readiness.state.nodes[position].error:
        return "failed"
    node, present = readiness.state.nodes[position], set(states)
    if is_done(node) and node.results:
        return "succeeded"
    if present:
        return min(present, key=get_args(TaskState).index)
    if readiness.complete[position] or node.is_left_out:
        return "skipped" if node.is_left_out else "succeeded"
    if readiness.failures[position].cannot_complete:
        return "blocked"
    return "cancelled" if readiness.state.cancelled else "waiting"
