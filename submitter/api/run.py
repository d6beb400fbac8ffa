"""A handle on one run, from any process."""

from __future__ import annotations

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError, JobsHidden, SchedulerError, StorageError, SubmitError, is_disk_full, storage_errors
from ..names import some_of
from ..planning.plan import Plan
from ..planning.selection import split_selector
from ..store import files, lookup
from ..store.change_reports import report_change
from ..store.driver import SUBMIT_AGAIN, Activity, Driver, Warn
from ..store.layout import RunFolder, rank_log, reserve_file
from ..store.lease import lease
from ..store.ledger import (
    Action,
    ActionName,
    Event,
    PauseChanged,
    RunCancelled,
    RunPriorityChanged,
    RunResumed,
    has_ended,
)
from ..store.lookup import PathLike
from ..store.readiness import UNFINISHED_STATES, is_done
from ..store.run_state import Conflict, RunState
from ..store.status import Status
from . import controls
from .controls import Effect, Tasks, noted

if TYPE_CHECKING:
    from ..store.controls import Decision
    from ..views.explain import Explainer

logger = logging.getLogger(__name__)

Progress = Callable[[Status], None]
POLL_INTERVAL_S = 0.5
STARTS_AGAIN_REMARK = (
    "The run had stopped, and goes on in the background. Other failed tasks stay failed until `submit resume`."
)
STOPPED_REMARK = "The run has stopped, so this holds once it goes on."
RECORDED_REMEDY = "It is recorded, and the run's next follow-up job carries it out. To have that done now, try again."
NO_QUEUE_REMARK = "Runs on this machine wait in no queue, so a queue or a run's priority changes nothing here."


def work_lease(work: str) -> AbstractContextManager[None]:
    """Lock the work folder while a run is added, resumed or removed."""
    return lease(f"{work}/lease")


def driver_for(plan: Plan) -> Driver:
    from ..engine import MachineEngine, SchedulerEngine
    from ..registry import engine_class

    engine = engine_class(plan.engine)(plan.options)
    if isinstance(engine, MachineEngine):
        from ..local.local_driver import LocalDriver

        return LocalDriver(engine)
    if isinstance(engine, SchedulerEngine):
        from ..cluster.cluster_driver import ClusterDriver

        return ClusterDriver(engine)
    raise InputError(f"the engine {plan.engine!r} is of no known kind", "Derive it from SchedulerEngine.")


def open_folder(folder: RunFolder) -> Run:
    with storage_errors():
        return Run(RunState.load(folder, journals=False))


def refuse_common_outputs(state: RunState) -> None:
    """Refuse to start work on a declared output that a live run has too."""
    from ..store.output_overlap import DeclaredOutputs
    from ..store.shared_nodes import waiting_keys

    for folder, header in lookup.newest_first(state.folder.work) if state.header.names_files else ():
        with suppress(StorageError):
            if header.id == state.header.id or not (header.names_files or header.format < 2) or has_ended(folder):
                continue
            other = RunState.load(folder)
            # The runs take turns at these nodes.
            in_turn = (waiting_keys(state) | waiting_keys(other)) & header.keys.keys() & state.header.keys.keys()
            ours = DeclaredOutputs(state, only_unfinished=True, without=in_turn)
            path = ours.first_in_common(DeclaredOutputs(other, only_unfinished=False))
            if path and (status := Run(other).status(fresh=True)).is_live and status.has_work_left:
                raise conflict_with(status, f"has the output {path}, which this run would write")


def conflict_with(other: Status, cause: str) -> InputError:
    verb = "resume" if other.state == "paused" else "wait"
    remedy = f"Let it finish (`submit {verb} {other.run}`), or stop it (`submit cancel {other.run}`)."
    return InputError(f"run {other.run} is {other.state}, and {cause}", remedy)


def work_in_one_line(run: Run) -> str:
    """Say how much a run has to do, and why, as `submit plan` would have."""
    from ..views.forecast import in_one_line

    return in_one_line(run._state.nodes)


def explainer_of(run: Run) -> Explainer:
    """Take a snapshot of a run that can explain each of its tasks."""
    from ..views.explain import Explainer

    with storage_errors():
        activity = run._observe()
        if run._state.closed == "succeeded":
            run._state.read_journals()
        return Explainer(run._state, activity)


def warn_in_python(message: str) -> None:
    warnings.warn(message, stacklevel=5)


class _NodeEnded(Exception):
    """Ends a wait before the run has ended."""


