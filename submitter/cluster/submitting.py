"""Submits new work under a guard, and learns from refusals what the site allows."""

from __future__ import annotations

from ..errors import QueueFull, SchedulerError
from ..store.node_state import Verdict
from ..store.run_state import Conflict
from .arrange import FOLLOW_UP_ROOM, Arrangement, Limits, arrange
from .desk import Desk, Refusal
from .elastic import resize

MAX_UNFINISHED_FOLLOW_UPS = 5
"""A follow-up that always dies must not queue guards for ever."""


class Submitter:
    def __init__(self, desk: Desk, follow_up: int | None, first: bool) -> None:
        self._desk, self._state, self._follow_up, self._first = desk, desk.state, follow_up, first
        self._cap = desk.state.learned_cap and desk.state.learned_cap + desk.state.learned_cap // 2
        """A cap that was met may have been shared with other runs, so each advance tries for a little more."""
        self._is_uncounted = follow_up is not None
        self.barred: SchedulerError | None = None
        """Why this worker cannot submit at all."""
        self.queue_full: QueueFull | None = None

    @property
    def limits(self) -> Limits:
        return self._desk.orders.limits(self._cap)

    def arrange(self) -> Arrangement:
        """The numbers of the new jobs leave one free for the guard that goes before them."""
        return self._arrange_from(self._desk.next_number + self._needs_guard())

    def _arrange_from(self, first_number: int) -> Arrangement:
        return arrange(self._state, self._desk.queue, self.limits, first_number)

    def _needs_guard(self) -> bool:
        return not self._has_guard() and not self.queue_full

    def guard_this_follow_up(self) -> None:
        """Once, before it acts."""
        if self._is_uncounted:
            self.guard()

    def guard(self) -> bool:
        """Returns whether a guard is queued."""
        unfinished = self._state.unfinished_follow_ups
        if self.barred is None and (self._follow_up is None or unfinished < MAX_UNFINISHED_FOLLOW_UPS):
            try:
                self._desk.post_guard(unfinished_follow_ups=unfinished + self._is_uncounted)
            except Refusal as refusal:
                self.note_refused_follow_up(refusal.error)
        self._is_uncounted = False
        return self._has_guard()

    def _has_guard(self) -> bool:
        return bool(self._desk.pending("guard"))

    def note_refused_follow_up(self, error: SchedulerError) -> None:
        if isinstance(error, QueueFull):
            self.queue_full = error
        elif self._follow_up is None:
            raise SchedulerError(f"The scheduler refused the small job that carries the run on. {error}") from None
        else:
            self.barred = error

    def submit(self, arrangement: Arrangement) -> bool:
        """Returns whether a job waits at more than its minimum."""
        desk, state = self._desk, self._state
        if arrangement.new and self._needs_guard():
            self.guard()
        if arrangement.new and arrangement.new[0].job.number != desk.next_number:
            # No guard was posted after all.
            arrangement.new = self._arrange_from(desk.next_number).new
        if self.barred or (self.queue_full and not self._has_guard()):
            arrangement.held_back |= bool(arrangement.new)
            arrangement.new = []
        overdue = self._follow_up is not None and state.jobs[self._follow_up].kind == "guard"
        jobs = [entry.job for entry in arrangement.new]
        grown = resize(desk, jobs, lambda: self._has_guard() or (not jobs and self.guard()), overdue=overdue)
        if jobs:
            try:
                desk.submit(arrangement.new, **({"note": None} if state.note else {}))
            except Refusal as refusal:
                self._refused(refusal)
                raise Conflict from None
        return grown

    def _refused(self, refusal: Refusal) -> None:
        job, error, state = refusal.job, refusal.error, self._state
        if isinstance(error, QueueFull):
            self._lower_cap(len(job.elements), error)
            return
        if self._first:
            raise SchedulerError(f"The scheduler refused the node {state.plan.nodes[job.node].name!r}. {error}")
        if self._follow_up is not None and not self._desk.has_submitted:
            # It may not be this job that is refused, but every job from this host.
            try:
                self._desk.post_guard(anew=True)
            except Refusal as second:
                self.note_refused_follow_up(second.error)
                return
        chunks = (chunk for element in job.elements for chunk in element)
        state.commit(verdicts=[Verdict(job.node, chunk, job.attempt(chunk), "refused", str(error)) for chunk in chunks])

    def _lower_cap(self, refused_size: int, error: QueueFull) -> None:
        desk = self._desk
        live = sum(len(desk.queue.live(job)) for job in self._state.jobs.values() if job.kind == "work")
        # Arrays are cut to half of the cap, so this at least halves the next try, or holds it back.
        self._cap = FOLLOW_UP_ROOM + live + (refused_size // 2 if live else refused_size - 1)
        self._state.announce(learned_cap=max(self._cap, FOLLOW_UP_ROOM + 2))
        if not live and refused_size == 1:
            self.queue_full = error
            desk.dismiss(desk.pending("guard"))
