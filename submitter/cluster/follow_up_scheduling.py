"""Queues the small jobs that call `advance` again.

A *follow-up* starts when work fails or ends. A *guard* is a follow-up on a short timer, which takes over if the
process that is calling `advance` dies.
"""

from __future__ import annotations

import logging

from ..errors import QueueFull, SchedulerError
from ..store.ledger import Event, FollowUpsCounted, Job, Link
from ..store.readiness import Readiness
from ..store.run_state import RunState
from .job_choice import FOLLOW_UP_ROOM, JobChoice
from .job_requests import JobRequests, hides_failures
from .routing import DOCTOR_HINT, FOLLOW_UP_REMEDY
from .scheduler_client import Refusal, SchedulerClient, fence
from .sizing import GUARD_DELAY_S, sizing_guard

logger = logging.getLogger(__name__)

MAX_EARLY_FOLLOW_UPS = 8
MAX_UNFINISHED_FOLLOW_UPS = 5
"""A follow-up that always dies must not queue guards for ever."""
MAX_TRIES_ON_FULL_QUEUE = 240
# The delay of a follow-up on a timer, as a multiple of `poll_s`.
POLLS_ON_FULL_QUEUE, POLLS_FOR_PARKED_JOBS, POLLS_FOR_FIRST_READY, POLLS_OTHERWISE = 12, 120, 2, 6


def guard_job(number: int) -> Job:
    return Job(number, "guard", delay_s=GUARD_DELAY_S)


def has_retries(state: RunState, job: Job) -> bool:
    """Whether any of a work job's chunks may be retried. `submit update` can give single ones retries."""
    return any(state.nodes[job.node].retries_of(chunk) for pack in job.elements for chunk in pack)


class FollowUpTrigger:
    """Decides which follow-ups a run needs, and what starts each."""

    def __init__(self, readiness: Readiness, choice: JobChoice, requests: JobRequests) -> None:
        state = readiness.state
        work, bundles = [job for job in state.work_jobs() if state.open_elements(job)], state.open_bundles()
        self.live = [*work, *bundles]
        self.is_over = not self.live and readiness.final_state() is not None
        self._self_advancing = {job.number for job in bundles if job.calls_advance}
        """The jobs that fail unless they have called `advance` as they ended."""
        self._state, self._style, self._is_capped = state, requests.capabilities.follow_ups, requests.cap is not None
        self._polls_for_parked = requests.capabilities.parks_silently and not state.paused and not self._is_capped
        self.polls = choice.polls and not state.paused
        """Whether chunks become ready while jobs run, which only a follow-up on a timer can find."""
        last_of_node = {job.node: job.number for job in work}
        urgent = choice.before_fan_outs | _last_users_of_temporary_files(state)
        self._act_at_end = {number for node, number in last_of_node.items() if node in urgent}
        """The jobs after which there is something to do, even if they succeed."""
        self._act_at_end.update(
            job.number
            for job in work
            if job.number in choice.unlinkable
            or (job.attempts and any(host in choice.suspects for host in job.avoid))
            or (hides_failures(readiness, job) and has_retries(state, job))
        )
        self._act_at_end.update(job.number for job in bundles if not job.calls_advance)
        if choice.held_back and self.live:
            self._act_at_end.add(self.live[0].number)

    def wanted(self) -> list[list[Link]]:
        """The links of each follow-up that is needed. One with no links is on a timer."""
        if not self.live:
            return [] if self._state.paused and not self.is_over else [[]]
        if self._style == "timer" or (self.polls and self._is_capped):
            return [[]]
        if self._style == "all":
            return self._wanted_when_all_links_must_hold() + [[]] * (self._polls_for_parked or self.polls)
        # One serves the whole run. It also waits for the end of one job, so that it is sure to start.
        ends = self._act_at_end
        if not ends and not self._self_advancing:
            ends = {max(self.live, key=lambda job: (job.node, job.number)).number}
        links = [Link("ended" if job.number in ends else "failed", job.number) for job in self.live]
        return [links, []] if self.polls else [links]

    def _wanted_when_all_links_must_hold(self) -> list[list[Link]]:
        """Where a job cannot wait for any one of several: one after each of a few urgent jobs, and one after all."""
        at_end = self._act_at_end | self._self_advancing
        urgent = [job for job in self.live if job.number in at_end or has_retries(self._state, job)]
        early = [[Link("ended", job.number)] for job in urgent[:MAX_EARLY_FOLLOW_UPS]]
        wanted = [*early, *([[Link("ended", job.number) for job in self.live]] if len(self.live) > len(early) else [])]
        return wanted[:1] if self._is_capped else wanted

    def is_served(self, links: list[Link], follow_up: Job) -> bool:
        """Whether a pending follow-up does as well as a new one with these links."""
        if not links or not follow_up.links:
            return links == follow_up.links
        if self._style == "all":
            return follow_up.linked.intersection(job.number for job in self.live) == {link.job for link in links}
        ends = {link.job for link in follow_up.links if link.condition == "ended"}
        is_sure_to_start = bool(ends or self._self_advancing)
        return is_sure_to_start and self._act_at_end <= ends and all(link.job in follow_up.linked for link in links)


