"""`advance` makes every decision about a run on a cluster: submission, retry, fan-out, pause, cancel and the end.

The user's commands, follow-up jobs and some runners call it. It may be called at any time, and killed at any point.
"""

from __future__ import annotations

import logging
import math
import time
from dataclasses import replace

from ..engine.scheduler import SchedulerEngine
from ..errors import QueueFull, QueueFullOrRefused, SchedulerError, SchedulerUnreachable
from ..store import fan_outs, notices
from ..store.closing import close, record_shared_files
from ..store.controls import confirm_skips, record_allowed_failures
from ..store.grace import Deadlines
from ..store.lease import lease
from ..store.ledger import (
    AttemptsJudged,
    BadHostsFound,
    CapLearned,
    Elements,
    FollowUpsCounted,
    IdleGuardsCounted,
    Job,
    NoteChanged,
    Verdict,
)
from ..store.leftovers import Leftovers
from ..store.readiness import Readiness
from ..store.run_state import Conflict, RunState
from ..store.temporary import TemporaryFiles
from .bad_hosts import HostRecord
from .bundles import BundleJudge, unbundle_all
from .controls import Controls
from .follow_up_scheduling import FollowUps, FollowUpTrigger
from .job_choice import FOLLOW_UP_ROOM, JobChoice, JobChooser
from .job_requests import is_elastic
from .outcomes import Judge, element_keys
from .routing import DOCTOR_HINT
from .scheduler_client import Refusal, SchedulerClient, fence
from .sizing import resize

logger = logging.getLogger(__name__)

FOLLOW_UP_RETRY_S, USER_RETRY_S = 600.0, 20.0
"""How long a follow-up job, and a user's command, keep trying a scheduler that cannot be reached."""
CANCEL_TIMEOUT_S = 45.0
"""How long to wait for cancelled jobs to leave the queue."""
BUNDLE_ANSWER_S = 20.0
"""How long a user's command waits for a bundle to end the tasks that it has retried or skipped."""
BUNDLE_REMEDY = "Ask for less in the profile, as in `bundle: {slots: 4, time: 30m}`, or add --no-bundle."
CANNOT_SUBMIT_NOTE = (
    "Workers cannot submit jobs here, so retries, fan-outs and further waves need "
    "`submit wait` or `submit resume` on a login host."
)


def advance(
    state: RunState,
    engine: SchedulerEngine,
    *,
    follow_up: int | None = None,
    runner: int | None = None,
    raise_refusal: bool = False,
    judge_only: bool = False,
    stop_at: float = math.inf,
) -> None:
    """Do whatever the run needs now.

    `follow_up` or `runner` is the number of the calling job, if a follow-up job or one that runs tasks calls. A runner
    only saves the follow-up's wait in the queue, so it raises SchedulerError if it cannot do all that is needed.
    With `raise_refusal`, a scheduler's refusal is raised instead of failing the task. With `judge_only`, it stops once
    it has recorded how the ended jobs went.
    At `stop_at`, a time on the monotonic clock, it gives up on an unreachable scheduler and on the `finally` command.
    """
    with lease(state.folder.lease):
        _Advance(state, engine, follow_up, runner, raise_refusal, judge_only, stop_at).run()
    notices.send_due(state)


