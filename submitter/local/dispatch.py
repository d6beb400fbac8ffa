"""Decides which task starts next on this machine, and with what. No processes, no files."""

from __future__ import annotations

from bisect import insort
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..engine.base import Machine
from ..runner.task import Grant
from ..store.journal import Attempt
from ..store.node_state import lowest
from ..store.run_state import RunState

MAX_PASSED_OVER = 64
SHORT_S, MAX_FOLLOWERS = 0.01, 15
Task = tuple[int, int]
"""Node and chunk."""


class Assignment(NamedTuple):
    node: int
    chunk: int
    grant: Grant
    reserved_mb: int
    devices: list[str]
    followers: Sequence[Task] = ()
    """What its worker may run next, with the same grant."""

    @property
    def tasks(self) -> list[Task]:
        return [(self.node, self.chunk), *self.followers]


class Dispatcher:
    def __init__(self, state: RunState, machine: Machine) -> None:
        self._state, self._machine = state, machine
        self._free_slots, self._free_mb, self._free_gpus = machine.slots, machine.memory_mb, list(machine.gpus)
        self._most_memory_mb = lowest(machine.memory_mb, state.plan.ceiling_memory_mb)
        self._running: list[set[int]] = [set() for _ in state.nodes]
        self._following: set[Task] = set()
        self._short: int | None = None
        """The latest task's node, if that was so short that a round trip to the driver would add much to it."""
        self._has_priorities = len({node.priority for node in state.plan.nodes}) > 1
        self.rebuild()

    def rebuild(self) -> None:
        """Start again from the state, after anything but a task's end has changed it."""
        nodes = self._state.nodes
        self._todo: dict[int, deque[int]] = {}
        self._order: list[tuple[int, int]] = []
        self.fan_outs_due: list[int] = []
        self._unmet = [0] * len(nodes)
        self._waiting: dict[int, list[int]] = {}
        """By node: those that wait for all of it."""
        self._paired: dict[int, list[int]] = {}
        for position, node in enumerate(nodes):
            for other in self._state.whole_needs(position):
                self._unmet[position] += 1
                self._waiting.setdefault(other, []).append(position)
            for other in node.planned.needs_each if node.total and node.error is None else ():
                self._paired.setdefault(other, []).append(position)
        self._open_all([position for position, unmet in enumerate(self._unmet) if not unmet])

    def _open_all(self, positions: list[int]) -> None:
        """Queue the chunks of nodes whose `needs` have just been met."""
        nodes = self._state.nodes
        for position in positions:
            node = nodes[position]
            if node.error is not None:
                continue
            if node.chunks is None:
                self.fan_outs_due += [position] if node.planned.source else []
            elif len(node.results) == node.total:
                positions += self._released_by(position)
            else:
                self._enqueue(position, [chunk for chunk in range(node.total) if self._can_start(position, chunk)])

    def _released_by(self, position: int) -> list[int]:
        released = []
        for dependent in self._waiting.get(position, ()):
            self._unmet[dependent] -= 1
            if not self._unmet[dependent]:
                released.append(dependent)
        return released

    def _can_start(self, position: int, chunk: int) -> bool:
        nodes = self._state.nodes
        node = nodes[position]
        if chunk in node.results or chunk in self._running[position] or node.has_given_up(chunk):
            return False
        if (position, chunk) in self._following:
            return False
        return all(chunk in nodes[other].results for other in node.planned.needs_each)

    def _enqueue(self, position: int, chunks: list[int]) -> None:
        if chunks:
            self._queue_of(position).extend(chunks)

    def _queue_of(self, position: int) -> deque[int]:
        if position not in self._todo:
            self._todo[position] = deque()
            insort(self._order, (-self._state.plan.nodes[position].priority, position))
        return self._todo[position]

    def pass_on(self, assignment: Assignment, ended: list[Attempt]) -> Assignment:
        """These ended in turn, and the next chunk has the grant. The rest of the followers are queued again."""
        if not assignment.followers:
            return assignment
        tasks = assignment.tasks
        node, chunk = tasks[len(ended)]
        self._following.difference_update(tasks)
        self._running[assignment.node].remove(assignment.chunk)
        self._running[node].add(chunk)
        for position, left in reversed(tasks[len(ended) + 1 :]):
            self._queue_of(position).appendleft(left)
        for task, attempt in zip(tasks, ended, strict=False):
            self._record(*task, attempt)
        return assignment._replace(node=node, chunk=chunk, followers=())

    def finish(self, assignment: Assignment, attempt: Attempt) -> None:
        """For an assignment that has no followers left."""
        self._free_slots += assignment.grant.slots
        self._free_mb += assignment.reserved_mb
        self._free_gpus += assignment.devices
        self._running[assignment.node].remove(assignment.chunk)
        is_short = attempt.succeeded and (attempt.ended or 0) - (attempt.started or 0) < SHORT_S
        self._short = assignment.node if is_short else None
        self._record(assignment.node, assignment.chunk, attempt)

    def _record(self, position: int, chunk: int, attempt: Attempt) -> None:
        node = self._state.nodes[position]
        node.record(chunk, attempt)
        if chunk not in node.results:
            self._enqueue(position, [chunk] if self._can_start(position, chunk) else [])
            return
        for dependent in self._paired.get(position, ()):
            if not self._unmet[dependent] and self._can_start(dependent, chunk):
                self._enqueue(dependent, [chunk])
        if len(node.results) == node.total:
            self._open_all(self._released_by(position))

    def assignments(self) -> Iterator[Assignment]:
        """All that can start now."""
        index, waiting_priority = 0, None
        while self._free_slots and index < min(len(self._order), MAX_PASSED_OVER):
            priority, position = self._order[index]
            # Work of lower priority must not take the slots that a higher one is gathering.
            if waiting_priority is not None and priority != waiting_priority:
                return
            if assignment := self._assign(position):
                self._drop_if_empty(index)
                yield assignment if index else self._with_followers(assignment)
                continue
            if self._least_slots(position) > self._free_slots and self._headroom(position):
                waiting_priority = priority
            index += 1

    def _drop_if_empty(self, index: int) -> None:
        if not self._todo[position := self._order[index][1]]:
            del self._todo[position], self._order[index]

    def _least_slots(self, position: int) -> int:
        return min(self._state.plan.nodes[position].resources.slots[0], self._machine.slots)

    def _headroom(self, position: int) -> int:
        """How many of the node's ready chunks may start, given room."""
        limit, ready = self._state.plan.nodes[position].max_parallel, len(self._todo[position])
        return ready if limit is None else min(ready, limit - len(self._running[position]))

    def _assign(self, position: int) -> Assignment | None:
        node, machine = self._state.nodes[position], self._machine
        resources, chunk = node.planned.resources, self._todo[position][0]
        request = node.next_request(chunk, self._most_memory_mb, self._state.plan.ceiling_time_s)
        reserved_mb = min(request.memory_mb or 0, machine.memory_mb)
        least_slots, least_gpus = self._least_slots(position), min(resources.gpus[0], len(machine.gpus))
        fits = least_slots <= self._free_slots and reserved_mb <= self._free_mb and least_gpus <= len(self._free_gpus)
        if not fits or not (sharers := self._headroom(position)):
            return None
        slots = min(resources.slots[1], least_slots + self._spare_slots_each())
        gpus = min(resources.gpus[1], max(least_gpus, len(self._free_gpus) // sharers))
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

    def _with_followers(self, lead: Assignment) -> Assignment:
        """Only what would have come next anyway, and ever fewer, so that all slots finish together."""
        is_plain = lead.grant.attempt == 1 and lead.grant.slots == self._least_slots(lead.node)
        if not (is_plain and self._order and self._short is not None and self._are_alike(self._short, lead.node)):
            return lead
        followers: list[Task] = []
        ready = len(self._order) - 1 + len(self._todo[self._order[0][1]])
        for _ in range(min(MAX_FOLLOWERS, ready // (4 * self._machine.slots))):
            todo = self._todo[position := self._order[0][1]]
            if todo[0] in self._state.nodes[position].tries or not self._are_alike(lead.node, position):
                break
            followers.append((position, todo.popleft()))
            self._drop_if_empty(0)
        self._following.update(followers)
        return lead._replace(followers=followers)

    def _are_alike(self, one: int, other: int) -> bool:
        """Chunks of a node, or sibling nodes of one task each, whose end starts nothing that is more urgent."""
        if one == other:
            return one not in self._paired
        first, second = self._state.nodes[one], self._state.nodes[other]
        are_siblings = first.total == second.total == 1 and first.planned.needs == second.planned.needs
        return are_siblings and first.planned.resources == second.planned.resources and not self._has_priorities

    def _spare_slots_each(self) -> int:
        """Slots that other ready tasks could use now are not free."""
        spare, tasks = self._free_slots, 0
        for _, position in self._order[:MAX_PASSED_OVER]:
            count = self._headroom(position)
            if self._machine.gpus and (gpus := self._state.plan.nodes[position].resources.gpus[0]):
                count = min(count, len(self._free_gpus) // min(gpus, len(self._machine.gpus)))
            spare, tasks = spare - count * self._least_slots(position), tasks + count
            if spare <= 0:
                return 0
        return -(-spare // max(tasks, 1))
