"""Decides which ready task starts next on this machine, and with which slots, memory and GPUs."""

from __future__ import annotations

import time
from bisect import insort
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile
from typing import NamedTuple

from ..engine.base import Machine
from ..planning.chunks import in_preview_order
from ..planning.resources import Resources, lowest
from ..runner.task import Grant
from ..store.journal import Attempt
from ..store.readiness import Readiness, Task, done_chunks, is_done, must_run
from ..store.retries import next_request
from ..store.run_state import RunState
from ..store.task_values import batches

MAX_LOOKAHEAD = 64
"""How many nodes at the head of the queue are tried, to find a task that fits."""
SHORT_TASK_S, MAX_NEXT_TASKS = 0.01, 39


class Assignment(NamedTuple):
    """A task that is handed to a worker, with its resources."""

    node: int
    chunk: int
    grant: Grant
    reserved_mb: int
    devices: list[str]
    next_tasks: Sequence[Task] = ()
    """The rest of its batch, or short tasks that the worker may run after this one with the same grant."""

    @property
    def tasks(self) -> list[Task]:
        return [(self.node, self.chunk), *self.next_tasks]


class Dispatcher:
    def __init__(self, state: RunState, machine: Machine) -> None:
        self._state, self._machine = state, machine
        self._free_slots, self._free_mb, self._free_gpus = machine.slots, machine.memory_mb, list(machine.gpus)
        self._max_memory_mb = lowest(machine.memory_mb, state.plan.ceiling_memory_mb)
        self._running: list[set[int]] = [set() for _ in state.nodes]
        self._handed_out: set[Task] = set()
        self._short_node: int | None = None
        """The node of the last task to end, if that task was short."""
        self.newly_done: list[int] = []
        """The nodes whose last chunk has ended since the caller last emptied this list."""
        self._done = {position for position, node in enumerate(state.nodes) if is_done(node)}
        self.rebuild()

    def rebuild(self) -> None:
        """Queue every ready task anew. Call this when anything but a task's end has changed the state."""
        began, state = time.monotonic(), self._state
        state.update_left_out()
        self.readiness = Readiness(state)
        self.is_outdated = False
        """Whether a task has ended that may let the run leave chunks out, or decide for a deferred node."""
        self._has_deferred = any(node.deferred is not None for node in state.nodes)
        self._has_priorities = len({node.priority for node in state.plan.nodes}) > 1
        self._todo: dict[int, deque[int]] = {}
        self._order: list[tuple[int, int]] = []
        """The nodes in `_todo`, by falling priority and then by position."""
        for position, node in enumerate(self._state.nodes):
            self._enqueue(position, self.readiness.ready(position, range(node.total)))
            if position not in self._done and is_done(node):
                self._done.add(position)
                self.newly_done.append(position)
        self.next_rebuild = began + 10 * (time.monotonic() - began)
        """When it can be rebuilt again, so that this takes no more than a tenth of the time."""

    def started(self) -> set[Task]:
        """The tasks that workers have been given, and have not ended."""
        return {
            (position, chunk) for position, chunks in enumerate(self._running) for chunk in chunks
        } | self._handed_out

    def _enqueue(self, position: int, ready: Iterable[int]) -> None:
        if chunks := self._to_start(position, ready):
            self._queue_of(position).extend(self._in_order(position, chunks))

    def _to_start(self, position: int, ready: Iterable[int]) -> list[int]:
        """Those of a node's ready chunks that are this dispatcher's to start."""
        node, running = self._state.nodes[position], self._running[position]
        return [c for c in ready if must_run(node, c) and c not in running and (position, c) not in self._handed_out]

    def _in_order(self, position: int, chunks: list[int]) -> list[int]:
        planned = self._state.plan.nodes[position]
        if not planned.in_preview_order:
            return chunks
        if not planned.program.batch:
            return in_preview_order(chunks)
        return [chunk for batch in in_preview_order(list(batches(self._state, position, chunks))) for chunk in batch]

    def _queue_of(self, position: int) -> deque[int]:
        if position not in self._todo:
            self._todo[position] = deque()
            insort(self._order, (-self._state.plan.nodes[position].priority, position))
        return self._todo[position]

    def record_progress(self, assignment: Assignment, ended: list[Attempt]) -> Assignment:
        """Record the attempts that a worker has ended. Its next task keeps the grant, and the rest are queued again."""
        if not assignment.next_tasks:
            return assignment
        tasks = assignment.tasks
        node, chunk = tasks[len(ended)]
        self._handed_out.difference_update(tasks)
        self._running[assignment.node].remove(assignment.chunk)
        self._running[node].add(chunk)
        for position, left in reversed(tasks[len(ended) + 1 :]):
            self._queue_of(position).appendleft(left)
        for task, attempt in zip(tasks, ended, strict=False):
            self._record(*task, attempt)
        return assignment._replace(node=node, chunk=chunk, next_tasks=())

    def finish(self, assignment: Assignment, attempt: Attempt) -> None:
        """Record the last attempt of an assignment, and free its resources."""
        self._release(assignment)
        is_short = attempt.succeeded and (attempt.ended or 0) - (attempt.started or 0) < SHORT_TASK_S
        self._short_node = assignment.node if is_short else None
        self._record(assignment.node, assignment.chunk, attempt)

    def _release(self, assignment: Assignment) -> None:
        self._free_slots += assignment.grant.slots
        self._free_mb += assignment.reserved_mb
        self._free_gpus += assignment.devices
        self._running[assignment.node].remove(assignment.chunk)

    def _record(self, position: int, chunk: int, attempt: Attempt) -> None:
        node = self._state.nodes[position]
        node.record(chunk, attempt)
        if self._has_deferred or (node.running_or_failed and node.planned.may_leave_out):
            self.is_outdated = True
        if must_run(node, chunk):
            self._enqueue(position, [chunk])
        elif chunk in done_chunks(node):
            if position not in self._done and is_done(node):
                self._done.add(position)
                self.newly_done.append(position)
            for dependent, chunks in self.readiness.mark_done(position, chunk):
                self._enqueue(dependent, chunks)

    def assignments(self) -> Iterator[Assignment]:
        """Assign every task that can start now."""
        index, waiting_priority = 0, None
        while self._free_slots and index < min(len(self._order), MAX_LOOKAHEAD):
            priority, position = self._order[index]
            # Work of lower priority must not take the slots that a task of higher priority is waiting for.
            if waiting_priority is not None and priority != waiting_priority:
                return
            if assignment := self._assign(position):
                planned = self._state.plan.nodes[position]
                assignment = self._with_batch(assignment) if planned.program.batch else assignment
                self._drop_if_empty(index)
                yield assignment if index or planned.program.batch else self._with_next_tasks(assignment)
                continue
            if self._min_slots(position) > self._free_slots and self._startable_count(position):
                waiting_priority = priority
            index += 1

    def _drop_if_empty(self, index: int) -> None:
        if not self._todo[position := self._order[index][1]]:
            del self._todo[position], self._order[index]

    def _next_resources(self, position: int) -> Resources:
        """What the first chunk in a node's queue asks for."""
        return self._state.nodes[position].planned_for(self._todo[position][0]).resources

    def _min_slots(self, position: int) -> int:
        return min(self._next_resources(position).slots[0], self._machine.slots)

    def _startable_count(self, position: int) -> int:
        """How many of the node's ready chunks `max_parallel` allows to start."""
        limit, ready = self._state.plan.nodes[position].max_parallel, len(self._todo[position])
        return ready if limit is None else min(ready, limit - len(self._running[position]))

    def _assign(self, position: int) -> Assignment | None:
        node, machine = self._state.nodes[position], self._machine
        resources, chunk = self._next_resources(position), self._todo[position][0]
        request = next_request(node, chunk, self._max_memory_mb, self._state.plan.ceiling_time_s)
        reserved_mb = min(request.memory_mb or 0, machine.memory_mb)
        min_slots, min_gpus = self._min_slots(position), min(resources.gpus[0], len(machine.gpus))
        fits = min_slots <= self._free_slots and reserved_mb <= self._free_mb and min_gpus <= len(self._free_gpus)
        if not fits or not (sharers := self._startable_count(position)):
            return None
        slots = min(resources.slots[1], min_slots + self._spare_slots_each())
        gpus = min(resources.gpus[1], max(min_gpus, len(self._free_gpus) // sharers))
        devices, self._free_gpus = self._free_gpus[:gpus], self._free_gpus[gpus:]
        self._free_slots -= slots
        self._free_mb -= reserved_mb
        self._running[position].add(self._todo[position].popleft())
        grant = Grant(
            request.attempt,
            slots,
            gpus,
            reserved_mb or machine.memory_mb * slots // machine.slots,
            request.time_s,
            "memory" in resources.outright,
            ",".join(devices) if machine.gpus else None,
        )
        return Assignment(position, chunk, grant, reserved_mb, devices)

    def _with_batch(self, first: Assignment) -> Assignment:
        """Attach the neighbours that wait behind this chunk and ask for the same."""
        node, todo = self._state.nodes[first.node], self._todo[first.node]

        def request(chunk: int) -> object:
            return node.planned_for(chunk).resources, next_request(node, chunk, None, None)

        own = request(first.chunk)
        alike = takewhile(lambda chunk: request(chunk) == own, chain([first.chunk], todo))
        rest = [(first.node, todo.popleft()) for _ in next(batches(self._state, first.node, alike))[1:]]
        self._handed_out.update(rest)
        return first._replace(next_tasks=rest)

    def _with_next_tasks(self, first: Assignment) -> Assignment:
        """Attach the next short tasks to this assignment, to save round trips."""
        min_slots = min(self._state.plan.nodes[first.node].resources.slots[0], self._machine.slots)
        is_plain = first.grant.attempt == 1 and first.grant.slots == min_slots
        if not (
            is_plain and self._order and self._short_node is not None and self._are_alike(self._short_node, first.node)
        ):
            return first
        next_tasks: list[Task] = []
        ready = len(self._order) - 1 + len(self._todo[self._order[0][1]])
        # Fewer are attached as the queue empties, so that all slots finish together.
        for _ in range(min(MAX_NEXT_TASKS, ready // (4 * self._machine.slots))):
            todo = self._todo[position := self._order[0][1]]
            if todo[0] in self._state.nodes[position].running_or_failed or not self._are_alike(first.node, position):
                break
            next_tasks.append((position, todo.popleft()))
            self._drop_if_empty(0)
        self._handed_out.update(next_tasks)
        return first._replace(next_tasks=next_tasks)

    def _are_alike(self, one: int, other: int) -> bool:
        """Whether tasks of two nodes can share an assignment: they ask for the same, and release nothing urgent."""
        first, second = self._state.nodes[one], self._state.nodes[other]
        if any(node.planned.program.batch or node.has_mixed_resources for node in (first, second)):
            return False
        if one == other:
            return one not in self.readiness.chunk_dependents
        are_siblings = first.total == second.total == 1 and first.planned.needs == second.planned.needs
        return are_siblings and first.planned.resources == second.planned.resources and not self._has_priorities

    def _spare_slots_each(self) -> int:
        """Share out the slots that are left once every ready task has its minimum."""
        spare, tasks = self._free_slots, 0
        for _, position in self._order[:MAX_LOOKAHEAD]:
            count = self._startable_count(position)
            if self._machine.gpus and (gpus := self._next_resources(position).gpus[0]):
                count = min(count, len(self._free_gpus) // min(gpus, len(self._machine.gpus)))
            spare, tasks = spare - count * self._min_slots(position), tasks + count
            if spare <= 0:
                return 0
        return -(-spare // max(tasks, 1))