def _last_users_of_temporary_files(state: RunState) -> set[int]:
    """The dependents of temporary nodes, unless the run ends with them. Their end frees room for later work."""
    plan = state.plan
    users = (
        other for position, node in enumerate(plan.nodes) if node.deletes_files for other in plan.dependents[position]
    )
    return {position for position in users if plan.dependents[position]}


class FollowUps:
    """Queues one call's guards and follow-ups, and remembers why the scheduler refused them."""

    def __init__(self, client: SchedulerClient, *, in_follow_up: bool, runner: int | None = None) -> None:
        self._client, self._state, self._in_follow_up, self._runner = client, client.state, in_follow_up, runner
        self._start_not_recorded = in_follow_up
        self.refusal: SchedulerError | None = None
        """Why this worker cannot submit any job."""
        self.queue_full: QueueFull | None = None

    def has_guard(self) -> bool:
        """Whether some job will soon take over if this process dies."""
        if any(job.delay_s <= GUARD_DELAY_S for job in self._client.pending("guard")):
            return True
        return any(self._runner in job.linked for job in self._startable_follow_ups())

    def _startable_follow_ups(self) -> list[Job]:
        return [job for job in self._client.pending("follow-up") if self._client.queue.startable(job)]

    def needs_guard(self) -> bool:
        return not self.has_guard() and not self.queue_full

    def guard_this_follow_up(self) -> None:
        """If the caller is a follow-up job and the run's only one, queue a guard before it first acts."""
        if not self._start_not_recorded or self._startable_follow_ups():
            return
        # If all that is left is to close the run, even a guard with a long delay will do.
        if not (self._client.pending("guard") and all(Readiness(self._state).complete)):
            self.queue_guard()

    def queue_sizing_guard(self) -> bool:
        """Make sure that a guard will shrink a grown job which does not start. Returns whether one is pending."""
        if not (self._client.pending("guard") or self.refusal or self.queue_full):
            self._submit(sizing_guard(self._client))
        return bool(self._client.pending("guard"))

    def queue_guard(self) -> bool:
        """Queue a timer job that takes over if this process dies. Returns whether one is now pending."""
        unfinished = self._state.unfinished_follow_ups
        keeps_dying = self._in_follow_up and unfinished >= MAX_UNFINISHED_FOLLOW_UPS
        if not (self.refusal or keeps_dying or self.has_guard()):
            self._submit(guard_job(self._client.next_number), FollowUpsCounted(unfinished + self._start_not_recorded))
        self._start_not_recorded = False
        return self.has_guard()

    def host_can_submit(self) -> bool:
        """After a refusal on a worker, use a guard to test whether every job from this host is refused."""
        client = self._client
        return not self._in_follow_up or client.has_submitted or bool(self._submit(guard_job(client.next_number)))

    def _submit(self, job: Job, *also: Event) -> Job | None:
        """Submit a guard or a follow-up, and return it if the scheduler accepted it."""
        try:
            return self._client.submit_follow_up(job, *also)
        except Refusal as refusal:
            error = refusal.error
            logger.info("the scheduler refused %s job %d", job.kind, job.number)
            if isinstance(error, QueueFull):
                self.queue_full = error
            elif self._in_follow_up:
                self.refusal = error
            else:
                cause = f"The scheduler refused the small job that carries the run on. {error}"
                raise SchedulerError(f"{cause}\n  {FOLLOW_UP_REMEDY} {DOCTOR_HINT}") from None
            return None

    def queue_next(self, trigger: FollowUpTrigger, *, keep_guard: bool) -> None:
        """Queue the follow-ups that the run needs now, and cancel the others. Raises QueueFull."""
        needed = {job.number for job in self._find_or_queue(trigger)}
        if trigger.live and self._client.requests.cap is None:
            # The next job to be grown would only need another.
            needed.update(job.number for job in self._client.pending("guard") if job.delay_s > GUARD_DELAY_S)
        if not self.refusal:
            pending = self._client.pending("follow-up") if keep_guard else self._client.pending("follow-up", "guard")
            self._client.cancel_follow_ups([job for job in pending if job.number not in needed])

    def _find_or_queue(self, trigger: FollowUpTrigger) -> list[Job]:
        client = self._client
        usable = self._startable_follow_ups()
        if self.queue_full and not trigger.live and self._timers_since_work() >= MAX_TRIES_ON_FULL_QUEUE:
            raise self.queue_full
        needed: list[Job] = []
        if trigger.polls or trigger.is_over:
            usable = [job for job in usable if job.delay_s <= self._timer_delay_s(trigger)]
        for links in trigger.wanted():
            job = next((job for job in reversed(usable) if trigger.is_served(links, job)), None)
            while job is None and not self.refusal:
                new = Job(client.next_number, "follow-up", links, 0 if links else self._timer_delay_s(trigger))
                job = self._submit(new)
                if job is None and self.queue_full and not self.refusal:
                    # In a full queue one follow-up is enough. Older ones make room, unless a runner relies on them.
                    if needed:
                        return needed
                    if self._runner is not None or not (older := client.pending("follow-up", "guard")):
                        raise self.queue_full
                    client.cancel_follow_ups(older)
            needed += [job] if job else []
        return needed

    def _timer_delay_s(self, trigger: FollowUpTrigger) -> int:
        if trigger.is_over:
            return 1
        polls: float = POLLS_FOR_PARKED_JOBS if any(trigger.wanted()) else POLLS_OTHERWISE
        if trigger.polls and not trigger.live and any(node.awaited_runs for node in self._state.nodes):
            # The earlier run may take hours, and many runs may wait for it. So each timer is a quarter longer.
            polls = min(POLLS_FOR_PARKED_JOBS, POLLS_FOR_FIRST_READY * 1.25 ** min(self._timers_since_work(), 100))
        elif trigger.polls:
            # Each waits a little longer than the last, so their number and their delay grow as the time's square root.
            timers = sum(
                job.kind == "follow-up" and not job.links and not job.is_void for job in self._state.jobs.values()
            )
            polls = min(POLLS_FOR_PARKED_JOBS, POLLS_FOR_FIRST_READY + timers / 2)
        return max(1, round((POLLS_ON_FULL_QUEUE if self.queue_full else polls) * self._client.engine.options.poll_s))

    def _timers_since_work(self) -> int:
        timers = 0
        for job in self._state.jobs.values():
            if not job.is_void:
                timers = 0 if job.runs_tasks else timers + (job.kind == "follow-up" and not job.links)
        return timers

    def make_room(self) -> bool:
        """Fence the last pending work to make room for a follow-up, which will submit that work again."""
        for job in reversed(self._client.pending("work")):
            # An element that only waits for the scheduler to consider it may be about to run.
            rows = self._client.queue.pending(job)
            stuck = {index for index, row in rows.items() if job.links or row.phase != "waiting"}
            if elements := sorted(stuck - job.fenced)[-FOLLOW_UP_ROOM:]:
                return fence(self._state, {job.number: set(elements)})
        return False
