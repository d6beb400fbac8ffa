"""`advance`: first submission, resume, retry, fan-out, waves, cancel and the end of a run are all this."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Iterable

from ..engine.scheduler import SchedulerEngine
from ..errors import QueueFull, SchedulerError, SchedulerUnreachable
from ..runs import fan_out
from ..runs.closing import close
from ..runs.jobs import Job
from ..runs.lease import lease
from ..runs.node_state import Verdict
from ..runs.outlook import final_state, look_ahead
from ..runs.state import Conflict, RunState
from .arrange import FOLLOW_UP_ROOM, Arrangement, NewJob, arrange
from .desk import Desk, Refusal, as_ranges
from .elastic import resize
from .queue import Elements, targets
from .review import ElementKey, review
from .wake import Wake

FOLLOW_UP_PATIENCE_S, USER_PATIENCE_S = 600.0, 20.0
"""How long a scheduler may be out of reach."""
CANCEL_PATIENCE_S = 45.0
MOST_UNFINISHED_FOLLOW_UPS = 5
"""A follow-up that always dies must not queue guards for ever."""
POLL_DELAY_S, MOST_POLLS = 60, 240
"""For a queue that other runs have filled."""
POLLS_PER_FOLLOW_UP = 6
"""For a scheduler whose follow-ups can only wait on a timer."""
POLLS_PER_PATROL = 120
"""For a follow-up that only looks for parked jobs."""


def advance(state: RunState, engine: SchedulerEngine, *, follow_up: int | None = None, first: bool = False) -> None:
    """`follow_up` is the calling job's number. With `first`, a refusal is raised instead of failing the task."""
    with lease(state.folder.lease):
        _Advance(state, engine, follow_up, first).run()


def settle(state: RunState, engine: SchedulerEngine) -> None:
    with lease(state.folder.lease):
        _Advance(state, engine, None, first=False).run(only_settle=True)


def nudge(state: RunState, engine: SchedulerEngine) -> None:
    """Called by a runner as it finishes: size the jobs that its exit releases, and nothing more."""
    with lease(state.folder.lease):
        desk = Desk(state, engine)

        def may_grow() -> bool:
            desk.post_guard()
            return True

        try:
            desk.look()
            if not state.closed and not state.cancelled:
                resize(desk, (), may_grow, overdue=False)
        except (Conflict, Refusal):
            return


