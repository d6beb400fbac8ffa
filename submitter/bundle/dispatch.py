"""Decides which task a bundle starts next: as on one machine, but only one that it can claim and has time for."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import median

from ..engine.base import Machine
from ..local.dispatch import MAX_LOOKAHEAD, Assignment, Dispatcher
from ..planning.bundles import chunks_per_process
from ..ranges import format_ranges
from ..store.journal import Attempt
from ..store.ledger import Job, TasksUnbundled
from ..store.readiness import Readiness, Task, must_run
from ..store.retries import HOST_REASONS, MIN_FAILED_TASKS, NextAttempt, next_request
from ..store.run_state import Conflict, RunState
from .claims import Claim, ClaimLog
from .demand import Demand, by_kind, is_between_attempts, is_of_unknown_length, measured_times_s

CLAIM_AHEAD_S = 1.0
"""One claim also takes as many further tasks as the bundle has started in this time."""
KEEP_UNUSED_S = 3.0
"""A claim that has not been used after this time is given back."""
LONG_TASK_S = 300.0
MIN_USE = 0.25
"""A bundle that would use less of its slots than this, for a long time, leaves the work to smaller jobs."""


class BundleDispatcher(Dispatcher):
    """`ends_at` is when the bundle must stop, on the monotonic clock."""

    def __init__(self, state: RunState, job: Job, machine: Machine, ends_at: float, *, names_gpus: bool) -> None:
        self._job, self._kind, self._ends_at, self._names_gpus = (
            job,
            state.plan.bundles[job.bundle],
            ends_at,
            names_gpus,
        )
        self.long_s = min(LONG_TASK_S, self._kind.time_s / 4)
        self.takes_tasks = True
        self.leaves_tasks = False
        """Whether it has seen a ready task that only another bundle has the time or the room for."""
        self.seems_broken = False
        """Whether tasks fail here, even when they are retried, and none has succeeded."""
        self._claims = ClaimLog(state.folder)
        self._own: dict[Claim, float] = {}
        """The claims that may be unused, with when they were made."""
        self._limited: dict[int, set[Claim]] = {}
        """By node with `max_parallel`: other bundles' claims that may be open."""
        self._starts: deque[float] = deque()
        self._has_started = self._has_succeeded = False
        self._failed: set[Task] = set()
        self._longest_s: dict[int, float] = {}
        self._short_enough: set[int] = set()
        """The nodes that have been found to suit a bundle since the last rebuild."""
        self._work_s, self._work_known_until = 0.0, -math.inf
        self._postponed_until: dict[int, float] = {}
        self.last_start = time.monotonic()
        self._track_limited(state, self._claims.read() or ())
        super().__init__(state, machine)
        # A retry that needs more than this bundle has must go elsewhere, and not be cut down to fit.
        self._max_memory_mb = state.plan.ceiling_memory_mb
        # Nobody may have seen to the files of a node that another job finished just now.
        has_run = (p for p in sorted(self._done) if len(state.nodes[p].results) > len(state.nodes[p].reused))
        self.newly_done = [position for position in has_run if not state.records.current_shared(position)]

    @property
    def is_mostly_idle(self) -> bool:
        # By what the job asked for: a site that gives it a whole host would give a smaller job one too.
        return self._machine.slots - self._free_slots < MIN_USE * self._job.slots and not self._machine.gpus

    @property
    def queued_count(self) -> int:
        return sum(map(len, self._todo.values()))

    @property
    def has_postponed_tasks(self) -> bool:
        return any(until + 1 > time.monotonic() for until in self._postponed_until.values())

    @property
    def has_startable_tasks(self) -> bool:
        """Whether ready tasks wait only for room."""
        return any(self._startable_count(position) for _, position in self._order[:MAX_LOOKAHEAD])

    def demand(self) -> Demand:
        return Demand(Readiness(self._state), self.started())

    @property
    def is_closed(self) -> bool:
        return self._job.number in self._claims.closed

    def rebuild(self) -> None:
        self._longest_s.clear()
        self._short_enough.clear()
        super().rebuild()

    def read_claims(self) -> bool:
        """Take in what other bundles have claimed or given back, and return whether there was anything."""
        before = len(self._claims.holders)
        if (claimed := self._claims.read()) is None:
            return False
        self._track_limited(self._state, claimed)
        self.is_outdated |= len(self._claims.holders) < before + len(claimed)
        return True

    def _track_limited(self, state: RunState, claimed: Iterable[Claim]) -> None:
        for claim in claimed:
            if state.plan.nodes[claim.node].max_parallel:
                self._limited.setdefault(claim.node, set()).add(claim)

    def _request(self, position: int, chunk: int) -> NextAttempt:
        plan = self._state.plan
        return next_request(self._state.nodes[position], chunk, plan.ceiling_memory_mb, plan.ceiling_time_s)

    def _claim_for(self, position: int, chunk: int) -> Claim:
        return Claim(position, chunk, max(self._state.nodes[position].running_or_failed.get(chunk, ()), default=0) + 1)

    def _is_free(self, position: int, chunk: int) -> bool:
        """Whether the task needs an attempt that no other bundle has claimed."""
        node, own = self._state.nodes[position], self._job.number
        is_due = must_run(node, chunk) and is_between_attempts(node, chunk) and chunk not in node.unbundled
        return is_due and self._claims.holders.get(self._claim_for(position, chunk), own) == own

    def _to_start(self, position: int, ready: Iterable[int]) -> list[int]:
        node = self._state.nodes[position]
        chunks = by_kind(self._state, position, super()._to_start(position, ready)).get(self._job.bundle, ())
        free = [chunk for chunk in chunks if self._is_free(position, chunk)]
        if not (node.running_or_failed.keys() & free or node.has_mixed_resources):
            fitting = free if free and self._fits(position, free[0]) else []
        else:
            fitting = [chunk for chunk in free if self._fits(position, chunk)]
        self.leaves_tasks |= len(fitting) < len(free)
        return fitting

    def _fits(self, position: int, chunk: int) -> bool:
        """Go by what the job asked for. If a site gives it less, it would give the task's own job less too."""
        job, asked = self._job, self._state.nodes[position].planned_for(chunk).resources
        memory_mb = self._request(position, chunk).memory_mb
        has_memory = not memory_mb or memory_mb <= (job.memory_mb or 0) - self._kind.own_memory_mb
        return has_memory and asked.slots[0] <= job.slots and asked.gpus[0] <= job.gpus

    def _startable_count(self, position: int) -> int:
        count, limit = super()._startable_count(position), self._state.plan.nodes[position].max_parallel
        if limit and (claims := self._limited.get(position)):
            others = (claim for claim in claims if self._claims.holders.get(claim) not in (None, self._job.number))
            self._limited[position] = {claim for claim in others if claim.is_open(self._state)}
            count = min(count, limit - len(self._running[position]) - len(self._limited[position]))
        if time.monotonic() < self._postponed_until.get(position, 0):
            return 0
        # The first task always starts, so that every bundle gets something done.
        if self._has_started and self._time_needed_s(position) > self._ends_at - time.monotonic():
            self.leaves_tasks = True
            return 0
        # On a host that may be broken, one retry shows whether it is. The others keep theirs for another host.
        is_probe = self._is_suspect() and (position, self._todo[position][0]) in self._failed
        if is_probe or (self._machine.gpus and not self._names_gpus):
            count = min(count, self._free_slots == self._machine.slots)
        return max(0, count)

    def _measured_s(self, position: int) -> float:
        """The longest time that one of the node's chunks has taken, or 0."""
        if position not in self._longest_s:
            self._longest_s[position] = max(measured_times_s(self._state.nodes[position]), default=0)
        return self._longest_s[position]

    def _time_needed_s(self, position: int) -> float:
        count = chunks_per_process(self._state.plan.nodes[position])
        if time_s := self._request(position, self._todo[position][0]).time_s:
            return time_s * count
        # One sibling that was too long for any bundle says little of the others.
        longest_s = self._measured_s(position) * count
        return longest_s if longest_s <= self._kind.max_task_time_s else self._kind.time_s / 2

    def _is_suspect(self) -> bool:
        return not self._has_succeeded and len(self._failed) >= MIN_FAILED_TASKS and not self._job.avoid

    def _record(self, position: int, chunk: int, attempt: Attempt) -> None:
        if attempt.succeeded:
            self._has_succeeded = True
            self._longest_s[position] = max(self._measured_s(position), (attempt.ended or 0) - (attempt.started or 0))
        elif attempt.reason in HOST_REASONS and not self._has_succeeded:
            self.seems_broken |= self._is_suspect() and (position, chunk) in self._failed
            self._failed.add((position, chunk))
        super()._record(position, chunk, attempt)

    def assignments(self) -> Iterator[Assignment]:
        """Assign and claim every task that can start now. Raises Conflict."""
        entries = self._state.entries
        while self.takes_tasks and not self.is_closed and self._free_slots:
            self._drop_taken()
            self._unbundle_long_tasks()
            if self._state.entries != entries:
                raise Conflict
            chosen = list(super().assignments())
            tasks = [task for assignment in chosen for task in assignment.tasks]
            if all(self._is_free(*task) for task in tasks) and self._claim(tasks):
                if tasks:
                    self._has_started, self.last_start = True, time.monotonic()
                self._starts += [time.monotonic()] * len(tasks)
                yield from map(self._as_granted, chosen)
                return
            for assignment in reversed(chosen):
                self._take_back(assignment)

    def _as_granted(self, assignment: Assignment) -> Assignment:
        """Hold a task to its memory, as the scheduler would in a job of its own. GPUs without names are not divided."""
        grant = assignment.grant._replace(enforce_memory=bool(assignment.reserved_mb))
        return assignment._replace(grant=grant if self._names_gpus else grant._replace(devices=None))

    def _drop_taken(self) -> None:
        """Drop the tasks that others have taken from the heads of the queues, which is where they take them."""
        index = 0
        while index < min(len(self._order), MAX_LOOKAHEAD):
            todo = self._todo[position := self._order[index][1]]
            while todo and not self._is_free(position, todo[0]):
                todo.popleft()
            self._drop_if_empty(index)
            index += bool(todo)

    def postpone(self, assignment: Assignment, seconds: float) -> None:
        """Put an assignment's tasks at the end of their queues, and start none of its node for a while."""
        self._release(assignment)
        self._handed_out.difference_update(assignment.tasks)
        for position, chunk in assignment.tasks:
            self._queue_of(position).append(chunk)
        self._postponed_until[assignment.node] = time.monotonic() + seconds

    def _take_back(self, assignment: Assignment) -> None:
        self._release(assignment)
        self._handed_out.difference_update(assignment.tasks)
        for position, chunk in reversed(assignment.tasks):
            if self._is_free(position, chunk):
                self._queue_of(position).appendleft(chunk)

    def _claim(self, tasks: list[Task]) -> bool:
        """Claim those of these tasks that this bundle has not. Returns False if there is news to look at first."""
        claims = (self._claim_for(*task) for task in tasks)
        if not (wanted := [claim for claim in claims if claim not in self._claims.holders]):
            return True
        if self.read_claims() or self._state.read_ledger():
            return False
        wanted += self._claims_ahead()
        if not self._claims.append(self._job.number, wanted):
            return False
        self._own.update(dict.fromkeys(wanted, time.monotonic()))
        return True

    def _claims_ahead(self) -> list[Claim]:
        """Choose more tasks to claim, if tasks are short. Fewer are taken as the queue empties, to be fair."""
        while self._starts and self._starts[0] < time.monotonic() - CLAIM_AHEAD_S:
            self._starts.popleft()
        share = self.queued_count // (2 * self._kind.max_jobs) if self._starts else 0
        unlimited = (position for _, position in self._order if not self._state.plan.nodes[position].max_parallel)
        queued = ((position, chunk) for position in unlimited for chunk in self._todo[position])
        claims = (
            self._claim_for(*task) for task in islice(queued, min(share, len(self._starts))) if self._is_free(*task)
        )
        return [claim for claim in claims if claim not in self._claims.holders]

    def _unused_claims(self, made_before: float) -> list[Claim]:
        def is_unused(claim: Claim) -> bool:
            node = self._state.nodes[claim.node]
            return claim.chunk not in node.results and node.attempt(claim.chunk, claim.attempt) is None

        self._own = {claim: made_at for claim, made_at in self._own.items() if is_unused(claim)}
        old = (claim for claim, made_at in self._own.items() if made_at <= made_before)
        return [c for c in old if c.chunk not in self._running[c.node] and (c.node, c.chunk) not in self._handed_out]

    def give_back_old_claims(self) -> None:
        """Let other bundles have what was claimed ahead, and has been kept waiting by a longer task."""
        if unused := self._unused_claims(time.monotonic() - KEEP_UNUSED_S):
            while not self._claims.append(self._job.number, given_back=unused):
                self.read_claims()
            for claim in unused:
                del self._own[claim]

    def close(self) -> None:
        """Give back every unused claim. The workers must have stopped."""
        self._claims.close(self._job.number, self._unused_claims(math.inf))

    def _unbundle_long_tasks(self) -> None:
        """Give jobs of their own to the tasks that are about to start, and are too long for that. Raises Conflict."""
        for _, position in self._order[:MAX_LOOKAHEAD]:
            if position not in self._short_enough and self._is_too_long(position):
                node = self._state.nodes[position]
                first_tries = (chunk for chunk in self._todo[position] if chunk not in node.running_or_failed)
                if tasks := [(position, chunk) for chunk in first_tries if self._is_free(position, chunk)]:
                    # The claim keeps other bundles from starting them before they have read the ledger.
                    if self._claim(tasks):
                        self._state.commit(TasksUnbundled([(position, format_ranges(chunk for _, chunk in tasks))]))
                        for task in tasks:
                            self._own.pop(self._claim_for(*task), None)
                    raise Conflict
            self._short_enough.add(position)

    def _is_too_long(self, position: int) -> bool:
        """Whether a node's tasks would outlast any bundle, or leave most of this one idle for a long time."""
        node, asked, slots = self._state.nodes[position], self._next_resources(position), self._job.slots
        time_s = (self._measured_s(position) or asked.time_s or 0) * chunks_per_process(node.planned)
        if node.unbundled and is_of_unknown_length(node):
            return True  # Siblings have been cut short, and none has finished.
        if time_s > self._kind.max_task_time_s and not asked.time_s:
            return median(measured_times_s(node)) * chunks_per_process(node.planned) > self._kind.max_task_time_s
        is_few = len(self._todo[position]) * asked.slots[1] < MIN_USE * slots and not node.planned.max_parallel
        return (
            is_few
            and time_s >= self.long_s
            and not self._machine.gpus
            and self._work_left_s() < MIN_USE * slots * time_s
        )

    def _work_left_s(self) -> float:
        """The slot time of the tasks within reach. It is worked out anew only so often as keeps that cheap."""
        if (began := time.monotonic()) >= self._work_known_until:
            self._work_s = Demand(Readiness(self._state)).work_slot_seconds(self._job.bundle)
            self._work_known_until = began + 20 * (time.monotonic() - began)
        return self._work_s
