"""The program of a bundle. Stored job scripts name this module. Its arguments are those of `runner.job`."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from .. import processes
from ..engine.base import Machine
from ..errors import exit_on_error
from ..local.dispatch import Assignment
from ..local.file_checks import FileChecks
from ..local.workers import STEP_INTERVAL_S, WorkerPool
from ..planning.bundles import handover_s
from ..runner.element import CHECK_INTERVAL_S, Revocation, bind
from ..runner.gpus import cuda_devices
from ..runner.job import memory_of_host_mb, run_watched
from ..runner.task import OWN_SIGNAL_DELAY_S, SharedJob
from ..store import fan_outs, files, notices
from ..store.expected import TaskChecks
from ..store.grace import Deadlines, default_grace_s, stops_within_s
from ..store.journal import JournalHeader, JournalWriter
from ..store.layout import RunFolder
from ..store.lease import EXPIRY_S, lease
from ..store.ledger import BundleRetiring, Job
from ..store.readiness import Task
from ..store.run_state import RunState
from .dispatch import MIN_USE, BundleDispatcher

IDLE_S = 5.0
"""How long a bundle with nothing to do waits for work that other jobs may be about to release."""
READS_PER_GRACE = 60
"""The run's folder is read ten times a second on a local disk, and once a second on a network's."""
MAX_WAIT_FOR_ROOM_S = 60
"""If ready tasks have waited this long with no task starting, even a few of them get a further bundle."""
MAX_ADVANCE_PAUSE_S, MAX_REBUILD_PAUSE_S = 60, 10


class _EarlyFileChecks(FileChecks):
    """Checks files before a task is handed out, so that it can wait for those that are late to show on this host."""

    def __init__(self, state: RunState, grace_s: float) -> None:
        super().__init__(state)
        self._grace_s, self._deadlines = grace_s, Deadlines()
        self._found: dict[Task, tuple[TaskChecks, str | None]] = {}

    def must_wait(self, tasks: Sequence[Task]) -> bool:
        self._found = {task: FileChecks.before(self, *task) for task in tasks}
        faults = {fault for _, fault in self._found.values() if fault}
        late = [fault for fault in faults if not self._deadlines.has_passed(fault, self._grace_s)]
        return bool(late)

    def before(self, position: int, chunk: int) -> tuple[TaskChecks, str | None]:
        return self._found[position, chunk]


class BundlePool(WorkerPool):
    """Runs the tasks that it can claim, until it has nothing to do or its time is up."""

    _dispatcher: BundleDispatcher
    _file_checks: _EarlyFileChecks

    def __init__(self, state: RunState, job: Job, shared: SharedJob, facts: Mapping[str, str], began: float) -> None:
        kind = state.plan.bundles[job.bundle]
        self._bundle, self._ends_at = job, began + kind.time_s - handover_s(kind.time_s)
        memory_mb = int(facts.get("memory_mb") or 0) or job.memory_mb or memory_of_host_mb()
        # A site may give less than was asked for, or a small default if nothing was.
        task_memory_mb = memory_mb - (kind.own_memory_mb if memory_mb > kind.own_memory_mb else 0)
        devices = cuda_devices(os.environ, job.gpus)
        machine = Machine(int(facts.get("slots") or job.slots), task_memory_mb, devices or [""] * job.gpus)
        dispatcher = BundleDispatcher(state, job, machine, self._ends_at, names_gpus=bool(devices))
        super().__init__(state, dispatcher, _EarlyFileChecks(state, shared.grace_s), shared)
        self._host, self._grace_s, self._slots = shared.host, shared.grace_s, machine.slots
        self._revocation, self._deadlines = Revocation(shared.revocation, shared.grace_s), Deadlines()
        self._read_interval_s = max(STEP_INTERVAL_S, shared.grace_s / READS_PER_GRACE)
        self._advancing: subprocess.Popen[bytes] | None = None
        self._advances, self._next_review, self._has_news = 0, 0.0, True
        self._others_have_moved = self._is_too_large = False

    @property
    def was_stopped(self) -> bool:
        """Whether something other than its own lack of work or time ended it."""
        return self._stopping

    def stop_with(self, parent_pipe: int) -> None:
        self._poll.register(parent_pipe, 0)
        for number in processes.STOP_SIGNALS:
            signal.signal(number, self.stop)

    def run(self) -> None:
        super().run()
        self._dispatcher.close()
        if self._advancing:
            if self._stopping:
                self._advancing.terminate()
            self._advancing.wait()

    def _read(self) -> None:
        if (began := time.monotonic()) < self._next_read:
            return
        state, dispatcher = self._state, self._dispatcher
        self._has_news |= state.read_ledger()
        self._others_have_moved |= state.read_journals()
        # Queueing anew takes time in a large run, and there is no hurry while this bundle has plenty to do.
        has_plenty = dispatcher.queued_count > 4 * self._slots and self._is_busy()
        if self._others_have_moved and (not has_plenty or self._deadlines.has_passed("rebuild", MAX_REBUILD_PAUSE_S)):
            dispatcher.is_outdated, self._others_have_moved = True, False
            self._deadlines.reset("rebuild")
        if len(state.open_bundles()) > 1 or not self._is_busy():
            dispatcher.read_claims()
        dispatcher.give_back_old_claims()
        self._next_read = began + max(self._read_interval_s, 10 * (time.monotonic() - began))

    def _step(self) -> bool:
        state, job, dispatcher = self._state, self._bundle, self._dispatcher
        if state.cancelled or job.settled or dispatcher.is_closed or self._revocation.is_there():
            self.stop()
            return True
        if time.monotonic() >= self._ends_at:
            return True
        is_on_bad_host = self._host in state.bad_hosts and job.number <= state.jobs_before_bad_host
        # A smaller bundle can take over at once if there is room for it, and otherwise between two tasks.
        alike = sum(other.bundle == job.bundle for other in state.open_bundles()) if self._is_too_large else 0
        hands_over = self._is_too_large and (alike < state.plan.bundles[job.bundle].max_jobs or not self._is_busy())
        if job.fenced or is_on_bad_host or dispatcher.seems_broken or hands_over:
            dispatcher.takes_tasks = False
        self._has_news |= bool(dispatcher.newly_done) or dispatcher.is_outdated
        self._start_ready_tasks()
        if not self._is_busy():
            return self._should_end()
        self._deadlines.reset("idle")
        self._ask_for_jobs()
        return False

    def _start(self, assignment: Assignment) -> None:
        if self._file_checks.must_wait(assignment.tasks):
            self._dispatcher.postpone(assignment, CHECK_INTERVAL_S)
        else:
            super()._start(assignment)

    def _expand(self, due: list[int]) -> bool:
        missing = fan_outs.missing_lists(self._state, due)
        if not all(self._deadlines.has_passed(("list", path), self._grace_s) for path in missing):
            return False
        # Tasks must go on starting while `advance` has the lease.
        if os.path.exists(self._state.folder.lease) and not self._deadlines.has_passed("lease", EXPIRY_S):
            return False
        self._deadlines.reset("lease")
        with lease(self._state.folder.lease):
            return self._state.read_ledger() or super()._expand(due)

    def _should_end(self) -> bool:
        """With no task running: whether nothing is about to become ready here."""
        state, dispatcher = self._state, self._dispatcher
        if state.paused or dispatcher.leaves_tasks or not dispatcher.takes_tasks:
            return True
        # A bundle must not hold its slots while another run, which may need them, has its turn at a node.
        is_due = not all(state.nodes[position].awaited_runs for position in dispatcher.readiness.fan_outs_due)
        if is_due or dispatcher.has_postponed_tasks or self._others_have_moved:
            return False
        if any(node.unconfirmed_skips for node in state.nodes):
            return self._deadlines.has_passed("idle", IDLE_S)
        if not state.work_jobs() and len(state.open_bundles()) == 1:
            return True
        return self._deadlines.has_passed("idle", IDLE_S) or not dispatcher.demand().has_work(self._bundle.bundle)

    def _ask_for_jobs(self) -> None:
        """Now and then, see whether this bundle should make way for another, and whether the run needs more jobs."""
        state, job, dispatcher = self._state, self._bundle, self._dispatcher
        if not dispatcher.is_mostly_idle:
            self._deadlines.reset("mostly idle")
            self._is_too_large = False
        if (began := time.monotonic()) < self._next_review:
            return
        if dispatcher.is_mostly_idle and self._deadlines.has_passed("mostly idle", dispatcher.long_s):
            self._deadlines.reset("mostly idle")
            # The peak is of the tasks still to start, so a smaller bundle would serve all of them.
            self._is_too_large = dispatcher.demand().peak(job.bundle).max_slots < MIN_USE * job.slots
        is_stuck = (
            began > dispatcher.last_start + MAX_WAIT_FOR_ROOM_S and not state.paused and dispatcher.has_startable_tasks
        )
        if (dispatcher.leaves_tasks or is_stuck or not dispatcher.takes_tasks) and not job.is_retiring:
            state.commit_regardless(BundleRetiring(job.number))
            self._has_news = True
        pause_s = self._read_interval_s
        is_due = self._has_news or self._deadlines.has_passed("review", IDLE_S)
        if is_due and job.calls_advance and not self._is_advancing():
            self._has_news = False
            self._deadlines.reset("review")
            if dispatcher.demand().needs_jobs():
                # Each pause is longer than the last, so that one call deals with more and more.
                self._advances += 1
                pause_s = min(MAX_ADVANCE_PAUSE_S, self._advances)
                self._advancing = start_advance(state, job)
        self._next_review = began + max(pause_s, 10 * (time.monotonic() - began))

    def _is_advancing(self) -> bool:
        return self._advancing is not None and self._advancing.poll() is None

    def _children(self) -> list[int]:
        return [*super()._children(), *([self._advancing.pid] if self._advancing else [])]

    def _is_being_stopped(self) -> bool:
        # A scheduler signals a job's processes one by one, so a worker can die before this process hears.
        time.sleep(0 if self._stopping else OWN_SIGNAL_DELAY_S)
        if self._job and os.path.exists(self._job.revocation):
            self.stop()
        return self._stopping


def start_advance(state: RunState, job: Job) -> subprocess.Popen[bytes]:
    """Call `advance` in a process of its own, which may have to wait while this one starts tasks."""
    command = [*state.plan.command_for("submitter.cluster.follow_up"), state.folder.path, str(job.number), "runner"]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL)


def claim_bundle(state: RunState, job: Job, facts: Mapping[str, str], grace_s: float) -> JournalWriter | None:
    """Create the bundle's journal, or return None if the scheduler has started the job before.

    A bundle that starts again does no work. Its second journal tells `advance` that the first start is over.
    """
    allocation = (facts["name"], facts["host"], int(facts.get("slots") or job.slots), time.time())
    header = JournalHeader(restart=facts.get("restart") or "0", stops_within_s=stops_within_s(grace_s))
    first, second = (state.folder.element_journal(job.number, 0, start) for start in (0, 1))
    if journal := JournalWriter.claim(first, {**header, "allocation": allocation}, sync=True):
        return journal
    if journal := JournalWriter.claim(second, header, sync=True):
        journal.close()
    return None


def _run_bundle(folder: RunFolder, number: int, facts: dict[str, str], parent_pipe: int) -> int:
    began = time.monotonic()
    processes.become_subreaper()
    with exit_on_error():
        state = RunState.load(folder)
        if bind(folder, number, facts["id"]) != facts["id"] or (job := state.jobs[number]).settled or job.fenced:
            print("This work belongs to another job, so this one does nothing.", file=sys.stderr)
            return 1
        grace_s = default_grace_s(folder.work) if (chosen := state.plan.options.get("grace_s")) is None else chosen
        if journal := claim_bundle(state, job, facts, grace_s):
            shared = SharedJob(facts["name"], facts["host"], folder.claim_revoked(number, 0, 0), grace_s)
            pool = BundlePool(state, job, shared, facts, began)
            pool.stop_with(parent_pipe)
            pool.run()
            journal.close(stopped=pool.was_stopped, ended=time.time())
            if pool.was_stopped:
                return 1
    # A failure starts the follow-up job, which then does the same.
    code = start_advance(state, job).wait() if job.calls_advance else 0
    notices.send_due(state, on_worker=True)
    notices.wait_for_senders()
    files.remove_if_empty(facts.get("output", ""))
    return 1 if code else 0


def main() -> None:
    run_watched(_run_bundle)