class _Advance:
    def __init__(self, state: RunState, engine: SchedulerEngine, follow_up: int | None, first: bool) -> None:
        self.state, self.engine, self.follow_up, self.first = state, engine, follow_up, first
        self.desk = Desk(state, engine)
        self.patience_s = USER_PATIENCE_S if follow_up is None else FOLLOW_UP_PATIENCE_S
        self.cap = state.learned_cap and state.learned_cap + state.learned_cap // 2
        """A cap that was met may have been shared with other runs, so each advance tries for a little more."""
        self.barred: SchedulerError | None = None
        """Why this worker cannot submit at all."""
        self.queue_full: QueueFull | None = None
        self.counted = False
        self.never_started: set[ElementKey] = set()
        self.doubts: set[ElementKey] = set()
        self.waiting_since: dict[Hashable, float] = {}

    def run(self, *, only_settle: bool = False) -> None:
        delay_s = 0.05
        while True:
            try:
                if self._round(only_settle):
                    return
                self.waiting_since.pop("scheduler", None)
            except Conflict:
                continue
            except SchedulerUnreachable:
                if self._has_waited("scheduler", self.patience_s):
                    raise
            time.sleep(delay_s)
            delay_s = min(2 * delay_s, max(1.0, self.desk.orders.grace_s / 6))

    def _has_waited(self, what: Hashable, seconds: float) -> bool:
        return time.monotonic() - self.waiting_since.setdefault(what, time.monotonic()) >= seconds

    def _round(self, only_settle: bool) -> bool:
        """False to wait a moment, and go again. Raises Conflict to go again at once."""
        state, desk = self.state, self.desk
        started = time.monotonic()
        desk.look()
        if only_settle:
            return not self._settle(started)
        if state.closed:
            desk.dismiss(desk.pending("follow-up", "guard"))
            return True
        if self.follow_up is not None and not self.counted:
            self._guard()
        if state.cancelled:
            return self._cancel()
        if self._settle(started) or not self._expand():
            return False
        arrangement = arrange(state, desk.queue, desk.orders.limits(self.cap), desk.next_number)
        if arrangement.stale and self._withdraw(arrangement.stale):
            return False
        grown = self._submit(arrangement)
        self._apply_pause()
        return self._conclude(arrangement, grown)

    def _guard(self) -> bool:
        """Whether a guard is queued."""
        state = self.state
        if self.barred is None and (self.follow_up is None or state.unfinished_follow_ups < MOST_UNFINISHED_FOLLOW_UPS):
            count = state.unfinished_follow_ups + (self.follow_up is not None and not self.counted)
            try:
                self.desk.post_guard(unfinished_follow_ups=count)
            except Refusal as refusal:
                self._note_refused_follow_up(refusal.error)
        self.counted = True
        return bool(self.desk.pending("guard"))

    def _note_refused_follow_up(self, error: SchedulerError) -> None:
        if isinstance(error, QueueFull):
            self.queue_full = error
        elif self.follow_up is None:
            raise SchedulerError(f"The scheduler refused the small job that carries the run on. {error}") from None
        else:
            self.barred = error

    def _settle(self, asked_at: float) -> bool:
        """Judge what has ended. Returns whether anything is still in doubt."""
        grace_s = self.desk.orders.grace_s
        overdue = {key for key in self.doubts if asked_at - self.waiting_since[key] >= grace_s}
        found = review(self.state, self.desk.queue, overdue | self.never_started, self.desk.post_mortem)
        if found.settled or found.parked:
            self.state.commit(
                settled=as_ranges(found.settled), withdrawn=as_ranges(found.parked), verdicts=found.verdicts
            )
        for key in found.doubts - self.doubts:
            self.waiting_since[key] = time.monotonic()
        self.doubts = found.doubts
        return bool(found.doubts)

    def _expand(self) -> bool:
        """Read the item lists that are due. False while one may merely be late."""
        state = self.state
        while due := fan_out.due(state, look_ahead(state)):
            late = [position for position in due if not os.path.exists(fan_out.source_path(state, position))]
            if not all(self._has_waited(("list", position), self.desk.orders.grace_s) for position in late):
                return False
            state.commit(expanded={str(position): fan_out.read_source(state, position) for position in due})
        return True

    def _withdraw(self, elements: Elements, cannot_start: bool = True) -> bool:
        """Returns whether it is worth waiting for them to leave the queue."""
        self.desk.withdraw(elements)
        keys = [(number, index) for number, indices in elements.items() for index in indices]
        if cannot_start:
            self.never_started.update(keys)
        return not all([self._has_waited(("cancel", key), CANCEL_PATIENCE_S) for key in keys])  # noqa: C419

    def _cancel(self) -> bool:
        state, queue = self.state, self.desk.queue
        work = [job for job in state.jobs.values() if job.kind == "work"]
        if live := {job.number: set(queue.live(job)) for job in work if queue.live(job)}:
            self.never_started.update((job.number, index) for job in work for index in queue.pending(job))
            if self._withdraw(live, cannot_start=False):
                return False
            self._guard()
            return True
        # What is in doubt stays open, and is judged if the run is resumed.
        self._settle(time.monotonic())
        return self._conclude(Arrangement(), grown=False)

    def _submit(self, arrangement: Arrangement) -> bool:
        """Returns whether a job waits at more than its minimum."""
        desk, state = self.desk, self.state
        if arrangement.new and not desk.pending("guard") and not self.queue_full:
            self._guard()
            # The guard has taken a job number.
            arrangement.new = arrange(state, desk.queue, desk.orders.limits(self.cap), desk.next_number).new
        if self.barred or (self.queue_full and not desk.pending("guard")):
            arrangement.held_back |= bool(arrangement.new)
            arrangement.new = []
        overdue = self.follow_up is not None and state.jobs[self.follow_up].kind == "guard"
        jobs = [entry.job for entry in arrangement.new]
        grown = resize(desk, jobs, lambda: bool(desk.pending("guard")) or (not jobs and self._guard()), overdue=overdue)
        if jobs:
            try:
                desk.submit(arrangement.new, **({"note": None} if state.note else {}))
            except Refusal as refusal:
                self._refused(refusal)
                raise Conflict from None
        return grown

    def _refused(self, refusal: Refusal) -> None:
        job, error, state = refusal.job, refusal.error, self.state
        if isinstance(error, QueueFull):
            live = sum(len(self.desk.queue.live(other)) for other in state.jobs.values() if other.kind == "work")
            # Arrays are cut to half of the cap, so this at least halves the next try, or holds it back.
            self.cap = FOLLOW_UP_ROOM + live + (len(job.elements) - 1 if not live else len(job.elements) // 2)
            state.announce(learned_cap=max(self.cap, FOLLOW_UP_ROOM + 2))
            if not live and len(job.elements) == 1:
                self.queue_full = error
                self.desk.dismiss(self.desk.pending("guard"))
            return
        name = state.plan.nodes[job.node].name
        if self.first:
            raise SchedulerError(f"The scheduler refused the node {name!r}. {error}")
        if self.follow_up is not None and not self.desk.has_submitted:
            # It may not be this job that is refused, but every job from this host.
            try:
                self.desk.post_guard(anew=True)
            except Refusal as second:
                self._note_refused_follow_up(second.error)
                return
        chunks = (chunk for element in job.elements for chunk in element)
        state.commit(verdicts=[Verdict(job.node, chunk, job.attempt(chunk), "refused", str(error)) for chunk in chunks])

    def _apply_pause(self) -> None:
        """Only jobs that we held are released: a hold that someone else placed is theirs to lift."""
        state, desk = self.state, self.desk
        if not self.engine.capabilities.holds:
            return
        if state.paused:
            unheld = {job.number: _not_held(desk, job) for job in desk.pending("work")}
            if unheld := {number: indices for number, indices in unheld.items() if indices}:
                state.commit(held=dict.fromkeys(map(str, unheld), True))
                self.engine.hold(targets(state, unheld))
        elif held := [job for job in state.jobs.values() if job.held and not job.is_void]:
            if waiting := targets(state, {job.number: desk.queue.pending(job) for job in held}):
                self.engine.release(waiting)
            state.commit(held={str(job.number): False for job in held})

    def _conclude(self, arrangement: Arrangement, grown: bool) -> bool:
        state, desk = self.state, self.desk
        wake = Wake(state, arrangement, desk.orders.limits(self.cap))
        outcome = final_state(state, look_ahead(state))
        if outcome and (state.cancelled or not wake.live):
            close(state, outcome)
            desk.dismiss(desk.pending("follow-up", "guard"))
            return True
        if self.first and self.queue_full and not wake.live:
            raise self.queue_full
        try:
            successors = {job.number for job in self._queue_follow_ups(wake)}
        except QueueFull as error:
            if self._make_room() or not self._has_waited("room", self.patience_s):
                return False
            successors = None
            state.announce(note=f"The queue has had no room for this run, so it needs `submit wait`. {error}")
        if self.barred:
            state.announce(note=_barred_note(self.barred))
        elif successors is not None:
            unwanted = desk.pending("follow-up") if grown else desk.pending("follow-up", "guard")
            desk.dismiss([job for job in unwanted if job.number not in successors])
        if state.unfinished_follow_ups:
            state.announce(unfinished_follow_ups=0)
        return True

    def _queue_follow_ups(self, wake: Wake) -> list[Job]:
        """Raises QueueFull."""
        desk = self.desk
        usable = [job for job in desk.pending("follow-up") if desk.queue.pending(job)[0].phase in ("waiting", "queued")]
        if self.queue_full and not wake.live and _polls_in_a_row(self.state.jobs.values()) >= MOST_POLLS:
            raise self.queue_full
        successors: list[Job] = []
        for links in wake.wanted():
            job = next((job for job in reversed(usable) if wake.is_served(links, job)), None)
            while job is None and not self.barred:
                job = Job(desk.next_number, "follow-up", links, 0 if links else self._poll_delay_s(wake))
                try:
                    desk.submit([NewJob(job, [])])
                except Refusal as refusal:
                    job = None
                    self._note_refused_follow_up(refusal.error)
                    if not self.barred and successors:
                        return successors
                    if not self.barred and not desk.pending("follow-up", "guard"):
                        raise refusal.error from None
                    desk.dismiss([] if self.barred else desk.pending("follow-up", "guard"))
            successors += [job] if job else []
        return successors

    def _poll_delay_s(self, wake: Wake) -> int:
        polls = POLLS_PER_PATROL if any(wake.wanted()) else POLLS_PER_FOLLOW_UP
        return POLL_DELAY_S if self.queue_full else max(1, round(polls * self.engine.options.poll_s))

    def _make_room(self) -> bool:
        """A follow-up matters more than the last of the pending work, which it will submit again."""
        for job in reversed(self.desk.pending("work")):
            if elements := sorted(self.desk.queue.pending(job).keys() - job.withdrawn)[-FOLLOW_UP_ROOM:]:
                self._withdraw({job.number: set(elements)}, cannot_start=False)
                return True
        return False


def _not_held(desk: Desk, job: Job) -> list[int]:
    return [index for index, seen in desk.queue.pending(job).items() if seen.phase in ("waiting", "queued")]


def _polls_in_a_row(jobs: Iterable[Job]) -> int:
    polls = 0
    for job in jobs:
        if not job.is_void:
            polls = 0 if job.kind == "work" else polls + (job.kind == "follow-up" and not job.links)
    return polls


def _barred_note(error: SchedulerError) -> str:
    return (
        "Workers cannot submit jobs here, so retries, fan-outs and further waves need "
        f"`submit wait` or `submit resume` on a login host. {error}"
    )