class Run:
    """One run. Get it from `Run.open`, `Run.all` or `Pipeline.submit`."""

    def __init__(self, state: RunState, driver: Driver | None = None) -> None:
        self._state, self._known_driver = state, driver
        self._read_at = float("-inf")

    @classmethod
    def open(cls, target: PathLike | None = None, *, work: PathLike | None = None) -> Run:
        """Open a run by its id, or the latest run of a pipeline file. The default is the latest run in this folder."""
        with storage_errors():
            return open_folder(lookup.find_run(target, work))

    @classmethod
    def all(
        cls, target: PathLike | None = None, *, work: PathLike | None = None, unfinished: bool = False
    ) -> Iterator[Run]:
        """List the runs in this folder, or those of one pipeline file, newest first. Damaged ones are passed over."""
        with storage_errors():
            for folder, _ in lookup.runs_of(target, work)[1]:
                try:
                    if not (unfinished and has_ended(folder)):
                        yield open_folder(folder)
                except StorageError:
                    logger.info("passing over the damaged run %s", folder.path)

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    def _repr_html_(self) -> str:
        """Show the run as a table in a notebook."""
        from ..views.explain import describe_failure
        from ..views.rendering import render

        return render("views/notebook.html.j2", status=self.status(), describe_failure=describe_failure)

    @property
    def id(self) -> str:
        return self._state.header.id

    @property
    def metadata(self) -> dict[str, Any]:
        return self._state.plan.metadata

    @property
    def node_names(self) -> list[str]:
        return list(self._state.plan.positions)

    @property
    def is_attached(self) -> bool:
        """Whether the run's work ends if this process does."""
        return self._known_driver is not None and self._known_driver.is_attached

    @property
    def _driver(self) -> Driver:
        self._known_driver = self._known_driver or driver_for(self._state.plan)
        return self._known_driver

    def _observe(self, fresh: bool = False) -> Activity:
        self._state.read_ledger()
        if not self._state.closed and self._state.is_copy:
            self._state.read_journals()
            note = f"This is a copy of a run in {self._state.original}. Submit the pipeline here to carry its work on."
            return Activity(driven=False, placements={}, notes=[note])
        if not self._state.closed:
            return self._driver.observe(self._state, fresh=fresh)
        if not self._state.all_succeeded:
            self._state.read_journals()
        return Activity(driven=False, placements={})

    def _require_in_place(self, verb: str) -> None:
        """Refuse to act on a run whose jobs, processes and commands are another folder's."""
        state = self._state
        if state.original:
            cause = f"it was made for {state.original}, and has been moved or copied"
            remedy = f"{SUBMIT_AGAIN} To act on the original, do so in its folder." if state.is_copy else SUBMIT_AGAIN
            raise InputError(f"run {self.id} cannot {verb}: {cause}", remedy)
        if os.path.exists(state.folder.unprepared):
            raise InputError(f"run {self.id} cannot {verb}: its submission was cut short", SUBMIT_AGAIN)

    def _require_visible(self) -> None:
        self._state.read_ledger()
        if not self._state.closed:
            self._driver.require_visible(self._state)

    def status(self, *, fresh: bool = False) -> Status:
        """Take a snapshot of the run. The scheduler's part may be a few seconds old, unless `fresh` is set."""
        with storage_errors():
            return Status(self._state, self._observe(fresh))

    def wait(self, timeout: float | None = None, *, progress: Progress | None = None) -> Status:
        """Wait until the run ends. A stalled local run is returned as it is; a stalled cluster run is carried on.

        Raises TimeoutError, and leaves the run going, after `timeout` seconds.
        """
        deadline, pause_s = None if timeout is None else time.monotonic() + timeout, 0.02
        with storage_errors():
            if not self._state.closed:
                self._require_in_place("be waited for")
            while True:
                began = time.monotonic()
                status = self.status()
                if progress:
                    progress(status)
                if deadline is not None and began >= deadline and not status.is_final:
                    raise TimeoutError(f"run {self.id} is still {status.state} after {timeout:g} s")
                # Watching a very large run must not take a core from it.
                pause_s = max(min(1.5 * pause_s, POLL_INTERVAL_S), min(5.0, 20 * (time.monotonic() - began)))
                left_s = pause_s if deadline is None else max(0.0, deadline - time.monotonic())
                if not self._driver.wait(self._state, status, min(pause_s, left_s)):
                    return status

    def cancel(self, *, abandon: bool = False) -> Status:
        """Stop all of the run's work. Raises SchedulerError, naming them, if jobs survive.

        It also raises that if the scheduler may be hiding the jobs, unless `abandon` says to give those up.
        """
        with storage_errors():
            if not self._state.closed and self._state.is_copy:
                self._require_in_place("be cancelled here")
            try:
                self._require_visible()
            except JobsHidden:
                if not abandon:
                    raise
                self._driver.give_up_hidden_jobs(self._state)
            try:
                self._cancel()
            except OSError as error:
                if not is_disk_full(error):
                    raise
                # The tasks go first, because they would take the room that the reserve frees.
                self._driver.kill(self._state)
                files.remove(reserve_file(self._state.folder.work))
                self._cancel()
            return self.status()

    def _cancel(self) -> None:
        if self._commit(lambda: [noted("cancel", "Cancel the run."), RunCancelled()]):
            self._driver.advance(self._state)
            if survivors := self._driver.survivors(self._state):
                raise SchedulerError(f"The run is cancelled, but these have not ended yet: {', '.join(survivors)}")

    def pause(self) -> Status:
        """Start nothing new. Running tasks finish."""
        with storage_errors():
            if not self._state.closed:
                self._require_in_place("be paused")
            self._require_visible()
            if self._commit(lambda: [noted("pause", "Pause the run."), PauseChanged(True)]):
                self._driver.advance(self._state)
                report_change(self._state)
            return self.status(fresh=True)

    def resume(self, *, attach: bool = False, warn: Warn = warn_in_python) -> None:
        """Release a paused run, or rerun what failed, was cancelled or stalled.

        With `attach`, local work ends if this process does.
        """
        from ..store.resuming import check_resumable, prepare_resume, resume_events

        state = self._state
        with storage_errors(), work_lease(state.folder.work):
            state.refresh()
            if state.closed == "succeeded":
                return
            self._require_in_place("resume")
            self._require_visible()
            is_running = not state.closed and not state.paused and self._observe(fresh=True).driven
            check_resumable(state, is_live=is_running or (state.paused and not state.closed))
            refuse_common_outputs(state)
            prepare_resume(state, warn)
            # Attempts that ended while the run was stalled are judged first, so that they get their retries back too.
            if not state.closed and not state.paused and not is_running:
                self._driver.judge(state)
            was_closed = bool(state.closed)
            self._commit(lambda: [noted("resume", "Resume the run."), *resume_events(state)], even_if_closed=True)
            try:
                self._driver.advance(state, attached=attach)
            except JobsHidden:
                # A closed run has no jobs, so these are new: another user's late follow-up has carried the run on.
                if not was_closed:
                    raise
            self._observe(fresh=True)
            report_change(state)

    def retry(self, tasks: Tasks, *, dry_run: bool = False, warn: Warn = warn_in_python) -> Effect:
        """Try failed or running tasks again now, while the rest goes on. A run that has failed starts again for them.

        If a whole node is named that has failed tasks, its running ones are left alone.
        """
        from ..store.controls import decide_retry
        from ..store.resuming import check_retryable

        def decide(state: RunState) -> Decision:
            if state.cancelled:
                raise InputError(f"run {self.id} is cancelled", f"`submit resume {self.id}` runs all that is left.")
            decision = decide_retry(state, controls.select(state, tasks))
            check_retryable(state, decision.tasks)
            return decision

        return self._control("retry", decide, dry_run, warn)

    def skip(self, tasks: Tasks, *, dry_run: bool = False, warn: Warn = warn_in_python) -> Effect:
        """Go on without these tasks, and end those that are running. A run that has failed starts again."""
        from ..store.controls import decide_skip
        from ..store.resuming import check_not_submitted_again

        def decide(state: RunState) -> Decision:
            decision = decide_skip(state, controls.select(state, tasks))
            check_not_submitted_again(state, decision.tasks)
            return decision

        effect = self._control("skip", decide, dry_run, warn)
        nodes = ((self._state.nodes[self._state.plan.positions[name]], chunks) for name, chunks in effect.tasks.items())
        if late := [node.name_of(chunk) for node, chunks in nodes for chunk in chunks if chunk in node.results]:
            return effect._replace(summary=f"{effect.summary}\nSucceeded just before that, and kept: {some_of(late)}.")
        return effect

    def update(
        self,
        tasks: Tasks | None = None,
        *,
        memory: str | None = None,
        time: str | None = None,
        slots: str | int | tuple[int, int] | None = None,
        queue: str | None = None,
        retries: int | None = None,
        priority: int | None = None,
        dry_run: bool = False,
        warn: Warn = warn_in_python,
    ) -> Effect:
        """Change what tasks ask for that have not started. Values are written as in a pipeline.

        Without `tasks`, all nodes change, and `priority` orders this run among the user's others.
        """
        from ..store.controls import Decision, decide_update

        typed = {"memory": memory, "time": time, "slots": slots, "queue": queue, "retries": retries}
        values = controls.parse_update({**typed, "priority": priority})
        of_run = values.pop("priority", None) if tasks is None else None
        others = [] if of_run is None else list(controls.other_live_runs(self._state))
        top = max(0, of_run or 0, *(other.priority for other in others))
        behind = [other for other in others if other.niceness != top - other.priority]

        def decide(state: RunState) -> Decision:
            decision = Decision([], {}, "")
            if values:
                selection = dict.fromkeys(range(len(state.nodes))) if tasks is None else controls.select(state, tasks)
                decision = decide_update(state, selection, values)
                updated = controls.as_updated(state, decision, values)
                self._driver.check_update(state.plan, updated, state.folder.work, warn)
            if not self._driver.has_queue and (of_run is not None or "queue" in values):
                decision = decision._replace(remarks=[*decision.remarks, NO_QUEUE_REMARK])
            if of_run is None:
                return decision
            if behind and self._driver.has_queue:
                runs = some_of([other.header.id for other in behind])
                remark = f"Queued again, in the new order: the waiting jobs of {runs}."
                decision = decision._replace(remarks=[*decision.remarks, remark])
            text = f"{decision.text} Set the run's priority to {of_run}.".lstrip()
            return decision._replace(events=[*decision.events, RunPriorityChanged(of_run, top - of_run)], text=text)

        effect = self._control("update", decide, dry_run, warn)
        if of_run is not None and not dry_run and self._driver.has_queue:
            controls.note_priority(self._state)
            for other in behind:
                try:
                    Run(other)._make_way(self.id, top, warn)
                except SubmitError as error:
                    warn(f"the jobs of run {other.header.id} keep their place for now: {error}")
        return effect

    def _make_way(self, run_id: str, top: int, warn: Warn) -> None:
        """Put this run's jobs in their place, now that `top` is the highest priority among the user's runs."""
        from ..store.controls import Decision

        def decide(state: RunState) -> Decision:
            event = RunPriorityChanged(state.priority, max(0, top - state.priority))
            return Decision([event], {}, f"Queue the waiting jobs again, for the new priority of run {run_id}.")

        self._control("update", decide, False, warn)

    def _control(self, action: ActionName, decide: Callable[[RunState], Decision], dry_run: bool, warn: Warn) -> Effect:
        """Record a decision, made anew after each conflict, and have it carried out."""
        from ..store.controls import left_alone
        from ..store.resuming import check_resumable, prepare_resume

        state, has_lease = self._state, False
        with storage_errors(), ExitStack() as stack:
            self._require_in_place(f"take a {action}" if action != "update" else "be updated")
            self._require_visible()
            if action == "retry" and not state.closed and not state.cancelled:
                # A task whose job was cancelled or lost counts as failed only once that is recorded.
                self._driver.judge(state)
            while True:
                is_driven = self._observe(fresh=True).driven
                if state.closed == "succeeded":
                    raise InputError(f"run {self.id} has succeeded", "Submit the pipeline again, perhaps with --redo.")
                decision, is_live = decide(state), not state.closed and (is_driven or state.paused)
                starts_again = not is_live and not state.cancelled and action != "update" and bool(decision.events)
                if starts_again and not dry_run and not has_lease:
                    has_lease = stack.enter_context(work_lease(state.folder.work)) or True
                    continue
                if starts_again:
                    check_resumable(state, is_live=False, left_alone=left_alone(state, decision))
                    refuse_common_outputs(state)
                remarks = [STARTS_AGAIN_REMARK] if starts_again else [] if is_live else [STOPPED_REMARK]
                if dry_run or not decision.events:
                    break
                if starts_again:
                    prepare_resume(state, warn)
                with suppress(Conflict):
                    reopening = [RunResumed([])] if starts_again and state.closed else []
                    state.commit(noted(action, decision.text), *reopening, *decision.events)
                    break
            # Also without events: whoever recorded them may have been interrupted.
            if (is_live or starts_again) and not dry_run:
                try:
                    self._driver.carry_out_controls(state)
                except SchedulerError as error:
                    raise type(error)(f"{error}\n  {RECORDED_REMEDY}") from None
                report_change(state)
            return controls.effect_of(state, decision, *remarks * bool(decision.events))

    def history(self) -> list[Action]:
        """Who has paused, resumed, cancelled, retried, skipped or updated what, oldest first."""
        with storage_errors():
            self._state.read_ledger()
        return list(self._state.actions)

    def _commit(self, events: Callable[[], list[Event]], *, even_if_closed: bool = False) -> bool:
        """Add events to the ledger, made anew after each conflict. Returns False if the run has closed."""
        while True:
            self._state.read_ledger()
            if self._state.closed and not even_if_closed:
                return False
            try:
                self._state.commit(*events())
            except Conflict:
                continue
            return True

    def select(self, text: str, chunk: int | None = None) -> tuple[str, list[int] | None]:
        """Find the node and chunks that `NODE@ITEMS`, or a node and a number, name. None is the whole node."""
        if "@" in text and text not in self._state.plan.positions:
            with storage_errors():
                self._state.read_ledger()
        position, chunks = self._state.select(text, chunk)
        return self._state.plan.nodes[position].name, chunks

    def _one_task(self, text: str, chunk: int) -> tuple[str, int]:
        node, chunks = self.select(text)
        if chunks and chunks[1:]:
            raise InputError(f"{text} names {len(chunks):,} tasks", "Name one item.")
        return node, chunks[0] if chunks else chunk

    def log_path(self, node: str, chunk: int = 0, attempt: int | None = None) -> Path:
        """The path of a task's log, by default for its latest attempt. A task that printed nothing has no file."""
        node, chunk = self._one_task(node, chunk)
        with storage_errors():
            # Someone who walks through all tasks must not read the folder for each.
            is_final = self._state.closed == "succeeded" and is_done(self._state.nodes[self._state.locate(node, None)])
            if not is_final and time.monotonic() > self._read_at + POLL_INTERVAL_S:
                self._state.refresh()
                self._read_at = time.monotonic()
        position = self._state.locate(node, chunk)
        latest = self._state.nodes[position].latest(chunk)
        attempts = latest.number if latest else 0
        if attempt is not None and not 1 <= attempt <= attempts:
            name = self._state.nodes[position].name_of(chunk)
            raise InputError(f"{name} has no attempt {attempt}", f"It has had {attempts}.")
        return Path(self._state.log_path(position, chunk, attempt or attempts or 1))

    def role_logs(self, node: str, chunk: int = 0, attempt: int | None = None) -> dict[str, Path]:
        """The paths of a task's logs by role and rank, such as `worker.0`. A rank that printed nothing has no file."""
        node, chunk = self._one_task(node, chunk)
        log = self.log_path(node, chunk, attempt)
        roles = self._state.plan.nodes[self._state.locate(node, chunk)].program.roles
        names = (f"{role[0]}.{rank}" for role in roles for rank in range(role[1]))
        return {name: Path(rank_log(str(log), name)) for name in names}

    def log(self, node: str, chunk: int = 0, attempt: int | None = None) -> str:
        """A task's standard output and error."""
        try:
            return files.retry_if_stale(lambda: self.log_path(node, chunk, attempt).read_text(errors="replace"))
        except FileNotFoundError:
            return ""

    def explain(self, node: str | None = None, chunk: int | None = None) -> str:
        """Say in plain words why tasks wait, failed or will run again."""
        explainer = explainer_of(self)
        return explainer.run() if node is None else explainer.node(*self._state.select(node, chunk))

    def result(self, node: str) -> Any:
        """Wait for a function's node, and return its value. For a mapped node, that is a list in chunk order.

        The list leaves out skipped chunks and allowed failures. Raises RunFailed, with the traceback, for others.
        """
        from .return_values import return_value

        state = self._state
        position = state.locate(name := split_selector(node, state.plan.positions)[0], None)
        if not state.plan.nodes[position].program.call:
            raise InputError(f"{name!r} calls no function, so it has no value", "`Run.results` reads its metrics.json.")

        def stop_when_ended(status: Status) -> None:
            if status.nodes[name].state not in UNFINISHED_STATES:
                raise _NodeEnded

        with suppress(_NodeEnded):
            self.wait(progress=stop_when_ended)
        with storage_errors():
            status = self.status()
            state.read_journals()
            return return_value(state, status, position, node)

    def results(self, node: str, chunk: int | None = None, *, warn: Warn = warn_in_python) -> list[dict[str, Any]]:
        """The rows of `submit results`: each chunk's fields, and its `metrics.json` or return value."""
        from ..views.results import result_rows

        with storage_errors():
            status = self.status()
            self._state.read_journals()
            name, chunks = self.select(node, chunk)
            return result_rows(self._state, status.nodes[name], chunks, warn)
