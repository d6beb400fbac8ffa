"""`advance`: first submission, resume, retry, fan-out, waves, cancel and the end of a run are all this."""

from __future__ import annotations

import os
import time

from ..engine.scheduler import SchedulerEngine
from ..errors import QueueFull, SchedulerUnreachable
from ..store import fan_out
from ..store.closing import close
from ..store.lease import lease
from ..store.outlook import final_state, look_ahead
from ..store.run_state import Conflict, RunState
from .arrange import FOLLOW_UP_ROOM, Arrangement
from .desk import Desk, Refusal
from .elastic import resize
from .holding import apply_pause
from .patience import Patience
from .settling import Settler
from .submitting import Submitter
from .successors import queue_successors
from .wake import Wake

FOLLOW_UP_PATIENCE_S, USER_PATIENCE_S = 600.0, 20.0
"""How long a scheduler may be out of reach."""
BARRED_NOTE = (
    "Workers cannot submit jobs here, so retries, fan-outs and further waves need "
    "`submit wait` or `submit resume` on a login host."
)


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
        self.state, self.first = state, first
        self.desk, self.patience = Desk(state, engine), Patience()
        self.settler = Settler(self.desk, self.patience)
        self.submitter = Submitter(self.desk, follow_up, first)
        self.patience_s = USER_PATIENCE_S if follow_up is None else FOLLOW_UP_PATIENCE_S

    def run(self, *, only_settle: bool = False) -> None:
        delay_s = 0.05
        while True:
            try:
                if self._round(only_settle):
                    return
                self.patience.forget("scheduler")
            except Conflict:
                continue
            except SchedulerUnreachable:
                if self.patience.has_waited("scheduler", self.patience_s):
                    raise
            time.sleep(delay_s)
            delay_s = min(2 * delay_s, max(1.0, self.desk.orders.grace_s / 6))

    def _round(self, only_settle: bool) -> bool:
        """False to wait a moment, and go again. Raises Conflict to go again at once."""
        state, desk, settler, submitter = self.state, self.desk, self.settler, self.submitter
        started = time.monotonic()
        desk.look()
        if only_settle:
            return not settler.settle(started)
        if state.closed:
            desk.dismiss(desk.pending("follow-up", "guard"))
            return True
        submitter.guard_this_follow_up()
        if state.cancelled:
            return self._cancel()
        if settler.settle(started) or not self._expand():
            return False
        arrangement = submitter.arrange()
        if arrangement.stale:
            # A task that has started must not be stopped, and only a look after the bar shows which have not.
            if desk.bar(arrangement.stale):
                raise Conflict
            is_worth_waiting = settler.withdraw(arrangement.stale)
            settler.note_never_started(arrangement.stale)
            if is_worth_waiting:
                return False
        grown = submitter.submit(arrangement)
        apply_pause(desk)
        return self._conclude(arrangement, grown)

    def _expand(self) -> bool:
        """Read the item lists that are due. False while one may merely be late."""
        state = self.state
        while due := fan_out.due(state, look_ahead(state)):
            late = [position for position in due if not os.path.exists(fan_out.source_path(state, position))]
            if not all(self.patience.has_waited(("list", position), self.desk.orders.grace_s) for position in late):
                return False
            state.commit(expanded={str(position): fan_out.read_source(state, position) for position in due})
        return True

    def _cancel(self) -> bool:
        queue = self.desk.queue
        work = [job for job in self.state.jobs.values() if job.kind == "work"]
        if live := {job.number: set(queue.live(job)) for job in work if queue.live(job)}:
            self.settler.note_never_started({job.number: set(queue.pending(job)) for job in work})
            if self.settler.withdraw(live):
                return False
            self.submitter.guard()
            return True
        # What is in doubt stays open, and is judged if the run is resumed.
        self.settler.settle(time.monotonic())
        return self._conclude(Arrangement(), grown=False)

    def _conclude(self, arrangement: Arrangement, grown: bool) -> bool:
        state, desk, submitter = self.state, self.desk, self.submitter
        wake = Wake(state, arrangement, submitter.limits)
        outcome = final_state(state, look_ahead(state))
        if outcome and (state.cancelled or not wake.live):
            close(state, outcome)
            desk.dismiss(desk.pending("follow-up", "guard"))
            return True
        has_begun = any(job.kind == "work" and not job.is_void for job in state.jobs.values())
        if self.first and submitter.queue_full and not has_begun:
            raise submitter.queue_full
        try:
            successors = {job.number for job in queue_successors(desk, submitter, wake)}
        except QueueFull as error:
            if self._make_room() or not self.patience.has_waited("room", self.patience_s):
                return False
            successors = None
            state.announce(note=f"The queue has had no room for this run, so it needs `submit wait`. {error}")
        if submitter.barred:
            state.announce(note=f"{BARRED_NOTE} {submitter.barred}")
        elif successors is not None:
            unwanted = desk.pending("follow-up") if grown else desk.pending("follow-up", "guard")
            desk.dismiss([job for job in unwanted if job.number not in successors])
        if state.unfinished_follow_ups:
            state.announce(unfinished_follow_ups=0)
        return True

    def _make_room(self) -> bool:
        """A follow-up matters more than the last of the pending work, which it will submit again."""
        for job in reversed(self.desk.pending("work")):
            # What is only waiting to be considered may be about to run.
            stuck = {
                index for index, row in self.desk.queue.pending(job).items() if job.links or row.phase != "waiting"
            }
            if elements := sorted(stuck - job.withdrawn)[-FOLLOW_UP_ROOM:]:
                # The next round finds them stale.
                return self.desk.bar({job.number: set(elements)})
        return False