class _Advance:
    def __init__(
        self,
        state: RunState,
        engine: SchedulerEngine,
        follow_up: int | None,
        runner: int | None,
        raise_refusal: bool,
        judge_only: bool,
        stop_at: float,
    ) -> None:
        self.state, self.follow_up, self.raise_refusal, self.judge_only = state, follow_up, raise_refusal, judge_only
        self.runner, self.stop_at = runner, stop_at
        self.has_counted_guard = False
        self.first_refusals: dict[int, SchedulerError] = {}
        self.client = SchedulerClient(state, engine)
        self.judge, self.bundle_judge = Judge(self.client), BundleJudge(self.client)
        self.follow_ups = FollowUps(self.client, in_follow_up=follow_up is not None, runner=runner)
        self.deadlines, self.temporary_files = Deadlines(), TemporaryFiles(state)
        self.leftovers = Leftovers(state)
        self.controls = Controls(self.client)
        self.retry_s = USER_RETRY_S if follow_up is None else FOLLOW_UP_RETRY_S
        # Other runs may have been filling the queue when the cap was learned, so try for a little more.
        self.client.requests.learned_cap = state.learned_cap and state.learned_cap + state.learned_cap // 2

    def run(self) -> None:
        """Repeat the steps until there is nothing left to wait for."""
        delay_s = 0.05
        while True:
            try:
                if self._steps():
                    return
                self.deadlines.reset("scheduler")
            except Conflict:
                continue
            except SchedulerUnreachable:
                if self.deadlines.has_passed("scheduler", self.retry_s) or self._is_out_of_time():
                    raise
                logger.info("the scheduler cannot be reached, so trying again")
            if self.runner is not None and self._is_out_of_time():
                raise SchedulerError("The run's next step needs a longer wait, so it is left to a follow-up job.")
            time.sleep(delay_s)
            delay_s = min(2 * delay_s, max(1.0, self.client.requests.grace_s / 6))

    def _is_out_of_time(self) -> bool:
        return time.monotonic() >= self.stop_at

    def _steps(self) -> bool:
        """Take each step once. Returns False to start again after a pause, and raises Conflict to do so at once."""
        state, client = self.state, self.client

        # 1. Read the ledger, the scheduler's queue and the journals.
        read_at = time.monotonic()
        listing = client.read()
        caller = self.follow_up or self.runner
        if caller and not state.closed and all(row.job != caller for row in listing):
            raise SchedulerError("The scheduler's listing lacks the job that asked for it, so it may lack others too.")

        # 2. Compare the jobs in the ledger with those in the queue.
        client.compare(listing)
        if self.judge_only:
            return self._judge_ended(read_at)
        if state.closed:
            client.cancel_follow_ups(client.pending("follow-up", "guard"))
            return True
        self.follow_ups.guard_this_follow_up()
        if state.cancelled and self.runner is not None:
            raise SchedulerError("The run is cancelled.")
        if state.cancelled:
            return self._cancel()

        # 3. Judge the array elements that have ended. `store.retries` says which of their failures are final.
        # Then stop what users have retried, skipped or updated.
        if not self._judge_ended(read_at) or not self._carry_out_controls() or not self._read_item_lists():
            return False
        self._tidy_finished_nodes()
        if newly_bad := HostRecord(state).newly_bad:
            state.commit(BadHostsFound(newly_bad))

        # 4. Choose the jobs to submit, and the pending elements that can never run.
        numbers_kept_for_guard = 1 if self.follow_ups.needs_guard() else 0
        choice = self._choose(client.next_number + numbers_kept_for_guard)
        if choice.stale and not self._remove_stale(choice.stale):
            return False

        # 5. Record the new jobs in the ledger, and 6. submit them. Pending jobs are resized, or pointed at retries.
        choice = self._behind_guard(choice)
        any_grown = self._record_and_submit(choice)
        client.relink(choice.relinks)
        client.apply_pause()

        # Then close the run, or queue the follow-up job that calls `advance` again.
        return self._close_or_follow_up(choice, any_grown)

    def _judge_ended(self, read_at: float) -> bool:
        # A list, so that the waits for both run side by side.
        return all([self.judge.judge_ended(read_at), self.bundle_judge.judge_ended(read_at)])

    def _carry_out_controls(self) -> bool:
        """Take the tasks that users have acted on away from their jobs. Returns False while one is about to end."""
        state, controls = self.state, self.controls
        if state.last_control:
            controls.look()
            if (controls.to_fence or controls.to_cancel) and self.follow_ups.needs_guard():
                self.follow_ups.queue_guard()
            if fence(state, controls.to_fence):
                raise Conflict
            if controls.to_cancel and not self._cancel_elements(controls.to_cancel):
                return False
            is_user = self.follow_up is None and self.runner is None
            if controls.waits_for_bundles and is_user and not self.deadlines.has_passed("bundles", BUNDLE_ANSWER_S):
                return False
            confirm_skips(state, controls.held)
        record_allowed_failures(state)
        return True

    def _read_item_lists(self) -> bool:
        """Read the item lists that are due. Returns False while a missing one may only be late to show here."""
        state, grace_s = self.state, self.client.requests.grace_s
        while due := Readiness(state).fan_outs_due:
            missing = fan_outs.missing_lists(state, due)
            if not all(self.deadlines.has_passed(("list", path), grace_s) for path in missing):
                return False
            if not fan_outs.expand(state, due):
                break
        return True

    def _tidy_finished_nodes(self) -> None:
        """Record the shared files of the nodes that are done, and delete temporary files that are no longer needed."""
        if not self.state.original:
            self.leftovers.set_aside()
            record_shared_files(self.state, range(len(self.state.nodes)))
            self.temporary_files.delete_unneeded()

    def _choose(self, first_number: int) -> JobChoice:
        client, controls = self.client, self.controls
        choice = JobChooser(self.state, client.queue, client.requests, first_number, controls.claimed).choose()
        choice.polls |= controls.is_unfinished or any(node.awaited_runs for node in self.state.nodes)
        return choice

    def _remove_stale(self, stale: Elements) -> bool:
        """Cancel pending elements that can never run. Returns True only if we have given up waiting for them to go."""
        # A task that has started must not be stopped. Only a query after the fence shows which have not: start over.
        if fence(self.state, stale):
            raise Conflict
        timed_out = self._cancel_elements(stale)
        self.judge.note_never_started(stale)
        return timed_out

    def _cancel_elements(self, elements: Elements) -> bool:
        """Cancel array elements, and return whether we have waited long enough for all of them to end."""
        self.client.cancel(elements)
        # A list, so that the wait starts for every one of them.
        timed_out = [self.deadlines.has_passed(("cancel", key), CANCEL_TIMEOUT_S) for key in element_keys(elements)]
        return all(timed_out)

    def _behind_guard(self, choice: JobChoice) -> JobChoice:
        """Queue a guard job ahead of the new jobs, and return the choice as it can then be carried out."""
        client, follow_ups = self.client, self.follow_ups
        if choice.new and follow_ups.needs_guard():
            follow_ups.queue_guard()
        elif client.requests.resizes and any(
            j.kind == "work" and is_elastic(self.state, j.node) for j, *_ in choice.new
        ):
            follow_ups.queue_sizing_guard()
        if choice.new and choice.new[0].job.number != client.next_number:
            choice = self._choose(client.next_number)
        if choice.new and (follow_ups.refusal or (follow_ups.queue_full and not follow_ups.has_guard())):
            if choice.relinks:
                # The retries that these jobs were to wait for cannot be submitted now.
                client.requests.not_relinked.update(choice.relinks)
                raise Conflict
            return replace(choice, new=[], held_back=True)
        return choice

    def _record_and_submit(self, choice: JobChoice) -> bool:
        """Submit the chosen jobs. Returns whether any job waits at more than its minimum slots."""
        state, client, jobs = self.state, self.client, [entry.job for entry in choice.new]
        in_guard = self.follow_up is not None and state.jobs[self.follow_up].kind == "guard"

        def ensure_guard() -> bool:
            # Once the new jobs have their numbers, no guard can be queued ahead of them.
            return bool(client.pending("guard")) or (not jobs and self.follow_ups.queue_sizing_guard())

        if in_guard and client.requests.resizes and not self.has_counted_guard:
            state.commit(IdleGuardsCounted(state.idle_guards + 1))
            self.has_counted_guard = True
        work = [job for job in jobs if job.kind == "work"]
        any_grown, any_shrunk = resize(client, work, ensure_guard, overdue=in_guard)
        if in_guard and any_shrunk:
            state.commit(IdleGuardsCounted(0))
        if jobs:
            try:
                client.record_and_submit(choice.new, *([NoteChanged(None)] if self.state.note else []))
            except Refusal as refusal:
                self._handle_refusal(refusal)
                raise Conflict from None  # Choose again, knowing of the refusal.
        return any_grown

    def _handle_refusal(self, refusal: Refusal) -> None:
        """Learn the site's cap from a full queue. A refusal of what the user asked for fails the job's tasks."""
        job, error, state = refusal.job, refusal.error, self.state
        planned, plain_nodes = state.planned_for(job), self.client.requests.plain_nodes
        is_grown = job.kind == "work" and job.slots > planned.resources.slots[0]
        has_extras = job.node not in plain_nodes and (job.avoid or is_grown)
        if isinstance(error, QueueFull) and not (isinstance(error, QueueFullOrRefused) and self._breaks_a_rule(job)):
            self._lower_cap(max(1, len(job.elements)), error)
        elif has_extras:
            plain_nodes.add(job.node)
        else:
            # Of several queues that refuse it, the first is the one that it was meant for.
            self.first_refusals.setdefault(job.node, error)
            if not self.client.requests.has_other_queue(job):
                self._fail(job, self.first_refusals.pop(job.node))

    def _fail(self, job: Job, error: SchedulerError) -> None:
        state, planned = self.state, self.state.planned_for(job)
        if self.raise_refusal and job.kind == "bundle":
            raise SchedulerError(f"The scheduler refused a bundle. {error}\n  {BUNDLE_REMEDY}")
        if job.kind == "bundle" and any(other.bundle == job.bundle for other in state.open_bundles()):
            self.client.requests.refused_bundles.add(job.bundle)
            return
        if self.raise_refusal or self.runner is not None:
            raise SchedulerError(f"The scheduler refused the node {planned.name!r}. {error}\n  {DOCTOR_HINT}")
        if not self.follow_ups.host_can_submit():
            return
        if job.kind == "bundle":
            state.commit(unbundle_all(state, job.bundle, f"The scheduler refused a bundle. {error}"))
        else:
            chunks = (chunk for element in job.elements for chunk in element)
            state.commit(AttemptsJudged([Verdict(job.node, c, job.attempt(c), "refused", str(error)) for c in chunks]))

    def _breaks_a_rule(self, job: Job) -> bool:
        """Whether one element of a job is refused both before and after a follow-up job is shown to have room."""
        requests, work = self.client.requests, self.state.folder.jobs
        placement, route = requests.last_follow_up_placement(), requests.route(job)
        route = route._replace(resources=replace(route.resources, slots=(job.slots, job.slots)))

        def is_refused() -> bool:
            return isinstance(requests.router.try_job(route, work), QueueFullOrRefused)

        if not requests.capabilities.verifies or placement is None:
            return False
        return is_refused() and requests.router.try_follow_up(placement, work) is None and is_refused()

    def _lower_cap(self, refused_size: int, error: QueueFull) -> None:
        live = sum(len(self.client.queue.live(job)) for job in (*self.state.work_jobs(), *self.state.open_bundles()))
        # With 10 elements queued and 8 refused, assume room for 14. With none queued, assume room for 7.
        cap = FOLLOW_UP_ROOM + live + (refused_size // 2 if live else refused_size - 1)
        self.client.requests.learned_cap = cap
        self.state.commit_regardless(CapLearned(max(cap, FOLLOW_UP_ROOM + 2)))
        if not live and refused_size == 1:
            self.follow_ups.queue_full = error
            self.client.cancel_follow_ups(self.client.pending("guard"))

    def _cancel(self) -> bool:
        """Cancel all of the run's work, and close the run once none is left in the queue."""
        queue, work = self.client.queue, [*self.state.work_jobs(), *self.state.open_bundles()]
        if live := {job.number: set(queue.live(job)) for job in work if queue.live(job)}:
            self.judge.note_never_started({job.number: set(queue.pending(job)) for job in work})
            if timed_out := self._cancel_elements(live):
                self.follow_ups.queue_guard()
            return timed_out
        # An element whose journal may be late stays open, and is judged if the run is resumed.
        self._judge_ended(time.monotonic())
        return self._close_or_follow_up(JobChoice(), any_grown=False)

    def _close_or_follow_up(self, choice: JobChoice, any_grown: bool) -> bool:
        state, client, follow_ups = self.state, self.client, self.follow_ups
        readiness = Readiness(state)
        trigger = FollowUpTrigger(readiness, choice, client.requests)
        outcome = readiness.final_state()
        # The `finally` command runs in a follow-up job, which has the time and the hosts that the profile gives it.
        may_close = self.runner is None or not state.plan.final_argv
        if outcome and may_close and (state.cancelled or not trigger.live):
            close(state, outcome, should_stop=self._is_out_of_time)
            client.cancel_follow_ups(client.pending("follow-up", "guard"))
            return True
        if self.raise_refusal and follow_ups.queue_full and not state.work_jobs() and not state.open_bundles():
            raise QueueFull(
                f"{follow_ups.queue_full}\n  Your other jobs fill the site's limit. Submit again once some have ended."
            )
        try:
            # A guard stays while a grown job waits, to shrink that job again.
            follow_ups.queue_next(trigger, keep_guard=any_grown)
        except QueueFull as error:
            if self.runner is not None:
                raise
            if follow_ups.make_room() or not self.deadlines.has_passed("room", self.retry_s):
                return False
            note = f"The queue has had no room for this run, so it needs `submit wait`. {error}"
            state.commit_regardless(NoteChanged(note))
        if follow_ups.refusal:
            state.commit_regardless(NoteChanged(f"{CANNOT_SUBMIT_NOTE} {follow_ups.refusal}"))
        if state.unfinished_follow_ups:
            state.commit_regardless(FollowUpsCounted(0))
        return True
